"""Each of PyTorch's collectives as one operation of the engine.

As in gloo, only the types and the numbers of elements must agree among the ranks, so all tensors go flat.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from horovod._roundel import DataType, Operation, Outcome, ReduceOp, ReduceSpec, TensorRef
from horovod.common._calls import Request
from horovod.common.exceptions import _MismatchError
from horovod.torch._calls import TORCH_DATA_TYPES, _reference, calls
from horovod.torch._streams import record_use

Tensor = torch.Tensor

# By the names of PyTorch's operations.
_REDUCTIONS = {
    "SUM": ReduceSpec(ReduceOp.Sum),
    "AVG": ReduceSpec(ReduceOp.Average),
    "MIN": ReduceSpec(ReduceOp.Min),
    "MAX": ReduceSpec(ReduceOp.Max),
    "PRODUCT": ReduceSpec(ReduceOp.Product),
}
# The engine lacks these, so each rank gathers all inputs and folds them.
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


@dataclass(slots=True)
class Transfer:
    # What messages call it.
    call: str
    operation: Operation
    # What the engine gets. All are contiguous.
    inputs: list[Tensor]
    # The script's tensors that hold the results after `finish`.
    results: list[Tensor]
    finish: Callable[[Outcome], None]
    is_message: bool = False


def describe(contiguous: Tensor, elements: int | None = None) -> TensorRef:
    """A type that the engine does not know goes as bytes."""
    elements = contiguous.numel() if elements is None else elements
    if (dtype := TORCH_DATA_TYPES.get(contiguous.dtype)) is not None:
        return _reference(contiguous, dtype, (elements,))
    return _reference(contiguous, DataType.Uint8, (elements, contiguous.element_size()))


def _contiguous(tensor: Tensor) -> Tensor:
    # The result of a functional collective has no memory of its own.
    return calls.contiguous(tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor)


def _overwrite(target: Tensor, values: Tensor) -> None:
    """Any thread may run this, on any stream."""
    if values is not target:
        with torch.inference_mode(target.is_inference()):
            record_use(target).data.copy_(record_use(values).detach().view(target.shape))


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1) for each in tensors])


def _in_place(call: str, operation: Operation, tensors: list[Tensor], staged: list[Tensor]) -> Transfer:
    def finish(outcome: Outcome) -> None:
        for target, values in zip(tensors, staged, strict=True):
            _overwrite(target, values)

    return Transfer(call, operation, staged, tensors, finish)


def _only_sending(call: str, operation: Operation, staged: list[Tensor], results: list[Tensor]) -> Transfer:
    return Transfer(call, operation, staged, results, lambda outcome: None)


def _name_of(op: Any) -> str:
    return str(getattr(op, "op", op).name)


def _reduction(call: str, op: Any, staged: list[Tensor]) -> tuple[ReduceSpec, list[Tensor]]:
    """The engine's reduction, and the tensors as it must see them."""
    name = _name_of(op)
    if name == "PREMUL_SUM":
        spec = ReduceSpec(ReduceOp.Sum, prescale=float(op.factor))
    elif (spec := _REDUCTIONS.get(name)) is None:  # type: ignore[assignment]
        raise ValueError(f"{call} does not support the operation {name}.")
    if any(each.dtype not in TORCH_DATA_TYPES for each in staged):
        is_linear = spec.op in (ReduceOp.Sum, ReduceOp.Average)
        real = [torch.view_as_real(each) if is_linear and each.is_complex() else each for each in staged]
        if odd := [each.dtype for each in real if each.dtype not in TORCH_DATA_TYPES]:
            raise ValueError(f"{call} does not support {name} of {odd[0]}.")
        return spec, real
    return spec, staged


def _reduced(
    call: str,
    op: Any,
    staged: list[Tensor],
    targets: list[Tensor],
    parts: list[Tensor],
    scatters: bool = False,
) -> Transfer:
    """Reduces `staged` in place, and then copies `parts`, which lie in it, to `targets`."""
    if (fold := _BITWISE.get(_name_of(op))) is None:
        spec, inputs = _reduction(call, op, staged)
        operation = Operation.reducescatter(spec) if scatters else Operation.allreduce(spec)
        transfer = _in_place(call, operation, targets, parts)
        transfer.inputs = inputs
        return transfer
    if odd := [each.dtype for each in staged if each.is_floating_point() or each.is_complex()]:
        raise ValueError(f"{call} does not support {_name_of(op)} of {odd[0]}.")
    gathering = calls.allgather_with_rows([each.view(-1) for each in staged], Request(None))

    def finish(outcome: Outcome) -> None:
        for own, received in zip(staged, gathering.finish(outcome), strict=True):
            _check_sizes(received.rows, [own.numel()] * len(received.rows))
            _overwrite(own, functools.reduce(fold, received.tensor.split(received.rows)))
        for target, part in zip(targets, parts, strict=True):
            _overwrite(target, part)

    return Transfer(call, gathering.operation, staged, targets, finish)


def all_reduce(call: str, tensors: list[Tensor], op: Any) -> Transfer:
    if len(tensors) == 1 and tensors[0].is_sparse:
        return _sparse_all_reduce(call, tensors[0], op)
    staged = [*map(_contiguous, tensors)]
    return _reduced(call, op, staged, tensors, staged)


def reduce(tensor: Tensor, op: Any, is_root: bool) -> Transfer:
    if is_root:
        return all_reduce("reduce", [tensor], op)
    transfer = _reduced("reduce", op, [calls.copy(tensor)], [], [])
    transfer.results = [tensor]
    return transfer


