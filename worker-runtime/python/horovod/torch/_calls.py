"""Hands PyTorch tensors to the engine."""

import torch
from horovod._roundel import DATA_TYPES, Gathered
from horovod.common._calls import Calls
from horovod.common._dlpack import Described, memory_of

DTYPE_INDEXES = {getattr(torch, name): index for index, name in enumerate(DATA_TYPES) if hasattr(torch, name)}


def _check(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_quantized:
        raise ValueError(f"Tensors of type {tensor.dtype} are not supported.")
    if tensor.layout is not torch.strided:
        raise ValueError(f"Tensors of layout {tensor.layout} are not supported. Call to_dense() first.")


def _place_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    """A GPU tensor's device, and the stream that is current there."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise ValueError(f"Tensors on {tensor.device} are not supported.")
    return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream


class _TorchCalls(Calls[torch.Tensor]):
    def describe(self, contiguous: torch.Tensor) -> Described:
        if contiguous.dtype not in DTYPE_INDEXES:
            raise ValueError(f"Tensors of type {contiguous.dtype} are not supported.")
        # The engine holds the storage, because the tensor could be pointed at another in the meantime.
        owner, dtype = contiguous.untyped_storage(), DTYPE_INDEXES[contiguous.dtype]
        return owner, contiguous.data_ptr(), dtype, contiguous.shape, _place_of(contiguous)

    def describe_any(self, contiguous: torch.Tensor) -> Described:
        if contiguous.dtype in DTYPE_INDEXES:
            return self.describe(contiguous)
        owner, shape = contiguous.untyped_storage(), (*contiguous.shape, contiguous.element_size())
        return owner, contiguous.data_ptr(), DTYPE_INDEXES[torch.uint8], shape, _place_of(contiguous)

    def contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        _check(tensor)
        # A conjugate or negated view has the other values in its memory.
        is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        return tensor if is_plain else self.copy(tensor)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        _check(tensor)
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def overwrite(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        tensor.detach().copy_(values)

    def wrap(self, like: torch.Tensor, gathered: Gathered) -> torch.Tensor:
        shape = (sum(gathered.rows), *like.shape[1:])
        if gathered.length > 0:
            return torch.frombuffer(memory_of(gathered), dtype=like.dtype).view(shape).detach()
        # It is empty, or on a GPU.
        result = torch.empty(shape, dtype=like.dtype, device=like.device)
        gathered.move_to(self.describe(result), False)
        return result

    def counts(self, rows: list[int], splits: object) -> torch.Tensor:
        return torch.tensor(
            rows, dtype=torch.int32, device=splits.device if isinstance(splits, torch.Tensor) else "cpu"
        )

    def is_plain_float32(self, tensor: torch.Tensor) -> bool:
        return (
            isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32 and _place_of(tensor) is None
        )

    def stream(self, tensor: torch.Tensor) -> int | None:
        place = _place_of(tensor)
        return place[1] if place else None


calls = _TorchCalls()
