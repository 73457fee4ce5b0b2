"""Ways to make an array smaller on its way through an allreduce."""

from typing import Any

import numpy
from horovod._roundel import DataType
from horovod.common._compression import Compressor, NoneCompressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Sends floating-point arrays as float16."""

    _wire = DataType.Float16

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        array = tensor if hasattr(tensor, "astype") else numpy.asarray(tensor)
        is_float = numpy.issubdtype(array.dtype, numpy.floating)
        return (array.astype(numpy.float16, copy=False) if is_float else array), array.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.astype(ctx, copy=False)


class Compression:
    """The built-in compressors."""

    none = NoneCompressor
    fp16 = FP16Compressor
