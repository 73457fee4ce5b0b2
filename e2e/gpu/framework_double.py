"""A test double of a framework that offers only DLPack. Its arrays live on a stream of the CUDA double."""

import ctypes
import os

import numpy as np
from horovod._roundel import DATA_TYPES, GpuStream, Operation, TensorRef
from horovod.common._basics import engine
from horovod.common._reduce_ops import Sum, reduce_spec

from harness.doubles import Driver

driver = Driver(int(os.environ.get("GPU", os.environ.get("HOROVOD_RANK", 0))))
STREAM = driver.make("cuStreamCreate", 0)
CODES = {"i": 0, "u": 1, "f": 2, "b": 6}

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor"
_exported = []
SUM = Operation.allreduce(reduce_spec(Sum))


class _ManagedTensor(ctypes.Structure):
    """`DLManagedTensor`, which is what a framework older than DLPack 1.0 exports."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


# A deleter cannot be Python, since it may run while an exception is set. libc's `time` stands in for one:
# it overwrites the first word of its argument, which is `data`.
_DELETER = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p)


def release_exports():
    """Let go of the arrays whose deleter has been called."""
    _exported[:] = [view for view in _exported if view.data == view.exported_data]


def start(array, operation=SUM, name=None, process_set_id=0):
    """Submit a collective as a framework that names its stream does, such as PyTorch. Returns its `Work`."""
    return engine().submit(operation, [array.on_own_stream()], name, process_set_id)


def run_on_own_stream(array, operation=SUM):
    """`start`, but blocking."""
    return engine().run(operation, [array.on_own_stream()])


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
        view = _ManagedTensor(
            self.address, *self.__dlpack_device__(), len(shape), code, 8 * dtype.itemsize, 1, shape
        )
        view.deleter = _DELETER
        view.array = self
        view.exported_data = view.data
        _exported.append(view)
        return _new_capsule(ctypes.addressof(view), _NAME, None)

    def on_own_stream(self):
        dtype, stream = DATA_TYPES[self.host.dtype.name], GpuStream(driver.ordinal, STREAM)
        return TensorRef(self, self.address, dtype, self.host.shape, stream)
