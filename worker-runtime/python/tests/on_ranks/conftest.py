import horovod.torch as hvd
import pytest


@pytest.fixture(autouse=True)
def in_step():
    hvd.init()
    assert hvd.size() > 1, "run this suite under horovodrun"
    yield
    hvd.barrier()
