"""Loaders that have a position of their own, such as torchdata's `StatefulDataLoader`."""

import weakref
from collections.abc import Sequence
from typing import Any

from horovod.common import _distributed_sampler
from horovod.common._frameworks import is_instance
from horovod.common._generators import Generator, generator_of, global_generators, rewinding

# Roundel's keys in the position of a loader with a `DistributedSampler`. Both count the samples of all
# ranks: those of the epoch that were read before its size last changed, and all that have been read.
_SKIPPED, _READ = "elastic.skipped", "elastic.read"


def is_dataset(value: object) -> bool:
    return is_instance(value, "torch.utils.data", "IterableDataset")


def is_loader(value: object) -> bool:
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    is_data_loader = is_instance(value, "torch.utils.data", "DataLoader")
    return is_data_loader or is_dataset(value) or is_instance(value, "torchdata.nodes", "Loader")


def is_torchdata(loader: object) -> bool:
    """Whether its position is that of a `StatefulDataLoader`. A subclass may have another."""
    method = getattr(type(loader), "state_dict", None)
    return getattr(method, "__qualname__", None) == "StatefulDataLoader.state_dict"


def sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batches is None else getattr(batches, "sampler", batches)


def has_elastic_sampler(loader: Any) -> bool:
    """Then the position is the sampler's, which counts what was trained on and not what was read ahead."""
    sampler = sampler_of(loader)
    return is_torchdata(loader) and is_instance(sampler, "horovod.torch.elastic.sampler", "ElasticSampler")


def generators(loader: Any) -> dict[str, Generator]:
    """Those that seed its workers and shuffle its next epoch."""
    owners = {"loader": loader, "sampler": sampler_of(loader)}
    found = {name: generator_of(getattr(owner, "generator", None)) for name, owner in owners.items()}
    return {name: each for name, each in found.items() if each is not None}


def position(loader: Any) -> Any:
    if has_elastic_sampler(loader):
        return sampler_of(loader).state_dict()
    if not is_torchdata(loader):
        return loader.state_dict()
    if loader._iterator is not None:
        return _with_counts(loader, loader.state_dict())
    # Its `state_dict` makes an iterator, which would fix the order before the script calls `set_epoch`.
    resumption = vars(loader).get("_get_iterator")
    if resumption is None or not resumption.is_current(loader):
        if loader.next_iter_state is None:
            _distributed_sampler.forget_count(sampler_of(loader))
        seek(loader, _with_counts(loader, loader.next_iter_state or loader.state_dict()))
    return loader._get_iterator.position


def _can_divide_anew(loader: Any) -> bool:
    """Whether it is known which samples of its epoch all ranks together have read."""
    is_batched = is_torchdata(loader) and loader.batch_size is not None
    return is_batched and _distributed_sampler.has_known_order(sampler_of(loader))


def _with_counts(loader: Any, position: dict[str, Any]) -> dict[str, Any]:
    if not _can_divide_anew(loader):
        return position
    # A loader with persistent workers keeps its iterator for the next epoch, with a new `_sampler_iter`.
    epoch, skipped = getattr(loader._iterator, "_roundel_skipped", (None, 0))
    skipped = skipped if epoch is getattr(loader._iterator, "_sampler_iter", None) else 0
    read = skipped + _batches_read(position) * loader.batch_size * sampler_of(loader).num_replicas
    return position | {_SKIPPED: skipped, _READ: read}


def _batches_read(position: dict[str, Any]) -> int:
    if snapshot := position.get("_snapshot"):
        return int(snapshot["_snapshot_step"] + position["_steps_since_snapshot"])
    return int(position.get("_num_yielded", 0))


def is_between_epochs(loader: Any, position: Any) -> bool:
    if not is_torchdata(loader):
        return False
    return bool(position.get("_iterator_finished")) or not (_batches_read(position) or position.get(_READ))


def at_another_size(loader: Any, positions: Sequence[Any]) -> Any:
    """The position that goes on within the epoch from those of all ranks, or None if there is none."""
    if not _can_divide_anew(loader) or all(is_between_epochs(loader, each) for each in positions):
        return None
    read, *others = {each.get(_READ) for each in positions}
    return None if others or read is None else {_SKIPPED: read, _READ: read}


def seek(loader: Any, position: Any) -> None:
    """The loader's next iterator goes on from `position`."""
    if not is_torchdata(loader):
        loader.load_state_dict(position)
        return
    begin_epoch(loader)
    if has_elastic_sampler(loader) and "processed_num" in position:
        sampler_of(loader).load_state_dict(position)
        if not position["processed_num"]:
            return
    else:
        loader.load_state_dict({key: each for key, each in position.items() if key not in (_SKIPPED, _READ)})
    loader._get_iterator = _Resumption(loader, position)


def begin_epoch(loader: Any) -> None:
    """Have a `StatefulDataLoader` forget its position."""
    vars(loader).pop("_get_iterator", None)
    loader.load_state_dict({})
    loader.next_iter_state = None


class _Resumption:
    """Stands in for a `StatefulDataLoader`'s `_get_iterator` once, to make the iterator after a `seek`."""

    def __init__(self, loader: Any, position: dict[str, Any]) -> None:
        # A cycle would keep the loader's workers running after the script has dropped it.
        self._loader = weakref.ref(loader)
        self._loaded = loader.next_iter_state
        self.position = position

    def is_current(self, loader: Any) -> bool:
        """The script may have loaded another position since."""
        return loader.next_iter_state is self._loaded

    def __call__(self) -> Any:
        loader: Any = self._loader()
        del loader._get_iterator
        skipped = self.position.get(_SKIPPED, 0) if self.is_current(loader) else 0
        # A new iterator draws a seed, and may read up to its position. An undisturbed run makes none here.
        with rewinding([*global_generators().values(), *generators(loader).values()]):
            iterator = _iterator_of_rest(loader, skipped) if skipped else loader._get_iterator()
        if iterator._finished:
            _distributed_sampler.forget_count(sampler_of(loader))
        return iterator


def _iterator_of_rest(loader: Any, skipped: int) -> Any:
    sampler = sampler_of(loader)
    loader.batch_sampler.sampler = _distributed_sampler.share_of_rest(sampler, skipped)
    try:
        iterator = loader._get_iterator()
    finally:
        loader.batch_sampler.sampler = sampler
    iterator._roundel_skipped = iterator._sampler_iter, skipped
    return iterator
