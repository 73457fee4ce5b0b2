"""Training that goes on when workers come and go."""

from horovod.common._elastic_loop import run
from horovod.common._per_rank import PerRank
from horovod.torch.elastic.batches import GlobalBatches
from horovod.torch.elastic.checkpoint import load_checkpoint
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "GlobalBatches", "PerRank", "TorchState", "load_checkpoint", "run"]
