"""Finds the checkpoint to go on from. A run starts afresh only if nothing is known to have been saved."""

import contextlib
from typing import Any, NamedTuple

from horovod._roundel import Store
from horovod.common._checkpoint_file import Checkpoint, TensorCodec, read_furthest
from horovod.common._checkpoints.settings import Settings
from horovod.common._odometer import Reading
from horovod.common.elastic import State

_GIVE_UP = (
    "Put the files back. Or give that work up by starting a new run, which can name this one in resumeFrom "
    "(ROUNDEL_RESUME_FROM) to go on from what is left."
)


class LostWorkError(Exception):
    """The store has less than was saved."""


class Start(NamedTuple):
    checkpoint: Checkpoint | None
    # What is wrong with the later checkpoints.
    damage: list[str]


def require_all_saved(store: Store, settings: Settings, saved_step: int | None) -> None:
    """`saved_step` is what the operator has recorded."""
    steps = [step for step, _ in store.steps(settings.run)]
    if saved_step is not None and max(steps, default=-1) < saved_step:
        found = f"ends at step {max(steps)}" if steps else "has no checkpoint"
        raise LostWorkError(
            f"step {saved_step} was saved, but {settings.folder} {found}. Every node must see the same files "
            f"there. {_GIVE_UP}"
        )


def find_start(store: Store, settings: Settings, saved_step: int | None, codec: TensorCodec) -> Start:
    steps = [step for step, _ in store.steps(settings.run)]
    checkpoint, damage = read_furthest(store, settings.run, steps, codec)
    if checkpoint is None and steps:
        raise LostWorkError(f"no checkpoint in {settings.folder} is sound. {_GIVE_UP} {' '.join(damage)}")
    if checkpoint is None:
        return _inherit(store, settings, codec) if settings.resume_from else Start(None, [])
    is_another_jobs = settings.job_uid and saved_step is None
    return Start(_without_time(checkpoint) if is_another_jobs else checkpoint, damage)


def _without_time(checkpoint: Checkpoint) -> Checkpoint:
    """Another job's time is not this one's goodput."""
    return checkpoint._replace(reading=Reading(checkpoint.reading.step))


def _last_to_save(store: Store, name: str, own: str) -> tuple[str, list[int]] | None:
    """Of the other runs whose id is `name`, or goes on from it after a dot: one, and its steps."""
    runs = {run: store.steps(run) for run in store.runs() if run != own and f"{run}.".startswith(f"{name}.")}
    saved = {run: max(written for _, written in entries) for run, entries in runs.items() if entries}
    last = max(saved, key=saved.__getitem__, default=None)
    return None if last is None else (last, [step for step, _ in runs[last]])


def _inherit(store: Store, settings: Settings, codec: TensorCodec) -> Start:
    run, steps = _last_to_save(store, settings.resume_from, settings.run) or (settings.run, [])
    checkpoint, damage = read_furthest(store, run, steps, codec)
    if checkpoint is None:
        lacking = f"{settings.location} has no checkpoint of {settings.resume_from} to resume from."
        raise RuntimeError(" ".join([lacking, *damage]))
    return Start(_without_time(checkpoint), damage)


def earlier_run(store: Store, settings: Settings) -> str | None:
    """Says what a job of the same name has saved before this one was made."""
    job, _, suffix = settings.run.rpartition(".")
    # A job may be allowed to list only its own folder.
    with contextlib.suppress(OSError):
        if settings.job_uid[:8] == suffix and (found := _last_to_save(store, job, settings.run)):
            return (
                f"Starting from the top, though the earlier run {found[0]} has saved step {found[1][0]}. "
                "To go on from there, make the job again with checkpoint.resumeFrom. With "
                "checkpoint.runName, one manifest both starts and resumes."
            )
    return None


def require_same_names(stored: dict[str, Any], own: dict[str, Any], state: State) -> None:
    """A script may gain a number or a text. Any other difference would leave part of the state behind."""
    theirs, ours = _names(stored), _names(own)
    dropped = [name for name in theirs if name not in own and not hasattr(state, name)]
    unfilled = [name for name in ours if name not in theirs and not _is_trivial(own[name])]
    if dropped or unfilled:
        raise ValueError(
            f"The checkpoint holds {theirs}, and the state holds {ours}. Give the state the checkpoint's "
            "names, or start a new run and take what you need from hvd.elastic.load_checkpoint."
        )


def _names(values: dict[str, Any]) -> list[str]:
    """Those with a dot are Roundel's own."""
    return sorted(name for name, value in values.items() if "." not in name and value is not None)


def _is_trivial(value: object) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, list | dict | tuple) and not value)
