"""`DistributedOptimizer`."""

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from horovod.common._basics import is_elastic, is_initialized, runtime, size
from horovod.common._reduce_ops import Adasum, Average, Sum, reduce_spec
from horovod.common.exceptions import HorovodInternalError, _NonRetryableError
from horovod.common.process_sets import ProcessSet, _id_of, _registered_as, global_process_set
from horovod.torch._adasum import combined_step
from horovod.torch._closure import ReducingClosure, reads_loss
from horovod.torch._dynamo import dynamo_disable
from horovod.torch._lossy import LossyCompressor
from horovod.torch._optimizer_state import keeping_containers
from horovod.torch._reduce_config import ReduceConfig
from horovod.torch._reducer import Reducer, reducer_of
from horovod.torch._status import Activity
from horovod.torch._wrapping import Wrapping
from horovod.torch.compression import Compression, Compressor

__all__ = ["DistributedOptimizer"]


class _Distributed(torch.optim.Optimizer):
    """A mixin that goes in front of the class of the user's optimizer."""

    _plain_class: type[torch.optim.Optimizer]
    _wrapping: Wrapping
    # None if the gradients stay on this rank.
    _reducer: Reducer | None
    _unwatch: Callable[[], object] | None = None
    # What a scheduler or the script had put in the place of `step` before the wrapping.
    _patched_step: Callable[..., Any] | None = None
    _is_skipping = False
    _zero_grad_keeps_tensors = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._wrapping.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step` from now on.

        Args:
            passes: How many backward passes follow a step before their sum is reduced.

        Raises:
            ValueError: It is below 1.
        """
        self._wrapping.passes_per_step = _checked_passes(passes)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes under this send nothing. The next one outside it, or `step`, reduces their sum."""
        wrapping = self._wrapping
        wrapping.no_sync_depth += 1
        try:
            yield
        finally:
            wrapping.no_sync_depth -= 1

    @dynamo_disable
    def synchronize(self) -> None:
        """Reduce the gradients that no backward pass has reduced, and wait for the other ranks' passes."""
        if watcher := self._wrapping.watcher:
            watcher.on_synchronize()
        self._synchronize_gradients(Activity.SYNCHRONIZE)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Under this, `step` takes the gradients as they are. Call `synchronize` first."""
        before, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = before

    @dynamo_disable
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if watcher := self._wrapping.watcher:
            watcher.on_step()
        is_alone = self._is_skipping or self._reducer is None
        if not is_alone or self._wrapping.is_awaited_in_step:
            self._synchronize_gradients(Activity.STEP)
        if self._is_skipping:
            self._wrapping.note_skipping_step()
        if is_alone or closure is None:
            loss = self._plain_step(closure, *args, **kwargs)
        else:
            config = self._wrapping.config if reads_loss(self._plain_class) else None
            reducing = ReducingClosure(closure, lambda: self._synchronize_gradients(Activity.STEP), config)
            loss = reducing.as_on_this_rank(self._plain_step(reducing, *args, **kwargs))
        self._follow_groups()
        self._wrapping.begin_step()
        if watcher := self._wrapping.watcher:
            watcher.on_stepped()
        runtime.count_update(self)
        return loss

    def _plain_step(self, closure: Callable[[], Any] | None, *args: Any, **kwargs: Any) -> Any:
        step = self._patched_step or super().step
        return step(*args, **kwargs) if closure is None else step(closure, *args, **kwargs)

    def _synchronize_gradients(self, activity: Activity) -> None:
        self._follow_groups()
        if self._reducer is not None:
            self._reducer.synchronize(self._wrapping, activity)

    def _follow_groups(self) -> None:
        if self._reducer is None:
            self._wrapping.follow(self.param_groups)
        else:
            self._reducer.follow(self._wrapping, self.param_groups)

    @dynamo_disable
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if watcher := self._wrapping.watcher:
            watcher.on_zero_grad()
        self._follow_groups()
        try:
            if self._reducer is not None:
                self._reducer.finish_pass()
        except _NonRetryableError:
            raise
        except HorovodInternalError:
            # A rollback calls this. Otherwise the next collective finds that the peer is gone.
            pass
        super().zero_grad(*args, **kwargs)
        gradients = self._wrapping.gradients.values()
        for gradient in gradients:
            gradient.note_cleared()
        self._zero_grad_keeps_tensors = any(each.parameter.grad is not None for each in gradients)
        self._wrapping.begin_step()

    def add_param_group(self, *args: Any, **kwargs: Any) -> None:
        super().add_param_group(*args, **kwargs)
        self._follow_groups()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with keeping_containers(self):
            super().load_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is wrapped like the original, since a plain one would train without the other ranks."""
        own = vars(_Distributed).keys() | _Distributed.__annotations__.keys()
        state = {key: value for key, value in self.__getstate__().items() if key not in own}
        wrapping, config = self._wrapping, self._wrapping.config
        names = [(each.parameter, each.name) for each in wrapping.gradients.values()]
        # Saved optimizers hold these arguments, so their form must not change.
        reduction = config.op, config.spec.prescale, config.spec.postscale
        options = reduction, config.compression, config.sparse_as_dense
        set_id, passes = config.process_set.process_set_id, wrapping.passes_per_step
        return _unpickle, (self._plain_class, state, names, options, set_id, passes)


class _AdasumDistributed(_Distributed):
    """Leaves the gradients alone, and combines the steps that the ranks take."""

    def skip_synchronize(self) -> Any:
        raise AssertionError(
            "With op=hvd.Adasum each step is synchronized, so skip_synchronize() cannot be used."
        )

    def _plain_step(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_groups()
        with combined_step(self._wrapping):
            return super()._plain_step(*args, **kwargs)


def _class_for(optimizer: torch.optim.Optimizer, front: type[_Distributed]) -> type[_Distributed]:
    plain = type(optimizer)

    def step(self: _Distributed, *args: Any, **kwargs: Any) -> Any:
        return front.step(self, *args, **kwargs)

    # Schedulers and GradScaler look for marks and parameters of `step`. With `hooked`, PyTorch does not
    # wrap it again, which would run the user's step hooks twice.
    functools.update_wrapper(step, plain.step)
    vars(step).update(getattr(optimizer.step, "__dict__", {}), __wrapped__=plain.step, hooked=True)
    return type(plain.__name__, (front, plain), {"step": dynamo_disable(step), "_plain_class": plain})


def _wrap(optimizer: Any, wrapping: Wrapping) -> _Distributed:
    config = wrapping.config
    has_peers = config.process_set.included() and (size() > 1 or is_elastic())
    is_adasum = config.op == Adasum and has_peers
    was_wrapped = isinstance(optimizer, _Distributed)
    if was_wrapped and isinstance(optimizer, _AdasumDistributed) != is_adasum:
        raise ValueError("An optimizer that is wrapped already cannot change to or from op=hvd.Adasum.")
    reducer = reducer_of(config.process_set) if has_peers and not is_adasum else None
    if reducer is not None:
        reducer.follow(wrapping, optimizer.param_groups)
        reducer.add(wrapping)
    if not was_wrapped:
        kind = _class_for(optimizer, _AdasumDistributed if is_adasum else _Distributed)
        vars(optimizer)["_patched_step"] = vars(optimizer).pop("step", None)
        object.__setattr__(optimizer, "__class__", kind)
    elif optimizer._unwatch is not None:
        optimizer._unwatch()
    unwatch = None if reducer is None else weakref.finalize(optimizer, reducer.remove, wrapping)
    vars(optimizer).update(_wrapping=wrapping, _reducer=reducer, _unwatch=unwatch)
    wrapped: _Distributed = optimizer
    wrapped._follow_groups()
    return wrapped


def _unpickle(
    plain: type[torch.optim.Optimizer],
    state: dict[str, Any],
    names: list[tuple[torch.Tensor, str]],
    options: tuple[tuple[int, float, float], type[Compressor] | LossyCompressor, bool],
    process_set_id: int,
    passes_per_step: int,
) -> torch.optim.Optimizer:
    optimizer = plain.__new__(plain)
    optimizer.__setstate__(state)
    if not is_initialized():
        return optimizer
    if (process_set := _registered_as(process_set_id)) is None:
        raise ValueError(f"The optimizer was wrapped for process set {process_set_id}. Add that set first.")
    reduction, compression, sparse_as_dense = options
    config = ReduceConfig(reduce_spec(*reduction), compression, sparse_as_dense, process_set)
    return _wrap(optimizer, Wrapping(dict(names), config, passes_per_step))


def _checked_passes(passes: int) -> int:
    if passes < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes}.")
    return passes


def _checked_names(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]]
) -> dict[torch.Tensor, str]:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be (name, parameter) tuples, as from model.named_parameters()."
        )
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"The names in named_parameters must be unique. These are not: {repeated}.")
    names = {parameter: name for name, parameter in pairs}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if unnamed := [list(parameter.shape) for parameter in parameters if parameter not in names]:
        raise ValueError(f"named_parameters leaves the optimizer's parameters of shapes {unnamed} unnamed.")
    return names


def _check_groups(num_groups: int, groups: int | list[list[torch.Tensor]] | None) -> None:
    if num_groups:
        warnings.warn("num_groups is deprecated. Use groups.", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if isinstance(groups, list) and all(isinstance(group, list) for group in groups):
        members = [parameter for group in groups for parameter in group]
        if not all(isinstance(parameter, torch.Tensor) for parameter in members):
            raise ValueError("groups may hold only parameters.")
        if len(set(members)) < len(members):
            raise ValueError("A parameter may be in only one of the groups.")
    elif not (groups is None or (isinstance(groups, int) and groups >= 0)):
        raise ValueError("groups must be a number of groups, or a list of lists of parameters.")


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: type[Compressor] | LossyCompressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> _Distributed:
    """Make `optimizer` reduce its gradients over all ranks.

    When `backward()` returns, each `.grad` that it reached holds the reduced value.

    Args:
        optimizer: It is changed in place, so schedulers and all else that holds it keep working.
        named_parameters: Names for messages and timelines, as from `model.named_parameters()`.
        compression: How gradients are made smaller on their way.
        backward_passes_per_step: After a step, passes send nothing until this many have been made.
        op: How the ranks' gradients are combined.
        gradient_predivide_factor: Gradients are divided by this before an average, and multiplied after.
        num_groups: Deprecated for `groups`.
        groups: It is checked but changes nothing, because gradients are always grouped into buckets.
        sparse_as_dense: Whether sparse gradients travel as dense ones.
        process_set: The ranks that train together. On others, the optimizer works alone.

    Returns:
        `optimizer`, which now also has `synchronize`, `skip_synchronize` and `no_sync`.

    Raises:
        ValueError: An option is not valid, or `named_parameters` repeats a name or misses a parameter.
    """
    _id_of(process_set)  # It raises unless the set is registered.
    _check_groups(num_groups, groups)
    if gradient_predivide_factor != 1.0 and (op != Average or gradient_predivide_factor == 0):
        raise ValueError("gradient_predivide_factor needs op=hvd.Average, and must not be 0.")
    if compression is Compression.low_rank:  # type: ignore[comparison-overlap]
        raise ValueError("Compression.low_rank needs a rank, as in Compression.low_rank(4).")
    if isinstance(compression, LossyCompressor) and op not in (Average, Sum):
        raise ValueError(f"{compression} needs op=hvd.Average or op=hvd.Sum.")
    names = {} if named_parameters is None else _checked_names(optimizer, named_parameters)
    spec = reduce_spec(op, 1 / gradient_predivide_factor, gradient_predivide_factor)
    config = ReduceConfig(spec, compression, sparse_as_dense, process_set)
    return _wrap(optimizer, Wrapping(names, config, _checked_passes(backward_passes_per_step)))
