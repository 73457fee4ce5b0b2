"""The base classes of states. They save, restore and sync, and the runtime decides when."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from horovod._roundel import CommitRecord, Decision
from horovod.common._basics import current_runtime, runtime
from horovod.common._serialization import TensorCodec
from horovod.common.exceptions import HostsUpdatedInterrupt


class State:
    """What a script needs to go on after workers have come or gone.

    A subclass supplies `save`, `restore` and `sync`, and may supply `reset`. For checkpoints it
    also supplies `export_commit` and `import_commit`.

    Args:
        bcast_object: Returns rank 0's value of the object that it is given.
        get_rank: Returns this process's rank.
    """

    _codec = TensorCodec()
    # `elastic.run` commits right after its sync, which then need not save.
    _commit_follows_sync = False

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    @functools.cached_property
    def _commit_record(self) -> CommitRecord:
        # A subclass may save before it has called this class's constructor.
        return CommitRecord()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have functions called after each change of membership, before the state is synced.

        Args:
            callbacks: Functions that take no arguments.
        """
        self._reset_callbacks.extend(callbacks)

    def on_hosts_updated(self, timestamp: float, update_res: object) -> None:
        """For Horovod's driver. Here the runtime hears of each change itself, so this does nothing.

        Args:
            timestamp: Ignored.
            update_res: Ignored.
        """

    def on_reset(self) -> None:
        """Call `reset`, and then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """A collective. Save the state to roll back to after a failure, then check for a new membership."""
        current_runtime().commit(self)
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """A collective. Raise `HostsUpdatedInterrupt` on all ranks if the membership has changed."""
        if current_runtime().check_membership(self) != Decision.CONTINUE:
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
        """Take over the values of a checkpoint.

        Args:
            values: What `export_commit` once returned.
        """
        raise NotImplementedError

    def _share_local_work(self) -> None:
        """A collective. Give the other ranks what only this one holds, so that it is not lost with it."""

    def _sync_before_commit(self) -> None:
        self._commit_follows_sync = True
        try:
            self.sync()
        finally:
            self._commit_follows_sync = False

    def _export_obstacle(self) -> str | None:
        return missing_export(self)

    def _end_export(self) -> None:
        """The checkpoint has done with what `export_commit` returned."""

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """The names of the weights in what `export_commit` returned that hold an inf or a NaN."""
        return iter(())


def missing_export(saver: object) -> str | None:
    """A class that adds to `save` but not to `export_commit` would resume with part of its state."""
    kind = next(kind for kind in type(saver).__mro__ if vars(kind).keys() & {"save", "export_commit"})
    if "export_commit" in vars(kind):
        return None
    return f"{kind.__name__} has its own save(), so it needs export_commit() and import_commit() too"


class ObjectState(State):
    """State that consists of picklable values.

    Args:
        bcast_object: Returns rank 0's value of the object that it is given.
        get_rank: Returns this process's rank.
        **kwargs: The values. Each becomes an attribute.
    """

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
        runtime.replace_commit(self._commit_record, self._take_snapshot)

    def _take_snapshot(self) -> None:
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
            # So that `restore` does not undo the sync. A subclass's `save` may cover what it has yet to sync.
            runtime.replace_commit(self._commit_record, self._take_snapshot)
