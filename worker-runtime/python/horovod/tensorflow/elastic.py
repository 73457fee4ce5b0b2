"""Training that goes on when workers come and go."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy
import tensorflow as tf
from horovod.common import _elastic_loop
from horovod.common._basics import rank, runtime
from horovod.common._generators import Generator
from horovod.common._objects import broadcast_object
from horovod.common._state_compatibility import require_compatible
from horovod.common.elastic import ObjectState, PerRank, State
from horovod.common.exceptions import HorovodInternalError
from horovod.tensorflow import _first_step, _generators, _parts, _snapshot, _variables
from horovod.tensorflow._batches import GlobalBatches
from horovod.tensorflow._checkpoint import load_checkpoint
from horovod.tensorflow._description import IncompatibleFormError
from horovod.tensorflow._parts import AttributeRef, Parts
from horovod.tensorflow._replicas import CommittedVariableReplicas, VariableReplicas
from horovod.tensorflow._unfinished_steps import UnfinishedSteps

__all__ = ["GlobalBatches", "PerRank", "TensorFlowKerasState", "TensorFlowState", "load_checkpoint", "run"]

_S = TypeVar("_S", bound=State)
_P = ParamSpec("_P")
_T = TypeVar("_T")

# No keyword can have these names.
_VARIABLES, _CHANGES, _PASSES = "tensorflow.variables", "tensorflow.changes", "tensorflow.passes"


def run(func: Callable[Concatenate[_S, _P], _T]) -> Callable[Concatenate[_S, _P], _T]:
    """Make a training function go on when workers come or go.

    After each change it is called again from the top, with the state as of the last commit.

    Args:
        func: The training function. Its first argument is the state.
    """

    @functools.wraps(func)
    def translating(state: _S, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return func(state, *args, **kwargs)
        except tf.errors.UnknownError as error:
            # Any op may raise this class, so the runtime is asked whether a collective has failed.
            if not runtime.has_recoverable_failure():
                raise
            raise HorovodInternalError(error.message) from None

    return _elastic_loop.run(cast("Callable[Concatenate[_S, _P], _T]", translating))


def _layout(variables: list[Any]) -> list[str]:
    return [f"{each.dtype.base_dtype.name}{list(each.shape)}" for each in variables]


def _check_layout(variables: list[Any], wanted: list[str]) -> None:
    own = _layout(variables)
    advice = "Build the same model and optimizer on every rank before making the state."
    for index, (ours, theirs) in enumerate(zip(own, wanted, strict=False)):
        if ours != theirs:
            raise IncompatibleFormError(
                f'its variable "{variables[index].name}" is {ours}, not {theirs}. {advice}'
            )
    if len(own) != len(wanted):
        raise IncompatibleFormError(f"it has {len(own)} variables, not {len(wanted)}. {advice}")


class _VariablesState(ObjectState):
    _codec = _snapshot.ArrayCodec()

    def __init__(
        self,
        session: Any,
        values: dict[str, Any],
        models: dict[str, AttributeRef],
        optimizers: dict[str, AttributeRef],
    ) -> None:
        # A copy of a model or an optimizer would not be the one that the script trains.
        for name in [name for name, value in values.items() if _parts.is_part(value)]:
            setattr(self, name, values.pop(name))
            (optimizers if _variables.is_optimizer(getattr(self, name)) else models)[name] = AttributeRef(
                self, name
            )
        for name, model in models.items():
            within = _parts.optimizers_within(model.get())
            optimizers |= {f"{name}.{attribute}": place for attribute, place in within.items()}
        self._session, self._models = session, models
        super().__init__(broadcast_object, rank, **values)
        self._parts = Parts(models, optimizers, self._loose_variables)
        self._unfinished = UnfinishedSteps(self._parts, session)
        self._save_variables()
        self._first_form = self._saved_form

    def _loose_variables(self) -> list[Any]:
        return []

    def _main_variables(self) -> list[Any]:
        return _variables.distinct(self._loose_variables())

    def _save_variables(self) -> None:
        self._saved_variables = self._parts.variables()
        self._saved_arrays = _snapshot.read(self._saved_variables, self._session)
        self._saved_form, self._restore_form = self._parts.describe(), self._parts.remember()
        self._saved_passes = self._unfinished.read()

    def _share_local_work(self) -> None:
        self._unfinished.share()

    def _generators(self) -> dict[str, Generator]:
        if not tf.executing_eagerly():
            return super()._generators()
        models = {name: place.get() for name, place in self._models.items()}
        return super()._generators() | _generators.generators(models)

    def _replicas(self, committed: bool) -> VariableReplicas:
        if committed:
            return CommittedVariableReplicas(
                self._parts, self._saved_variables, self._saved_arrays, self._saved_form
            )
        return VariableReplicas(self._parts, self._session, self._saved_variables)

    def _take_snapshot(self) -> None:
        self._save_variables()
        super()._take_snapshot()

    def restore(self) -> None:
        self._restore_form()
        _snapshot.write(self._saved_variables, self._saved_arrays, self._session)
        try:
            self._parts.reset_new_slots(self._saved_variables, self._session)
        except IncompatibleFormError as error:
            raise ValueError(f"The state cannot go back to its last commit: {error}") from None
        self._unfinished.write(self._saved_passes)
        super().restore()

    def _obstacle_to(self, form: _parts.Form, layout: list[str]) -> str | None:
        """Takes the form of rank 0, or says why it cannot."""
        try:
            self._parts.take(form)
            _check_layout(self._parts.variables(), layout)
        except IncompatibleFormError as error:
            return str(error)
        # Building runs the script's own code, and the other ranks wait for the answer whatever it does.
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def sync(self) -> None:
        own = self._parts.describe(), _layout(self._parts.variables())
        form, layout = broadcast_object(own, name="elastic.form")
        require_compatible(None if rank() == 0 else self._obstacle_to(form, layout))
        variables = self._parts.variables()
        arrays = _snapshot.read(variables, self._session)
        _snapshot.broadcast(arrays)
        if rank() != 0:
            _snapshot.write(variables, arrays, self._session)
        _first_step.mark_broadcast(variables)
        self._unfinished.write(broadcast_object(self._unfinished.read(), name="elastic.passes"))
        super().sync()

    def export_commit(self) -> dict[str, Any]:
        changes = _parts.changes(self._saved_form, self._first_form)
        arrays = dict(zip(_snapshot.names(self._saved_variables), self._saved_arrays, strict=True))
        own = {_VARIABLES: arrays, _CHANGES: changes, _PASSES: self._saved_passes}
        return super().export_commit() | own

    def _non_finite_weights(self, exported: dict[str, Any]) -> Iterator[str]:
        for index, array in enumerate(exported[_VARIABLES].values()):
            # NumPy takes bfloat16 for raw bytes.
            if array.dtype.kind in "fcV" and not numpy.isfinite(array).all():
                yield f"variable {index}"

    def import_commit(self, values: dict[str, Any]) -> None:
        # Only their order counts, since Keras numbers the layers of a process as it makes them.
        arrays = values.get(_VARIABLES, [])
        arrays = [*arrays.values()] if isinstance(arrays, dict) else arrays
        try:
            if _CHANGES in values:
                self._parts.take_changes(values[_CHANGES])
                _snapshot.write(self._parts.variables(), arrays, self._session)
            else:
                # Such a checkpoint lists the main variables alone, and holds further parts as whole objects.
                _snapshot.write(self._main_variables(), arrays, self._session)
                self._parts.load_copies(values, self._session)
        except IncompatibleFormError as error:
            raise ValueError(f"This script cannot take over the saved state: {error}") from None
        self._unfinished.write(values.get(_PASSES, {}))
        super().import_commit(values)


class TensorFlowState(_VariablesState):
    """Variables, and further values.

    Args:
        variables: By default the global ones of a v1 graph.
        session: The session of a v1 graph, by default the current one.
        **kwargs: Further values. Each becomes an attribute. A Keras model or optimizer among them is
            saved, restored and synced in place.
    """

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session or tf.compat.v1.get_default_session()
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("In graph mode TensorFlowState needs a session.")
        super().__init__(self.session, kwargs, {}, {})

    def _loose_variables(self) -> list[Any]:
        return self.variables


class TensorFlowKerasState(_VariablesState):
    """A Keras model and its optimizer.

    Args:
        model: A Keras model that is built.
        optimizer: By default the one that the model is compiled with.
        backend: In graph mode, the Keras backend whose session is used.
        **kwargs: Further values. Each becomes an attribute. A model or optimizer among them is saved,
            restored and synced in place.
    """

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError(
                "The model must be built before its state is made. Call model.build(input_shape)."
            )
        self.model, self.backend = model, backend
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        # Among several parts, it may be meant for other variables than the model's.
        if self.optimizer is not None and not any(map(_parts.is_part, kwargs.values())):
            _variables.build(self.optimizer, model.trainable_variables)
        session = None
        if not tf.executing_eagerly():
            session = (backend or sys.modules["tf_keras"].src.backend).get_session()
        super().__init__(
            session,
            kwargs,
            {"model": AttributeRef(self, "model")},
            {"optimizer": AttributeRef(self, "optimizer")},
        )

    def _main_variables(self) -> list[Any]:
        if self.optimizer is not None:
            _variables.build(self.optimizer, self.model.trainable_variables)
        return _variables.distinct([*self.model.weights, *_variables.of_optimizer(self.optimizer)])

    @property
    def optimizer(self) -> Any:
        """If it is the one that the model was compiled with, it follows each later `compile`."""
        return self.model.optimizer if self._follows_model else self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        compiled = getattr(self.model, "optimizer", None)
        # `compile` may have wrapped it for loss scaling, which has state too.
        is_compiled = optimizer is compiled or optimizer is _variables.unscaled(compiled)
        self._optimizer, self._follows_model = optimizer, is_compiled and optimizer is not None
