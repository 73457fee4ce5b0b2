"""State that outlives a change of the job's membership."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from horovod.common._basics import current_engine, current_session
from horovod.common._checkpoint_file import TensorCodec
from horovod.common._commits import last_commit
from horovod.common._odometer import odometer
from horovod.common.exceptions import HostsUpdatedInterrupt

__all__ = ["ObjectState", "State", "run_fn"]


class State:
    """What a script needs to go on after workers have come or gone.

    A subclass supplies `save`, `restore` and `sync`, and may supply `reset`. For checkpoints it
    also supplies `export_commit` and `import_commit`.
    """

    _codec = TensorCodec()
    # `elastic.run` commits right after its sync, which then need not save.
    _commit_follows_sync = False

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these called after each change of membership, before the state is synced."""
        self._reset_callbacks.extend(callbacks)

    def on_hosts_updated(self, timestamp: float, update_res: object) -> None:
        """For Horovod's driver. Here the engine hears of each change itself, so this does nothing."""

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """A collective. Save the state to roll back to after a failure, then check for a new membership."""
        if last_commit.failure is not None:
            raise last_commit.failure
        odometer.count_commit()
        self._commit_together()
        self.check_host_updates()

    def _commit_together(self) -> None:
        """A rank whose GPU collective was aborted passes rubbish on, and can answer no round after that.

        So once all ranks have answered, the state is sound, and may replace the last commit.
        """
        session = current_session()
        current_engine().synchronize()
        if session.is_admitted():
            current_engine().allreduce_max("elastic.commit", [0])
        self._commit_locally()

    def _commit_locally(self) -> None:
        # A collective that fails after it was handed back must not spoil the last good commit.
        current_engine().synchronize()
        with last_commit.replaced():
            self.save()

    def check_host_updates(self) -> None:
        """A collective. Raise `HostsUpdatedInterrupt` on all ranks if the membership has changed."""
        session = current_session()
        current_engine().synchronize()
        must_stop = session.is_dismissed()
        if session.is_elastic() and session.is_admitted():
            must_stop = current_engine().allreduce_max(
                "elastic.check", [must_stop or session.is_outdated()]
            ) != [0]
        if must_stop:
            # A rank that does need the state says so itself, once it is in the new membership.
            raise HostsUpdatedInterrupt(skip_sync=True)

    def save(self) -> None:
        """Keep a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Take over the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adjust to a new rank and size."""

    def export_commit(self) -> dict[str, Any]:
        """Return the saved copy, for a checkpoint. Another thread calls this, but never during a commit.

        The copy must be picklable, and no save may change it until this is called again.
        """
        raise NotImplementedError

    def import_commit(self, values: dict[str, Any]) -> None:
        """Take over what `export_commit` once returned."""
        raise NotImplementedError

    def _obstacle_to_export(self) -> str | None:
        return _unexported_save(self)

    def _end_export(self) -> None:
        """The checkpoint has done with what `export_commit` returned."""

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """The names of the weights in what `export_commit` returned that hold an inf or a NaN."""
        return iter(())


def _unexported_save(saver: object) -> str | None:
    """A class that adds to `save` but not to `export_commit` would resume with part of its state."""
    kind = next(kind for kind in type(saver).__mro__ if vars(kind).keys() & {"save", "export_commit"})
    if "export_commit" in vars(kind):
        return None
    return f"{kind.__name__} has its own save(), so it needs export_commit() and import_commit() too"


class ObjectState(State):
    """State that consists of picklable values. Each keyword becomes an attribute."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_values = copy.deepcopy(kwargs)
        self._set_values(kwargs)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that the keywords are attributes.
        raise AttributeError(f"This state has no {name!r}. Pass it as a keyword when you make the state.")

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_values}

    def _set_values(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def save(self) -> None:
        with last_commit.replaced():
            self._saved_values = copy.deepcopy(self._values())

    def export_commit(self) -> dict[str, Any]:
        return self._saved_values

    def import_commit(self, values: dict[str, Any]) -> None:
        self._set_values({name: value for name, value in values.items() if name in self._saved_values})

    def restore(self) -> None:
        self._set_values(copy.deepcopy(self._saved_values))

    def sync(self) -> None:
        if self._saved_values:
            self._set_values(self._bcast_object(self._values()))
        if not self._commit_follows_sync:
            with last_commit.replaced():
                self._save_synced()

    def _save_synced(self) -> None:
        """So that `restore` does not undo a sync. A subclass's `save` may cover what it syncs later."""
        self._saved_values = copy.deepcopy(self._values())


def run_fn(func: Callable[..., Any], reset: Callable[[], object]) -> Callable[..., Any]:
    """`hvd.elastic.run`. Roundel enters each new membership itself, so `reset` is never called."""
    from horovod.common._elastic_loop import run

    return run(func)
