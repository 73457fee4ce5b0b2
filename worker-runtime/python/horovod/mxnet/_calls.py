"""Hands MXNet's NDArrays to the engine, once MXNet's own engine has done with them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mxnet
from horovod._roundel import TensorRef, import_dlpack
from horovod.common._calls import FrameworkCalls
from horovod.common.exceptions import HorovodInternalError

NDArray = Any


class _CollectiveError(HorovodInternalError, mxnet.MXNetError):  # type: ignore[misc]
    pass


@contextmanager
def mxnet_errors() -> Iterator[None]:
    """Under Horovod a failed collective comes out of MXNet's engine, so scripts catch MXNet's error."""
    try:
        yield
    except HorovodInternalError as error:
        raise _CollectiveError(*error.args) from None


def _has_plain_memory(tensor: NDArray) -> bool:
    if not isinstance(tensor, mxnet.nd.NDArray):
        raise TypeError(f"Expected an NDArray, not {type(tensor).__name__}.")
    tensor.wait_to_read()
    try:
        return bool(tensor.stype == "default" and tensor.to_dlpack_for_read())
    except mxnet.MXNetError:
        # Only this tells of the blocked layouts that oneDNN leaves behind.
        return False


def _in_kind(result: NDArray, like: NDArray) -> NDArray:
    return result.as_np_ndarray() if isinstance(like, mxnet.np.ndarray) else result


def _empty(shape: tuple[int, ...], like: NDArray) -> NDArray:
    # Without NumPy's rules for shapes, an extent of 0 would mean one that is not known.
    with mxnet.np_shape():
        return _in_kind(mxnet.nd.empty(shape, like.ctx, like.dtype), like)


class _NDArrayCalls(FrameworkCalls[NDArray]):
    waits_for_gpu = True

    def describe(self, contiguous: NDArray) -> TensorRef:
        # The capsule's destructor is Python code, which would swallow an exception that is on its way up.
        # In a variable, it lives as long as the traceback.
        capsule = contiguous.to_dlpack_for_write()
        return import_dlpack(capsule)

    def contiguous(self, tensor: NDArray) -> NDArray:
        if _has_plain_memory(tensor):
            return tensor
        return _in_kind(mxnet.nd.array(tensor.asnumpy(), tensor.ctx, tensor.dtype), tensor)

    def copy(self, tensor: NDArray) -> NDArray:
        plain = self.contiguous(tensor)
        with mxnet.autograd.pause():
            return tensor.copy() if plain is tensor else plain

    def overwrite(self, tensor: NDArray, values: NDArray) -> None:
        with mxnet.autograd.pause():
            values.copyto(tensor)

    def copy_rows(self, tensor: NDArray, rows: slice) -> NDArray:
        if rows.start < rows.stop:
            return super().copy_rows(tensor, rows)
        return _empty((0, *tensor.shape[1:]), tensor)

    def allocator(self, like: NDArray) -> Callable[[tuple[int, ...]], NDArray]:
        return lambda shape: _empty(shape, like)

    def counts(self, rows: list[int], splits: object) -> NDArray:
        return mxnet.nd.array(rows, dtype="int32")


calls = _NDArrayCalls()
