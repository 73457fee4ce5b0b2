import os

import horovod.torch as hvd
import pytest

from harness.doubles import pretend_torch_is_on_gpu

if "PRETEND_GPU" in os.environ:
    pretend_torch_is_on_gpu(int(os.environ["HOROVOD_RANK"]))


@pytest.fixture(autouse=True)
def in_step():
    hvd.init()
    assert hvd.size() > 1, "run this suite under horovodrun"
    yield
    hvd.barrier()
