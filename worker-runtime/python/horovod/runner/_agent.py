"""The `roundel-agent` command, for images that install the wheel and turn injection off."""

import sys

from horovod import _roundel


def main() -> None:
    sys.exit(_roundel.agent(sys.argv))
