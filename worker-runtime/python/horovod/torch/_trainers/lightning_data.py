"""Plans the batches of a Lightning trainer, and scales its settings that count a rank's batches."""

import os
from collections.abc import Iterable
from typing import Any

from horovod.common._basics import rank, size
from horovod.torch._trainers import batches
from horovod.torch._trainers.run import Run
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler


def _nominal_sampler(trainer: Any, loader: Any, nominal_size: int) -> DistributedSampler[int] | None:
    """That of rank 0 at the nominal size, if it is known."""
    changes_accumulation = (
        type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks
    )
    if type(loader.batch_sampler) is not BatchSampler or any(changes_accumulation):
        return None
    own: Any = loader.batch_sampler.sampler
    if type(own) is DistributedSampler and own.num_replicas == size():
        return DistributedSampler(own.dataset, nominal_size, 0, own.shuffle, own.seed, own.drop_last)
    is_replaced = type(own) in (RandomSampler, SequentialSampler) and (
        trainer._accelerator_connector.use_distributed_sampler
    )
    if is_replaced and size() == 1 < nominal_size:
        # Lightning would put this in its place under DDP.
        return DistributedSampler(loader.dataset, nominal_size, 0, seed=int(os.getenv("PL_GLOBAL_SEED", 0)))
    return None


def install_plan(trainer: Any, loader: Any, run: Run) -> batches.BatchPlan:
    nominal, original = run.nominal_size, loader.batch_sampler
    if (sampler := _nominal_sampler(trainer, loader, nominal)) is None:
        streams, length = batches.own_stream(original), len(loader)
    else:
        batch_sampler = BatchSampler(sampler, original.batch_size, original.drop_last)

        def streams(epoch: int, ranks: Iterable[int]) -> dict[int, list[Any]]:
            drawn = {}
            for sampler.rank in ranks:
                drawn[sampler.rank] = batches.batches_of(batch_sampler, epoch)
            return drawn

        length = len(batch_sampler)
    limit, interval = trainer.limit_train_batches, trainer.val_check_interval
    limited = min(length, limit) if isinstance(limit, int) else int(length * limit)
    counts = {"accumulate_grad_batches": trainer.accumulate_grad_batches, "limit_train_batches": limited}
    if trainer._val_check_time_interval is None:
        counts["val_check_interval"] = (
            interval if isinstance(interval, int) else max(1, int(limited * interval))
        )
    run.require_size([nominal] if sampler is None else batches.usable_sizes(nominal, *counts.values()))
    data = [limited, counts["accumulate_grad_batches"], *batches.fingerprint(loader.dataset)]
    run.require_same("data", data, "The training data, the batch size or the accumulation have changed.")
    if size() != nominal:
        for name, count in counts.items():
            run.overrides.set(trainer, name, count * nominal // size())
    plan = batches.BatchPlan(
        original,
        streams,
        length,
        nominal_size=nominal,
        rank=rank(),
        size=size(),
        seed=run.seed,
        current_epoch=lambda: int(trainer.fit_loop.epoch_progress.current.processed),
    )
    run.overrides.set(loader, "batch_sampler", plan)
    return plan


def rescale(progress: dict[str, Any], old_size: int, new_size: int) -> dict[str, Any]:
    """Lightning's counts of a rank's batches, for another size. A batch that is under way stays so."""

    def scaled(counts: dict[str, int]) -> dict[str, int]:
        ready = counts["ready"] * old_size // new_size
        return {stage: max(0, ready - (counts["ready"] - count)) for stage, count in counts.items()}

    return progress | {span: scaled(progress[span]) for span in ("total", "current")}
