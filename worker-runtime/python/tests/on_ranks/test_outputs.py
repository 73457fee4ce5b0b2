"""The results of allgather and alltoall lie in memory that the framework has allocated."""

import os
import signal
import threading
import time

import horovod.numpy
import horovod.torch as hvd
import numpy as np
import pytest
import torch
from horovod.torch import _calls


@pytest.fixture
def allocations(monkeypatch):
    """Each tensor that PyTorch has allocated for the engine, with the thread that asked for it."""
    made, allocate = [], _calls._allocate

    def record(*arguments):
        made.append((allocate(*arguments), threading.current_thread()))
        return made[-1][0]

    monkeypatch.setattr(_calls, "_allocate", record)
    return made


def test_results_own_their_memory(allocations):
    gathered = hvd.allgather(torch.ones(hvd.rank() + 1, 2))
    exchanged = hvd.alltoall(torch.ones(hvd.size()))
    assert [each.data_ptr() for each, _ in allocations] == [gathered.data_ptr(), exchanged.data_ptr()]
    assert gathered.resize_(100).shape == (100,)
    assert horovod.numpy.allgather(np.ones(2)).flags.owndata


def test_the_engines_thread_allocates_while_the_script_is_busy_in_python(allocations):
    handle = hvd.allgather_async(torch.tensor([hvd.rank()]))
    deadline = time.monotonic() + 60
    while not allocations and time.monotonic() < deadline:
        pass
    assert allocations[0][1] is not threading.current_thread()
    assert hvd.synchronize(handle).tolist() == list(range(hvd.size()))


def test_a_result_does_not_depend_on_the_mode_of_the_thread_that_drives():
    handles = [hvd.allgather_async(torch.ones(1), name=str(index)) for index in range(20)]
    with torch.inference_mode():
        results = [*map(hvd.synchronize, handles)]
    assert not any(each.is_inference() for each in results)


def test_ctrl_c_during_an_allocation_reaches_the_script_and_spares_the_engine(monkeypatch):
    allocate, signals = _calls._allocate, [signal.SIGINT]

    def interrupted(*arguments):
        if signals:
            os.kill(os.getpid(), signals.pop())
        return allocate(*arguments)

    monkeypatch.setattr(_calls, "_allocate", interrupted)
    # A launcher may have started this process with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hvd.allgather(torch.ones(1), name="interrupted")
            time.sleep(60)
    finally:
        signal.signal(signal.SIGINT, before)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
