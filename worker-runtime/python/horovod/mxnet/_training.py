"""`DistributedOptimizer` and `DistributedTrainer`."""

import copy
import functools
import weakref
from typing import Any

import mxnet
from horovod.common import _weights
from horovod.common._basics import runtime
from horovod.common._calls import Request
from horovod.common._collectives import run_compressed
from horovod.common._objects import allgather_among
from horovod.common._reduce_ops import Average, reduce_spec
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.mxnet._calls import NDArray, calls, mxnet_errors
from horovod.mxnet.compression import Compression, Compressor

__all__ = ["DistributedOptimizer", "DistributedTrainer"]


class _Averager:
    def __init__(self, compression: type[Compressor], predivide: float, process_set: ProcessSet) -> None:
        if predivide == 0:
            raise ValueError("gradient_predivide_factor must not be 0.")
        self._compression, self.predivide, self.process_set = compression, predivide, process_set
        self._compared: set[str] = set()

    @mxnet_errors()
    def average(self, name: str, weights: dict[str, NDArray], gradients: list[NDArray]) -> None:
        if not (gradients and self.process_set.included()):
            return
        if name not in self._compared:
            self._compare(name, weights)
            self._compared.add(name)
        results = run_compressed(
            self._compression,
            lambda tensors, request, spec: calls.allreduce_(tensors, request, spec).run(),
            gradients,
            Request(name, self.process_set),
            reduce_spec(Average, 1 / self.predivide, self.predivide),
        )
        for gradient, result in zip(gradients, results, strict=True):
            if result is not gradient:
                calls.overwrite(gradient, result)

    def _compare(self, name: str, weights: dict[str, NDArray]) -> None:
        mine = {
            key: _weights.fingerprint(_weights.sample(each.asnumpy().ravel()).tolist())
            for key, each in weights.items()
        }
        fix = "Call hvd.broadcast_parameters(model.collect_params(), root_rank=0) before training."
        _weights.require_same(allgather_among(mine, name, self.process_set), self.process_set, fix)


class DistributedOptimizer(mxnet.optimizer.Optimizer):  # type: ignore[misc]
    """Averages each gradient over all ranks before `optimizer` applies it.

    Args:
        optimizer: An optimizer of MXNet.
        gradient_predivide_factor: Gradients are divided by this before an average, and multiplied after.
        num_groups: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that train together. On others, gradients stay as they are.

    Raises:
        ValueError: `gradient_predivide_factor` is 0.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self.__dict__.update(
            _optimizer=optimizer,
            _averager=_Averager(Compression.none, gradient_predivide_factor, process_set),
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __reduce__(self) -> Any:
        """A saved optimizer loads without Horovod."""
        return copy.copy, (self._optimizer,)

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.learning_rate)

    def create_state(self, index: Any, weight: NDArray) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: NDArray) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _average(self, index: Any, weight: Any, grad: Any) -> None:
        indices, weights, gradients = (
            list(each) if isinstance(index, list | tuple) else [each] for each in (index, weight, grad)
        )
        named = {str(self.idx2name.get(key, key)): each for key, each in zip(indices, weights, strict=True)}
        self._averager.average(", ".join(named), named, gradients)
        # Each parameter counts as one of several optimizers that take turns.
        runtime.count_update(weights[0])


# The live trainers, in the order in which they were made, which all ranks share.
_trainers: "weakref.WeakKeyDictionary[DistributedTrainer, None]" = weakref.WeakKeyDictionary()


@functools.cache
def _average_before_clipping() -> None:
    """Have `clip_global_norm` average first. To average once more in `step` then changes nothing."""
    clip = mxnet.gluon.utils.clip_global_norm

    @functools.wraps(clip)
    def average_and_clip(arrays: list[NDArray], *args: Any, **kwargs: Any) -> Any:
        given = {*map(id, arrays)}
        for trainer in list(_trainers):
            if any(id(gradient) in given for each in trainer._params for gradient in each._grad or ()):
                trainer._average()
        return clip(arrays, *args, **kwargs)

    mxnet.gluon.utils.clip_global_norm = average_and_clip


class DistributedTrainer(mxnet.gluon.Trainer):  # type: ignore[misc]
    """A Gluon Trainer that averages gradients over all ranks, with no key-value store.

    Args:
        params: The parameters to train, as a dict or a list.
        optimizer: An optimizer, or the name of one.
        optimizer_params: The options of an optimizer that is given by name.
        compression: How gradients are made smaller on their way.
        gradient_predivide_factor: Gradients are divided by this before an average, and multiplied after.
        prefix: Goes before the collectives' names, to tell several trainers apart.
        num_groups: Accepted for Horovod's sake. It changes nothing.
        process_set: The ranks that train together. On others, gradients stay as they are.

    Raises:
        ValueError: `gradient_predivide_factor` is 0, or the optimizer has another process set.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: type[Compressor] = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            # The trainer averages in its place, and so takes over its arguments.
            theirs = optimizer._averager
            if process_set is global_process_set:
                process_set = theirs.process_set
            elif theirs.process_set not in (global_process_set, process_set):
                raise ValueError("The DistributedTrainer and its optimizer have different process sets.")
            if gradient_predivide_factor == 1:
                gradient_predivide_factor = theirs.predivide
            optimizer = optimizer._optimizer
        self._averager = _Averager(compression, gradient_predivide_factor, process_set)
        self._name = f"{prefix or ''}gradients"
        ordered = [params[name] for name in sorted(params.keys())] if hasattr(params, "keys") else params
        super().__init__(ordered, optimizer, optimizer_params, kvstore=None)
        _trainers[self] = None
        _average_before_clipping()

    def _allreduce_grads(self) -> None:
        self._average()
        runtime.count_update(self)

    def _average(self) -> None:
        trained = [parameter for parameter in self._params if parameter.grad_req != "null"]
        if not (trained and self._averager.process_set.included()):
            return
        weights = [parameter.list_data()[0] for parameter in trained]
        gradients = [parameter.list_grad()[0] for parameter in trained]
        # With `ignore_stale_grad`, a parameter that this rank has not used keeps an old gradient.
        for weight, gradient in zip(weights, gradients, strict=True):
            if not weight._fresh_grad:
                calls.overwrite(gradient, mxnet.nd.zeros(gradient.shape, gradient.ctx, gradient.dtype))
        used = mxnet.nd.array([weight._fresh_grad for weight in weights], gradients[0].ctx)
        named = {parameter.name: weight for parameter, weight in zip(trained, weights, strict=True)}
        self._averager.average(self._name, named, [*gradients, used])
        for weight, share in zip(weights, used.asnumpy(), strict=True):
            weight._fresh_grad = bool(share)
