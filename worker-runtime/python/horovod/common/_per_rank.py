"""The part of a state that differs by rank: `PerRank` values, loaders and random generators.

It belongs to a rank's number and not to its process, since survivors are renumbered.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NoReturn, Protocol

from horovod.common import _entries, _in_place, _loader_handover, _loaders
from horovod.common._basics import current_engine, is_initialized, rank, size
from horovod.common._entries import Chunks, Entry, Exchange, Table
from horovod.common._generators import Generator
from horovod.common._loader_handover import Origin, Place, Provenance
from horovod.common._objects import broadcast_object

# Its key in a checkpoint. No keyword can have this name.
RANKS = "elastic.ranks"


class PerRank:
    """Marks a value of a state that each rank keeps for itself. The state's attribute is the value.

    It is rolled back and checkpointed, and after a change of membership it goes to the process that has
    the rank's number. A number that the job has never had begins with the value that its script gives.

    Args:
        value: Anything that can be pickled. A generator, a parameter, a variable or an object with a
            `state_dict` is restored in place.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> NoReturn:
        raise TypeError("PerRank must wrap a whole value of a state, and cannot be within another value.")


def with_loaders_marked(name: str, value: Any) -> Any:
    """A loader is kept for each rank without being asked."""
    are_loaders = {*map(_loaders.is_loader, _in_place.members(value).values())}
    if are_loaders == {True, False}:
        raise TypeError(f'"{name}" holds a loader among other values. Give the loader a keyword of its own.')
    return PerRank(value) if True in are_loaders else value


class Owner(Protocol):
    """A state. Its attributes hold the live values."""

    def _generators(self) -> dict[str, Generator]: ...
    def _shared_generators(self) -> dict[str, Generator]: ...
    def _gpu(self) -> Any: ...


class _Sharing(Enum):
    """What the script means a generator's stream to be, which decides that of a new rank."""

    SHARED = auto()
    OWN = auto()
    # It is shared if the ranks have been in step.
    UNKNOWN = auto()


class _Stage(Enum):
    # The live values are the ranks' own.
    SETTLED = auto()
    # The ranks may have other numbers, or the state has come from a checkpoint.
    AWAITING_HAND_OVER = auto()
    # The same, while the reset callbacks run.
    RESETTING = auto()
    HANDED_OVER = auto()


@dataclass
class _Value:
    is_in_place: bool
    # None if the state was made before `hvd.init()`.
    built_for: Place | None
    origin: Origin
    # By their keys among the value's members, from their first hand-over on.
    loaders: dict[Any, Provenance] = field(default_factory=dict)


