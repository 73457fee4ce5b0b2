"""The base classes of states. They save, restore and sync, and the runtime decides when."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from horovod._roundel import CommitRecord, Decision
from horovod.common import _in_place, _loaders
from horovod.common._basics import current_runtime, runtime, wait_for_queued_work
from horovod.common._generators import Generator, global_generators
from horovod.common._per_rank import PerRank, RankState, with_loaders_marked
from horovod.common._serialization import TensorCodec
from horovod.common.exceptions import HostsUpdatedInterrupt


class State:
    """What a script needs to go on after workers have come or gone.

    A subclass supplies `save`, `restore` and `sync`, and may supply `reset`. For checkpoints it
    also supplies `export_commit` and `import_commit`. They need not cover each rank's random
    generators, nor an attribute that is assigned a `PerRank`.

    Args:
        bcast_object: Returns rank 0's value of the object that it is given.
        get_rank: Returns this process's rank.
    """

    _codec = TensorCodec()
    # `elastic.run` commits right after its sync, which then need not save.
    _commit_follows_sync = False
    _has_just_committed = False

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    @functools.cached_property
    def _commit_record(self) -> CommitRecord:
        # A subclass may save before it has called this class's constructor.
        return CommitRecord()

    @functools.cached_property
    def _rank_state(self) -> RankState:
        return RankState()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._rank_state.values or isinstance(value, PerRank):
            if name not in self._rank_state.values and name in vars(self):
                raise TypeError(
                    f'"{name}" is one value for all ranks. Mark it as PerRank when it is first set.'
                )
            value = self._rank_state.assign(name, value)
        super().__setattr__(name, value)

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
        wait_for_queued_work()
        current_runtime().commit(WholeState(self))
        self._has_just_committed = True
        try:
            self.check_host_updates()
        finally:
            self._has_just_committed = False

    def check_host_updates(self) -> None:
        """A collective. Raise `HostsUpdatedInterrupt` on all ranks if the membership has changed."""
        if not self._has_just_committed:
            wait_for_queued_work()
            if not current_runtime().is_elastic():
                # The ranks of a fixed-size job hear of a stop one by one, and then save with no collective.
                self._rank_state.share(self)
        if current_runtime().check_membership(WholeState(self)) != Decision.CONTINUE:
            # A rank that does need the state says so itself, once it is in the new membership.
            raise HostsUpdatedInterrupt(skip_sync=True)
        self._rank_state.cancel()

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

    def _generators(self) -> dict[str, Generator]:
        """Those that the script draws from without having given them to the state."""
        return global_generators()

    def _shared_generators(self) -> dict[str, Generator]:
        """Those among the state's values that are not marked `PerRank`."""
        return {}

    def _gpu(self) -> Any:
        """The PyTorch device for a `PerRank` tensor that was on a GPU."""
        return "cuda"

    def _expect_training(self) -> None:
        """The generators are those of the last commit, and the script is about to go on from there."""

    def _sync_before_commit(self) -> None:
        self._commit_follows_sync = True
        try:
            self.sync()
        finally:
            self._commit_follows_sync = False

    def _is_sharded(self) -> bool:
        """Whether each rank holds a part that no other has."""
        return False

    def _import_codec(self) -> TensorCodec | None:
        """For a sharded state, a codec that knows which blocks of a checkpoint this rank needs."""
        return None

    def _export_obstacle(self) -> str | None:
        return missing_export(self)

    def _end_export(self) -> None:
        """The checkpoint has done with what `export_commit` returned."""

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        """The names of the weights in what `export_commit` returned that hold an inf or a NaN."""
        return iter(())


