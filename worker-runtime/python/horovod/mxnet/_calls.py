"""Hands MXNet's NDArrays to the engine, once MXNet's own engine has done with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mxnet
from horovod._roundel import Gathered
from horovod.common._basics import current_engine
from horovod.common._calls import Calls, Started
from horovod.common._dlpack import Described, describe_capsule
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


def _empty(rows: int, like: NDArray) -> NDArray:
    # Otherwise an extent of 0 would mean one that is not known.
    with mxnet.np_shape():
        return _in_kind(mxnet.nd.empty((rows, *like.shape[1:]), like.ctx, like.dtype), like)


class _NDArrayCalls(Calls[NDArray]):
    def describe(self, contiguous: NDArray) -> Described:
        # The capsule's destructor is Python code, which would swallow an exception that is on its way up.
        return contiguous, *describe_capsule(contiguous.to_dlpack_for_write())[1:]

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

    def rows(self, tensor: NDArray, start: int, end: int) -> NDArray:
        return super().rows(tensor, start, end) if start < end else _empty(0, tensor)

    def wrap(self, like: NDArray, gathered: Gathered) -> NDArray:
        result = _empty(sum(gathered.rows), like)
        if sum(gathered.rows):
            gathered.move_to(self.describe(result), True)
        return result

    def counts(self, rows: list[int], splits: object) -> NDArray:
        return mxnet.nd.array(rows, dtype="int32")

    def _started(self, pending: Any, first: NDArray, finish: Any) -> Started[Any]:
        def finish_on_host(outcome: object) -> Any:
            # MXNet's streams are its own, so a result is handed over only once the GPU has made it.
            current_engine().synchronize()
            return finish(outcome)

        return super()._started(pending, first, finish_on_host)


calls = _NDArrayCalls()
