"""Print the manifests that run a local PyTorch script as a HorovodJob on the lab."""

import argparse
import base64
import re
import sys
from pathlib import Path

import yaml

from harness import manifests
from harness.cluster import Manifest

# kubectl apply copies an object into an annotation of at most 256 KiB.
MAX_SCRIPT_BYTES = 180 << 10


def script_job(name: str, source: bytes, arguments: list[str], **spec: object) -> list[Manifest]:
    files = {"train.py": base64.b64encode(source).decode()}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "binaryData": files}
    # Kubernetes would expand $(NAME).
    literal = [argument.replace("$", "$$") for argument in arguments]
    job = manifests.with_pytorch(manifests.job(name, ["python", "/code/train.py", *literal], **spec))
    manifests.mount(job, {"name": "code", "configMap": {"name": name}}, "/code")
    return [config_map, job]


def main() -> None:
    parser = argparse.ArgumentParser(prog="e2e/lab job", description=__doc__)
    parser.add_argument("--replicas", type=int, default=2, help="how many workers (2)")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    try:
        source = options.script.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {options.script}: {error.strerror}")
    if len(source) > MAX_SCRIPT_BYTES:
        parser.error(f"{options.script} is larger than {MAX_SCRIPT_BYTES >> 10} KiB")
    name = (
        re.sub(r"[^a-z0-9]+", "-", options.script.stem.lower()).lstrip("0123456789-")[:45].rstrip("-")
        or "train"
    )
    yaml.safe_dump_all(
        script_job(name, source, options.arguments, replicas=options.replicas), sys.stdout, sort_keys=False
    )


if __name__ == "__main__":
    main()