class WholeState:
    """A state together with what differs by rank. The runtime calls this in the state's place.

    So the script's own subclass gets that part whichever methods it overrides.
    """

    def __init__(self, state: State) -> None:
        self._state, self._ranks = state, state._rank_state
        self._commit_record = state._commit_record

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def _share_local_work(self) -> None:
        self._state._share_local_work()
        self._ranks.share(self._state)

    def save(self) -> None:
        self._state.save()
        self._ranks.commit()

    def restore(self) -> None:
        self._state.restore()
        self._ranks.restore(self._state)

    def on_reset(self) -> None:
        with self._ranks.resetting():
            self._state.on_reset()

    def sync(self) -> None:
        self._state.sync()
        self._ranks.sync(self._state)

    def _sync_before_commit(self) -> None:
        self._state._sync_before_commit()
        self._ranks.sync(self._state)

    def begin_training(self) -> None:
        """A collective. Nothing may draw a number between this and the training function."""
        self._ranks.begin_training(self._state)
        self._state._expect_training()

    def export_commit(self) -> dict[str, Any]:
        return self._state.export_commit() | self._ranks.export_commit()

    def import_commit(self, values: dict[str, Any]) -> None:
        self._state.import_commit(self._ranks.import_commit(values))


def missing_export(saver: object) -> str | None:
    """A class that adds to `save` but not to `export_commit` would resume with part of its state."""
    kind = next(kind for kind in type(saver).__mro__ if vars(kind).keys() & {"save", "export_commit"})
    if "export_commit" in vars(kind):
        return None
    return f"{kind.__name__} has its own save(), so it needs export_commit() and import_commit() too"


class ObjectState(State):
    """State that consists of picklable values.

    Generators and objects with a `state_dict` are restored in place. Other values are deep-copied.

    Args:
        bcast_object: Returns rank 0's value of the object that it is given.
        get_rank: Returns this process's rank.
        **kwargs: The values. Each becomes an attribute.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        values = {name: with_loaders_marked(name, value) for name, value in kwargs.items()}
        shared = {name: value for name, value in values.items() if not isinstance(value, PerRank)}
        self._saved_values: dict[str, Any] = dict.fromkeys(shared)
        # The objects of the last commit, for the values that are restored in place.
        self._saved_objects = {name: value for name, value in shared.items() if _in_place.is_in_place(value)}
        for name, value in values.items():
            setattr(self, name, value)
        ObjectState._take_snapshot(self)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that the keywords are attributes.
        raise AttributeError(f"This state has no {name!r}. Pass it as a keyword when you make the state.")

    def __setattr__(self, name: str, value: Any) -> None:
        if _loaders.is_loader(value) and name in vars(self).get("_saved_values", ()):
            raise TypeError(f'"{name}" is one value for all ranks. Give the state a loader when you make it.')
        super().__setattr__(name, value)

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self._saved_values}
        return values | {name: _in_place.state_of(values[name]) for name in self._saved_objects}

    def _set_values(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in self._saved_objects and value is not None:
                _in_place.load_into(name, getattr(self, name), value)
            else:
                setattr(self, name, value)

    def _shared_generators(self) -> dict[str, Generator]:
        found: dict[str, Generator] = {}
        for name in self._saved_objects:
            found |= _in_place.generators_in(name, getattr(self, name))
        return found

    def save(self) -> None:
        runtime.replace_commit(self._commit_record, self._take_snapshot)

    def _take_snapshot(self) -> None:
        self._saved_values = copy.deepcopy(self._values())
        self._saved_objects = {name: getattr(self, name) for name in self._saved_objects}
        self._rank_state.save(self)

    def export_commit(self) -> dict[str, Any]:
        return self._saved_values

    def import_commit(self, values: dict[str, Any]) -> None:
        self._set_values({name: value for name, value in values.items() if name in self._saved_values})

    def restore(self) -> None:
        for name, value in self._saved_objects.items():
            setattr(self, name, value)
        self._set_values(copy.deepcopy(self._saved_values))
        self._rank_state.restore(self)
        self._expect_training()

    def sync(self) -> None:
        if self._saved_values:
            self._set_values(self._bcast_object(self._values()))
        if not self._commit_follows_sync:
            # So that `restore` does not undo the sync. A subclass's `save` may cover what it has yet to sync.
            runtime.replace_commit(self._commit_record, self._take_snapshot)
