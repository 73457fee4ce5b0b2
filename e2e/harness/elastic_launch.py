"""A job under `horovodrun` whose hosts a test can change."""

import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

# torchrun as the peer of a benchmark: it meets on loopback, and restarts at once and without end.
TORCHRUN = (
    *("-m", "torch.distributed.run", "--max-restarts=1000", "--monitor-interval=0.01"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)
_SHOWN_CHARACTERS, _SHOWN_LINE_LENGTH = 6000, 300


def offer_hosts(folder: Path, hosts: Iterable[int], slots: int = 1) -> None:
    """Each name for this machine is a host of its own. The launcher never sees half of the file."""
    (folder / "new").write_text("\n".join(f"127.0.0.{host}:{slots}" for host in hosts))
    (folder / "new").replace(folder / "hosts")


class ElasticLaunch:
    """Its folder has the list of hosts and the log, which later launches add to."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.hosts = folder, list[int]()
        self.process: subprocess.Popen[bytes]

    def offer(self, hosts: Iterable[int], slots: int = 1) -> None:
        self.hosts = list(hosts)
        offer_hosts(self.folder, self.hosts, slots)

    def log(self) -> str:
        return (self.folder / "log").read_text()

    @contextmanager
    def running(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[Self]:
        """`arguments` are horovodrun's. The end of the log is printed if the block raises."""
        command = ["horovodrun", "--host-discovery-script", "cat hosts", *arguments]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        try:
            yield self
        except BaseException:
            lines = (line[:_SHOWN_LINE_LENGTH] for line in self.log().splitlines())
            print("\n".join(lines)[-_SHOWN_CHARACTERS:])
            raise
        finally:
            self.process.kill()
            self.process.wait()
