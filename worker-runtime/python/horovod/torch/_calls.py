"""Hands PyTorch tensors to the engine."""

import functools
from collections.abc import Callable

import torch
from horovod._roundel import DATA_TYPES, DataType, GpuStream, HostTensors, Lasting, TensorRef
from horovod.common._calls import FrameworkCalls
from horovod.torch import _streams

TORCH_DATA_TYPES = {getattr(torch, name): dtype for name, dtype in DATA_TYPES.items() if hasattr(torch, name)}


def _check(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"Expected a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_quantized:
        raise ValueError(f"Tensors of type {tensor.dtype} are not supported.")
    if tensor.layout is not torch.strided:
        raise ValueError(f"Tensors of layout {tensor.layout} are not supported. Call to_dense() first.")


def _current_stream(tensor: torch.Tensor) -> GpuStream | None:
    """This thread's stream on the tensor's GPU, or None for a tensor in host memory."""
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise ValueError(f"Tensors on {tensor.device} are not supported.")
    return GpuStream(tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream)


def _reference(contiguous: torch.Tensor, dtype: DataType, shape: tuple[int, ...]) -> TensorRef:
    # The engine holds the storage, because the tensor could be pointed at another in the meantime.
    storage = contiguous.untyped_storage()
    return TensorRef(storage, contiguous.data_ptr(), dtype, shape, _current_stream(contiguous))


def describe_lasting(buffer: torch.Tensor, lasting: Lasting) -> TensorRef:
    """`lasting` holds the buffer."""
    dtype = TORCH_DATA_TYPES[buffer.dtype]
    return TensorRef(lasting, buffer.data_ptr(), dtype, buffer.shape, _current_stream(buffer))


def _allocate(
    dtype: torch.dtype, device: torch.device, stream: "torch.cuda.Stream | None", shape: tuple[int, ...]
) -> torch.Tensor:
    """Any thread may run this, in the middle of another call, so that thread's settings must not count."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _allocate(dtype, device, stream, shape)
    if stream is None:
        return torch.empty(shape, dtype=dtype, device=device)
    # The caching allocator ties the memory to the current stream.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        return torch.empty(shape, dtype=dtype, device=device)


class _TorchCalls(FrameworkCalls[torch.Tensor]):
    allocates_on_any_thread = True

    def describe(self, contiguous: torch.Tensor) -> TensorRef:
        dtype = TORCH_DATA_TYPES.get(contiguous.dtype)
        if dtype is None:
            raise ValueError(f"Tensors of type {contiguous.dtype} are not supported.")
        return _reference(contiguous, dtype, contiguous.shape)

    # Any tensor can be written to. The alias spares each bucket a call.
    describe_writable = describe

    def describe_any(self, contiguous: torch.Tensor) -> TensorRef:
        if contiguous.dtype in TORCH_DATA_TYPES:
            return self.describe(contiguous)
        return _reference(contiguous, DataType.Uint8, (*contiguous.shape, contiguous.element_size()))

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

    def allocator(self, like: torch.Tensor) -> Callable[[tuple[int, ...]], torch.Tensor]:
        return functools.partial(_allocate, like.dtype, like.device, _streams.current(like))

    def adopt(self, output: torch.Tensor) -> torch.Tensor:
        return _streams.record_use(output)

    def counts(self, rows: list[int], splits: object) -> torch.Tensor:
        return torch.tensor(
            rows, dtype=torch.int32, device=splits.device if isinstance(splits, torch.Tensor) else "cpu"
        )

    def is_host_float32(self, tensor: torch.Tensor) -> bool:
        is_float32 = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32
        return is_float32 and _current_stream(tensor) is None

    def current_stream(self, tensor: torch.Tensor) -> GpuStream | None:
        return _current_stream(tensor)


calls = _TorchCalls()


def _describe_on_host(tensor: torch.Tensor) -> TensorRef | None:
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
    dtype = TORCH_DATA_TYPES.get(tensor.dtype) if is_plain else None
    return None if dtype is None else TensorRef(tensor, tensor.data_ptr(), dtype, tensor.shape)


_example = torch.empty(0, device="cpu")
host_tensors = HostTensors(
    [_example, torch.nn.Parameter(_example)], _describe_on_host, torch.Tensor.untyped_storage
)
