"""Where a run's checkpoints go."""

import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_RESTART_COUNTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
# A script may change its folder and its variables, and the next launch must still find the files.
_LAUNCH_FOLDER, _LAUNCH_VARIABLES = Path.cwd(), dict(os.environ)
_OWN_RUN = f"local.{secrets.token_hex(4)}"


class Settings(NamedTuple):
    location: str
    run: str
    interval: int
    keep: int
    resume_from: str
    # That of the HorovodJob, if the operator has started this process.
    job_uid: str

    @property
    def folder(self) -> str:
        return f"{self.location.rstrip('/')}/{self.run}"

    @classmethod
    def from_environment(cls) -> "Settings | None":
        """A script can set a variable that its launcher has not."""
        given = {name: text for name, value in _LAUNCH_VARIABLES.items() if (text := value.strip())}
        variables = {name: value.strip() for name, value in os.environ.items()} | given
        if not (location := variables.get("ROUNDEL_CHECKPOINT")):
            return None
        return cls(
            location if "://" in location else str(_LAUNCH_FOLDER / location),
            _run_id(variables),
            _count(variables, "ROUNDEL_CHECKPOINT_INTERVAL", 300),
            _count(variables, "ROUNDEL_CHECKPOINT_KEEP", 3),
            variables.get("ROUNDEL_RESUME_FROM", ""),
            variables.get("ROUNDEL_JOB_UID", ""),
        )


def _run_id(variables: Mapping[str, str]) -> str:
    # Scripts that name their own run do so under horovodrun too, which has drawn an id by then.
    launched, own = variables.get("ROUNDEL_RUN_ID", ""), os.environ.get("ROUNDEL_RUN_ID", "").strip()
    run = own or launched if launched.startswith("local.") else launched
    if not run and (
        count := next((name for name in _RESTART_COUNTS if variables.get(name, "0") != "0"), None)
    ):
        raise ValueError(
            f"This launch is a restart ({count}), but has no ROUNDEL_RUN_ID, so it would start from the top. "
            "Set that to the name of the earlier run's folder."
        )
    if run and not re.fullmatch(r"\w[\w.-]*", run, re.ASCII):
        raise ValueError(f"ROUNDEL_RUN_ID may hold only letters, digits, '.', '_' and '-', not {run!r}.")
    return run or _OWN_RUN


def _count(variables: Mapping[str, str], name: str, default: int) -> int:
    text = variables.get(name) or str(default)
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{name} must be a whole number above 0, not {text!r}.")
    return int(text)
