import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import pytest
import torch

from harness.cluster import eventually

THREADS, CALLS = 8, 100


def sums_and_errors(collective, start):
    """Of threads that each send their own number, and whether the sum is that thread's."""
    outcomes, together = [], threading.Barrier(THREADS)

    def work(number):
        together.wait()
        for _ in range(CALLS):
            try:
                outcomes.append(collective(torch.tensor(number), number).item() == number * hvd.size())
            except hvd.HorovodInternalError as error:
                outcomes.append(str(error))

    start(work)
    assert len(outcomes) == THREADS * CALLS
    return set(outcomes)


def on_threads(work):
    threads = [threading.Thread(target=work, args=[number]) for number in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def on_a_pool(work):
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


@pytest.mark.parametrize("start", [on_threads, on_a_pool])
@pytest.mark.parametrize(
    "collective",
    [
        lambda tensor, _: hvd.allreduce(tensor, op=hvd.Sum),
        lambda tensor, _: hvd.allreduce_(tensor, op=hvd.Sum),
        lambda tensor, _: hvd.synchronize(hvd.allreduce_async(tensor, op=hvd.Sum)),
    ],
)
def test_unnamed_calls_from_several_threads_give_no_wrong_sum_and_say_to_name_them(collective, start):
    errors = sums_and_errors(collective, start) - {True}
    assert errors and all("Give each call its own name" in str(each) for each in errors)


def test_named_calls_from_several_threads_meet():
    named = lambda tensor, number: hvd.allreduce(tensor, name=str(number), op=hvd.Sum)  # noqa: E731
    assert sums_and_errors(named, on_threads) == {True}


def test_threads_that_take_turns_need_no_names():
    sums, call = [], lambda: sums.append(hvd.allreduce_(torch.ones(1), op=hvd.Sum).item())
    if hvd.rank() == 0:
        threading.Thread(target=time.sleep, args=[0]).start()
    early = hvd.allreduce_async(torch.ones(1))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
            pool.submit(call).result()
            call()
    assert sums == [hvd.size()] * 15 and hvd.synchronize(early) == 1


def test_a_dropped_handle_frees_its_tensor_and_its_collective_still_runs():
    kept, dropped = torch.ones(100_000), torch.ones(100_000)
    number = int(hvd.allreduce_async_(kept, op=hvd.Sum))
    hvd.allreduce_async_(dropped)
    held = weakref.ref(dropped)
    del dropped
    eventually("the sum", lambda: kept[-1] == hvd.size(), seconds=30)
    assert held() is None
    with pytest.raises(ValueError, match="was dropped"):
        hvd.synchronize(number)