def _sparse_all_reduce(call: str, tensor: Tensor, op: Any) -> Transfer:
    if _name_of(op) != "SUM":
        raise ValueError(f"{call} supports only SUM of sparse tensors, not {_name_of(op)}.")
    entries = tensor.detach().coalesce()
    staged = [entries.indices().T.contiguous(), entries.values().contiguous()]
    gathering = calls.allgather([each.view(-1) for each in staged], Request(None))

    def finish(outcome: Outcome) -> None:
        indices, values = gathering.finish(outcome)
        indices = indices.view(len(indices) // tensor.sparse_dim(), tensor.sparse_dim())
        values = values.view(len(indices), *staged[1].shape[1:])
        total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return Transfer(call, gathering.operation, staged, [tensor], finish)


def reduce_scatter(
    call: str, outputs: list[Tensor], inputs: list[list[Tensor]], op: Any, rank: int, size: int
) -> Transfer:
    """Each of `inputs` is one tensor that divides evenly, or has a tensor for each rank."""
    staged, parts, is_even = [], [], True
    for output, pieces in zip(outputs, inputs, strict=True):
        _check_types(call, [output, *pieces])
        sizes = [output.numel()] * size if len(pieces) == 1 else [each.numel() for each in pieces]
        # The engine spoils its input, and PyTorch's callers may keep theirs.
        staged.append(_concatenated(pieces))
        if len(sizes) != size or sizes[rank] != output.numel() or sum(sizes) != len(staged[-1]):
            raise ValueError(
                f"{call} cannot give each of {size} ranks its part of {len(staged[-1])} elements, when the "
                f"output has {output.numel()}."
            )
        parts.append(staged[-1].narrow(0, sum(sizes[:rank]), sizes[rank]))
        is_even &= len({*sizes}) == 1
    return _reduced(call, op, staged, outputs, parts, scatters=is_even)


def broadcast(call: str, tensor: Tensor, root: int, is_root: bool) -> Transfer:
    """`root` is a rank of the whole job."""
    operation, staged = Operation.broadcast(root), [_contiguous(tensor)]
    if is_root:
        return _only_sending(call, operation, staged, [tensor])
    return _in_place(call, operation, [tensor], staged)


def barrier() -> Transfer:
    nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
    return _only_sending("barrier", Operation.allreduce(_REDUCTIONS["MAX"]), [nothing], [])


def _check_types(call: str, tensors: Sequence[Tensor]) -> None:
    kinds = {(each.dtype, each.device) for each in tensors}
    if len(kinds) > 1:
        described = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise ValueError(f"{call} needs tensors of one type on one device, not {described}.")


def _check_sizes(received: list[int], expected: list[int]) -> None:
    if received != expected:
        raise _MismatchError(
            f"Mismatched sizes: the ranks sent {received} elements, and this one has room for {expected}. "
            "Make the same calls on every rank."
        )


@dataclass(slots=True)
class Delivery:
    """One input of an allgather or an alltoall, and where the result goes."""

    source: Tensor
    # They are filled one after the other.
    targets: list[Tensor]
    # How many elements each rank must send.
    sizes: list[int]


def _delivered(
    call: str, make_operation: Callable[[Callable[[int, list[int]], TensorRef]], Operation], *all_: Delivery
) -> Transfer:
    staged, buffers = [], []
    for each in all_:
        _check_types(call, [each.source, *each.targets])
        if (room := sum(target.numel() for target in each.targets)) != sum(each.sizes):
            raise ValueError(f"{call} needs an output of {sum(each.sizes)} elements, not {room}.")
        source = _contiguous(each.source)
        direct = each.targets[0] if len(each.targets) == 1 and each.targets[0].is_contiguous() else None
        buffers.append(source.new_empty(room) if direct is None else _contiguous(direct))
        # FSDP gathers from a part of the output.
        staged.append(calls.copy(source) if _overlap(source, buffers[-1]) else source)

    def allocate(index: int, shape: list[int]) -> TensorRef:
        if shape[0] != buffers[index].numel():
            # The other ranks have begun, so the transfer must run. `finish` then raises.
            buffers[index] = buffers[index].new_empty(shape[0])
        return describe(buffers[index])

    def finish(outcome: Outcome) -> None:
        for each, buffer, gathered in zip(all_, buffers, outcome.gathered, strict=True):
            _check_sizes(gathered.rows, each.sizes)
            if len(each.targets) == 1:
                _overwrite(each.targets[0], buffer)
            elif each.targets:
                parts = buffer.split([target.numel() for target in each.targets])
                for target, part in zip(each.targets, parts, strict=True):
                    _overwrite(target, part)

    results = [*itertools.chain.from_iterable(each.targets for each in all_)]
    return Transfer(call, make_operation(allocate), staged, results, finish)


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


def all_gather(call: str, deliveries: list[Delivery]) -> Transfer:
    return _delivered(call, Operation.allgather, *deliveries)


def all_to_all(
    call: str, pieces: list[Tensor], sent: list[int], targets: list[Tensor], sizes: list[int]
) -> Transfer:
    """Sends `sent[rank]` elements of `pieces`, which are read one after the other, to each rank."""
    _check_types(call, pieces)
    source = pieces[0] if len(pieces) == 1 else _concatenated(pieces)
    if sum(sent) != source.numel():
        raise ValueError(f"{call} needs an input of {sum(sent)} elements, not {source.numel()}.")
    return _delivered(
        call, lambda allocate: Operation.alltoall(sent, allocate), Delivery(source, targets, sizes)
    )
