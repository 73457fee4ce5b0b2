import os

import horovod.torch as hvd
import pytest
from horovod.torch import _reduce_config

from harness.doubles import pretend_torch_is_on_gpu

if "PRETEND_GPU" in os.environ:
    pretend_torch_is_on_gpu(int(os.environ["HOROVOD_RANK"]))


@pytest.fixture(autouse=True)
def overlap(monkeypatch):
    """Buckets leave during the pass, as between hosts, whatever cores this machine has.

    A test may call this with False, and they then wait for its end.
    """

    def choose(is_on):
        monkeypatch.setattr(_reduce_config, "can_overlap", lambda _: is_on)

    choose(True)
    return choose


@pytest.fixture(autouse=True)
def in_step():
    hvd.init()
    assert hvd.size() > 1, "run this suite under horovodrun"
    yield
    hvd.barrier()
