"""Horovod for PyTorch."""

from horovod.torch import distributed as distributed
from horovod.torch import elastic as elastic
from horovod.torch.compression import Compression as Compression
from horovod.torch.functions import *
from horovod.torch.mpi_ops import *
from horovod.torch.optimizer import *
from horovod.torch.sync_batch_norm import *
