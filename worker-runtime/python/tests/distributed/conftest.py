"""For the `ranks_*.py` suites, which run under horovodrun with three ranks."""

import os
from datetime import timedelta

import pytest


@pytest.fixture(scope="session")
def gloo():
    """Makes our default group, and gives a group of gloo's with the same ranks."""
    import horovod.torch as hvd
    import torch.distributed as dist
    from torch.distributed import distributed_c10d

    if "PRETEND_GPU" in os.environ:
        from harness.doubles import pretend_torch_is_on_gpu

        pretend_torch_is_on_gpu(int(os.environ["HOROVOD_RANK"]))
    dist.init_process_group("roundel")
    assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), 3)
    # `new_group` would give one of ours.
    store, timeout = distributed_c10d._get_default_store(), timedelta(minutes=5)
    group, _ = distributed_c10d._new_process_group_helper(
        3, hvd.rank(), [], "gloo", store, "gloo", timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(3)}
    assert group._get_backend_name() == "gloo"
    yield group
    dist.destroy_process_group()
