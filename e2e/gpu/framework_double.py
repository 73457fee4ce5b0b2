"""A test double of a framework that offers only DLPack. Its arrays live on a stream of the CUDA double."""

import ctypes
import os
import sys

import numpy as np
from horovod.common._dlpack import _DLTensor, describe

from harness.doubles import Driver

driver = Driver(int(os.environ.get("GPU", os.environ.get("HOROVOD_RANK", 0))))
STREAM = driver.make("cuStreamCreate", 0)
CODES = {"i": 0, "u": 1, "f": 2, "b": 6}

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor"
_exported = []


def release_exports():
    """A capsule's destructor cannot be Python, since it may run while an exception is set."""
    _exported[:] = [export for export in _exported if sys.getrefcount(export[0]) > 2]


class Array:
    """With `bfloat16`, the values are uint16 that stand for it."""

    def __init__(self, values, on_gpu=True, bfloat16=False, slow_by=0):
        release_exports()
        self.host, self.on_gpu, self.bfloat16 = np.array(values, order="C"), on_gpu, bfloat16
        self.address = self.host.ctypes.data
        if on_gpu and self.host.size:
            self.address = driver.make("cuMemAllocAsync", self.host.nbytes, STREAM)
            driver.call("double_occupy", STREAM, slow_by)
            driver.call("cuMemcpyHtoDAsync_v2", self.address, self.host.ctypes.data, self.host.nbytes, STREAM)

    def empty(self, shape):
        return Array(np.zeros(shape, self.host.dtype), self.on_gpu, self.bfloat16)

    def read(self):
        if not (self.on_gpu and self.host.size):
            return self.host
        values = np.empty_like(self.host)
        driver.call("cuMemcpyDtoHAsync_v2", values.ctypes.data, self.address, values.nbytes, STREAM)
        driver.synchronize(STREAM)
        return values

    def free(self):
        """As with a caching allocator, the stream may use the memory again at once."""
        if self.on_gpu and self.host.size and self.address:
            driver.call("cuMemFreeAsync", self.address, STREAM)
            self.address = 0

    __del__ = free

    def __dlpack_device__(self):
        return (2, driver.ordinal) if self.on_gpu else (1, 0)

    def __dlpack__(self, *, stream=None):
        if self.on_gpu:
            assert stream == 1
            driver.after(STREAM, "cuStreamWaitEvent", 0, -1, 0)
        shape, dtype = (ctypes.c_int64 * self.host.ndim)(*self.host.shape), self.host.dtype
        code = 4 if self.bfloat16 else CODES[dtype.kind]
        view = _DLTensor(
            self.address, *self.__dlpack_device__(), len(shape), code, 8 * dtype.itemsize, 1, shape
        )
        capsule = _new_capsule(ctypes.addressof(view), _NAME, None)
        _exported.append((capsule, self, view, shape))
        return capsule

    def on_own_stream(self):
        """How a framework that names its stream, as PyTorch does, describes a tensor."""
        dtype = describe(Array(self.host, on_gpu=False))[2]
        return [(self, self.address, dtype, self.host.shape, (driver.ordinal, STREAM))]
