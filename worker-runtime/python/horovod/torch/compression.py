"""Ways to make a tensor smaller on its way through an allreduce."""

from typing import Any

import torch
from horovod._roundel import DataType
from horovod.common._compression import Compressor, NoneCompressor
from horovod.torch._lossy import Int8Compressor, LowRankCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class FP16Compressor(Compressor):
    """Sends floating-point tensors as float16."""

    _wire = DataType.Float16

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return (tensor.half() if tensor.is_floating_point() else tensor), tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    """Sends floating-point tensors as bfloat16, which has the range of float32."""

    _wire = DataType.Bfloat16

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return (tensor.bfloat16() if tensor.is_floating_point() else tensor), tensor.dtype


class Compression:
    """The built-in compressors. `int8` and `low_rank(r)` are lossy, and only for `DistributedOptimizer`."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8Compressor()
    low_rank = LowRankCompressor
