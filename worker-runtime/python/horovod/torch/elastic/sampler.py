"""`ElasticSampler`."""

import itertools
import random
from collections.abc import Iterator, Sized

import torch
from horovod.common._basics import rank, size

__all__ = ["ElasticSampler"]


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Shares out the samples of an epoch that have not been trained on, among the current ranks.

    Put it in the `TorchState`. Call `record_batch` after each step, and `set_epoch` at the end of
    each epoch. Then every sample is used once in an epoch, besides a few that pad its last step.

    Args:
        dataset: Anything with a length.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch's number, it decides that order. It must be equal on all ranks.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._order: tuple[object, list[int]] = None, []
        # The state of PyTorch's generator when training was resumed within an epoch.
        self._generator_at_resume: torch.Tensor | None = None
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch, with all samples to do.

        Args:
            epoch: Its number.
        """
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Note that every rank has trained on its next batch.

        Args:
            batch_idx: Ignored, since batches are taken in order.
            batch_size: How many samples each rank's batch had.
        """
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples have been trained on."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Go on from an earlier point.

        Args:
            state_dict: What `state_dict` returned there.
        """
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._generator_at_resume = None
        self.reset()

    def reset(self) -> None:
        """Share out what is left among the current ranks."""
        self.num_replicas, self.rank = size(), rank()
        self.remaining_indices = self._epoch_order()[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def _epoch_order(self) -> list[int]:
        """The order is kept, because a recovery resets several times and shuffling millions takes seconds."""
        key = len(self.dataset), self.shuffle, self.seed + self.epoch
        if self._order[0] != key:
            self._order = key, list(range(len(self.dataset)))
            if self.shuffle:
                random.Random(self.seed + self.epoch).shuffle(self._order[1])
        return self._order[1]

    def _expect_new_iterator(self) -> None:
        self._generator_at_resume = torch.get_rng_state() if self.processed_num else None

    def _undo_loaders_draw(self) -> Iterator[int]:
        """Each iterator of a `DataLoader` draws a seed, and an undisturbed run makes none within an epoch.

        This yields nothing. It is a generator so that it runs at the first read, which follows the draw.
        """
        before, self._generator_at_resume = self._generator_at_resume, None
        if before is not None:
            replay = torch.Generator()
            replay.set_state(before)
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=replay)
            if replay.get_state().equal(torch.get_rng_state()):
                torch.set_rng_state(before)
        yield from ()

    def __iter__(self) -> Iterator[int]:
        padded = itertools.chain.from_iterable(itertools.repeat(self.remaining_indices))
        own = (
            itertools.islice(padded, self.rank, self.total_size, self.num_replicas) if self.total_size else ()
        )
        return itertools.chain(self._undo_loaders_draw(), own)

    def __len__(self) -> int:
        return self.num_samples
