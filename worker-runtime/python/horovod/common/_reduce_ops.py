"""Horovod's constants for the ways to reduce."""

import warnings

from horovod._roundel import ReduceOp, ReduceSpec

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5

# The reductions without scales, by Horovod's constant. Most calls use one of these.
UNSCALED = {
    Average: ReduceSpec(ReduceOp.Average),
    Sum: ReduceSpec(ReduceOp.Sum),
    Adasum: ReduceSpec(ReduceOp.Adasum),
    Min: ReduceSpec(ReduceOp.Min),
    Max: ReduceSpec(ReduceOp.Max),
    Product: ReduceSpec(ReduceOp.Product),
}


def reduce_spec(op: int, prescale: float = 1.0, postscale: float = 1.0) -> ReduceSpec:
    """The reduction that one of Horovod's constants and two scales stand for."""
    unscaled = UNSCALED.get(op)
    if unscaled is None:
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}.")
    return unscaled if prescale == 1.0 == postscale else ReduceSpec(unscaled.op, prescale, postscale)


def predivided_spec(op: int, gradient_predivide_factor: float) -> ReduceSpec:
    """The reduction of an optimizer's gradients."""
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average.")
    if gradient_predivide_factor <= 0:
        raise ValueError(f"gradient_predivide_factor must be above 0, not {gradient_predivide_factor}.")
    return reduce_spec(op, 1 / gradient_predivide_factor, gradient_predivide_factor)


def resolve_op(average: bool | None, op: int | None) -> int:
    """The operation that the deprecated `average` flag or its successor `op` asks for."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("Give op or the deprecated average, not both.")
    warnings.warn(
        "average is deprecated. Use op=hvd.Average or op=hvd.Sum.", DeprecationWarning, stacklevel=3
    )
    return Average if average else Sum
