"""A real S3 server, MinIO, on loopback."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from harness.cluster import eventually

BUCKET = "checkpoints"


class S3:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / BUCKET).mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.environment = {
            "AWS_ENDPOINT": f"http://{self._address}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "roundel",
            "AWS_SECRET_ACCESS_KEY": os.urandom(8).hex(),
        }

    def _is_ready(self) -> bool:
        connection = HTTPConnection(self._address, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def unfinished_parts(self) -> list[Path]:
        """The parts of uploads that were neither completed nor aborted."""
        return list((self._folder / ".minio.sys/multipart").glob("*/*/*/part.*"))

    @contextmanager
    def running(self) -> Iterator[None]:
        settings = {
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self._folder.parent),
        }
        program = Path(os.environ["ROUNDEL_TOOLS"], "s3/bin/minio")
        command = [str(program), "server", "--quiet", "--address", self._address, str(self._folder)]
        with subprocess.Popen(command, env=settings) as server:
            try:
                eventually("the S3 server", self._is_ready)
                yield
            finally:
                server.kill()
