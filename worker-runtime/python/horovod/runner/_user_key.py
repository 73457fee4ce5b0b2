"""A secret that only this user's processes can read, on every node that shares the home folder."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

KEY_ADVICE = "Set HOROVOD_SECRET_KEY to the same secret on every rank, if the nodes share no home folder."


def user_key() -> str:
    """The first process to ask makes it."""
    path = Path.home() / ".roundel" / "key"
    try:
        if not path.exists():
            _create(path)
        if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise PermissionError("others may read or change it, so delete it")
        return path.read_text()
    except OSError as error:
        raise ValueError(f"The ranks' key in {path} cannot be used: {error}. {KEY_ADVICE}") from None


def _create(path: Path) -> None:
    """A link appears whole and only once, on NFS too."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex())
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)