class RankState:
    """Keeps every rank's entry of the last commit, so that any survivor can hand them out and store them."""

    def __init__(self) -> None:
        self.values: dict[str, _Value] = {}
        self._stage = _Stage.SETTLED
        self._has_trained = False
        # What `restore` goes back to. After a `save` with no commit it is ahead of the table.
        self._own: Entry = {}
        self._committed = Table()
        # It has been shared for a commit, which may yet fail.
        self._pending: Table | None = None
        self._exchange = Exchange(Table())

    def assign(self, name: str, value: Any) -> Any:
        """Note that the script gives `name` a value. Returns it without its mark."""
        value = value.value if isinstance(value, PerRank) else value
        if hasattr(type(value), "_flatten_layers") or hasattr(type(value), "apply_gradients"):
            raise TypeError(f'A copy of "{name}" would not be what Keras trains. Give PerRank its variables.')
        if name not in self.values and self._has_trained:
            raise TypeError(f'Mark "{name}" as PerRank before elastic.run, or a worker that joins lacks it.')
        self.values[name] = _Value(
            self.values[name].is_in_place if name in self.values else _in_place.is_in_place(value),
            Place.current() if is_initialized() else None,
            Origin.RESET_CALLBACK if self._stage is _Stage.RESETTING else Origin.ELSEWHERE,
        )
        return value

    def _generators(self, state: Owner) -> dict[str, tuple[Generator, _Sharing]]:
        """Their names have a dot, unlike those of the script's values."""
        found = {f"random.{name}": (each, _Sharing.UNKNOWN) for name, each in state._generators().items()}
        found |= {name: (each, _Sharing.SHARED) for name, each in state._shared_generators().items()}
        for name, value in self.values.items():
            if value.is_in_place:
                within = _in_place.generators_in(name, getattr(state, name))
                sharing = _Sharing.UNKNOWN if _loaders_in(state, name) else _Sharing.OWN
                found |= {path: (each, sharing) for path, each in within.items()}
        return found

    def _read(self, state: Owner) -> Entry:
        # Values come first, since a loader may draw a number to tell its position.
        entry = {name: self._encode(name, getattr(state, name)) for name in self.values}
        for name, (generator, _) in self._generators(state).items():
            if (saved := generator.read()) is not None:
                entry[name] = _entries.split_generator(saved)
        return entry

    def _encode(self, name: str, value: Any) -> Chunks:
        return _entries.encode(_in_place.state_of(value) if self.values[name].is_in_place else value)

    def _write_value(self, state: Owner, name: str, chunks: Chunks) -> None:
        saved = _entries.decode(chunks, state._gpu())
        if self.values[name].is_in_place and saved is not None:
            _in_place.load_into(name, getattr(state, name), saved)
        else:
            object.__setattr__(state, name, saved)

    def share(self, state: Owner) -> None:
        """A collective. Prepare a commit."""
        # Nobody waits for a worker that has yet to join.
        if current_engine().is_admitted():
            self._pending = self._exchange.share(self._read(state))

    def commit(self) -> None:
        if self._pending is not None:
            self._committed, self._pending = self._pending, None
            self._own = self._committed.entries[rank()]

    def cancel(self) -> None:
        """No commit follows the last `share`."""
        self._pending = None

    def save(self, state: Owner) -> None:
        """Keep this rank's own entry, unless a commit is about to."""
        if self._pending is None:
            self._own = self._read(state)

    def restore(self, state: Owner) -> None:
        self.cancel()
        for name in self.values.keys() & self._own.keys():
            self._write_value(state, name, self._own[name])
        for name, (generator, _) in self._generators(state).items():
            if name in self._own:
                generator.write(b"".join(self._own[name]))

    @contextmanager
    def resetting(self) -> Iterator[None]:
        """The reset callbacks run within."""
        self._stage = _Stage.RESETTING
        try:
            yield
        finally:
            self._stage = _Stage.AWAITING_HAND_OVER

    def sync(self, state: Owner) -> None:
        """A collective. Ranks may be at different commits, so the entries are those that rank 0 has."""
        is_due = self._stage is _Stage.AWAITING_HAND_OVER
        self._hand_over(state, broadcast_object(self._committed if is_due else Table(), 0, "elastic.table"))

    def begin_training(self, state: Owner) -> None:
        """A collective. With no sync before it, all ranks have the same commit, but maybe new numbers."""
        if self._stage is not _Stage.HANDED_OVER:
            self._hand_over(state, self._committed)
        self.commit()
        self._stage, self._has_trained = _Stage.SETTLED, True

    def _hand_over(self, state: Owner, table: Table) -> None:
        own = table.entry(rank())
        for name, value in self.values.items():
            if value.is_in_place and _loaders_in(state, name):
                self._hand_over_loaders(state, name, table)
            elif name in own:
                self._write_value(state, name, own[name])
        table = table._replace(in_step=self._in_step(table))
        for name, (generator, sharing) in self._generators(state).items():
            _hand_over_generator(name, generator, sharing, table)
        self._exchange = Exchange(table)
        self.share(state)
        self._stage = _Stage.HANDED_OVER

    def _hand_over_loaders(self, state: Owner, name: str, table: Table) -> None:
        value = self.values[name]
        saved = [_entries.decode(entry[name]) for entry in table.entries[: table.size] if name in entry]
        for key, member in _in_place.members(getattr(state, name)).items():
            positions = [_in_place.member_state(each, key) for each in saved]
            if _loaders.is_loader(member):
                provenance = Provenance(value.built_for or Place.current(), value.origin)
                label = name if key is None else f"{name}.{key}"
                _loader_handover.hand_over(
                    label, member, value.loaders.setdefault(key, provenance), positions
                )
            elif rank() < len(positions):
                _in_place.load_into(name, member, positions[rank()])

    def _in_step(self, table: Table) -> frozenset[str]:
        if table.size < 2:
            return table.in_step
        first, *others = table.entries[: table.size]
        generators = (name for name in first if "." in name)
        return frozenset(name for name in generators if all(each.get(name) == first[name] for each in others))

    def export_commit(self) -> dict[str, Any]:
        """Plain data. Each of the script's values is a list by rank."""
        table = self._committed

        def by_rank(name: str, convert: Any) -> list[Any]:
            return [convert(entry[name]) if name in entry else None for entry in table.entries]

        generators = sorted({name for entry in table.entries for name in entry if "." in name})
        own = {
            "size": table.size,
            "in_step": sorted(table.in_step),
            "generators": {name: by_rank(name, b"".join) for name in generators},
            "on_gpu": {name: by_rank(name, lambda each: [*_entries.placement(each)]) for name in self.values},
        }
        return {name: by_rank(name, _entries.decode) for name in self.values} | {RANKS: own}

    def import_commit(self, values: dict[str, Any]) -> dict[str, Any]:
        """Take the entries in a checkpoint, to be handed out by the next sync. Returns the other values."""
        own = values.get(RANKS) or {"size": 0, "in_step": [], "generators": {}, "on_gpu": {}}
        if odd := sorted(own["on_gpu"].keys() - self.values.keys()):
            raise ValueError(f'The checkpoint has "{odd[0]}" for each rank. Give it to the state as PerRank.')
        ranks = own["size"] or size()
        entries: list[Entry] = [{} for _ in range(max([ranks, *map(len, own["generators"].values())]))]
        for name, states in own["generators"].items():
            for entry, saved in zip(entries, states, strict=False):
                if saved is not None:
                    entry[name] = _entries.split_generator(saved)
        for name in self.values.keys() & values.keys():
            if name in own["on_gpu"]:
                for entry, saved, on_gpu in zip(entries, values[name], own["on_gpu"][name], strict=False):
                    if on_gpu is not None:
                        entry[name] = _entries.with_placement(_entries.encode(saved), bytes(on_gpu))
            else:
                # It was one value for all ranks then.
                chunks = _entries.encode(values[name])
                for entry in entries:
                    entry[name] = chunks
        self._committed = Table(tuple(entries), ranks, frozenset(own["in_step"]))
        self._stage = _Stage.AWAITING_HAND_OVER
        return {name: each for name, each in values.items() if name != RANKS and name not in self.values}


def _loaders_in(state: Owner, name: str) -> bool:
    return any(map(_loaders.is_loader, _in_place.members(getattr(state, name)).values()))


def _hand_over_generator(name: str, generator: Generator, sharing: _Sharing, table: Table) -> None:
    first, own = table.entry(0).get(name), table.entry(rank()).get(name)
    if rank() >= table.size and first is not None:
        is_in_step = sharing is not _Sharing.OWN and name in table.in_step
        if is_in_step or (own is None and sharing is _Sharing.SHARED):
            own = first
        elif own is None:
            # The joiner's own seed may be that of rank 0, or follow from its provisional rank.
            generator.seed_from(f"{name} {rank()}".encode(), *first)
    if own is not None:
        generator.write(b"".join(own))
