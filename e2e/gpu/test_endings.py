"""What becomes of queued collectives when a rank aborts, dies or leaves."""

import pytest

BLOCKING = {"HOROVOD_ENABLE_ASYNC_COMPLETION": "0"}


@pytest.mark.parametrize(
    "before_settling, variables",
    [
        ("pending.wait()", {}),
        ("until(lambda: driver.count('NCCL groups') > groups)", BLOCKING),
        ("time.sleep(0.05)", {}),
    ],
    ids=["handed back early", "still on the GPU", "not yet matched"],
)
def test_no_rank_that_got_rubbish_passes_the_allreduce_after_settling(script, before_settling, variables):
    """Rank 0 may hear of the abort in time, so this tries until it has been handed rubbish."""
    source = f"""
        for attempt in range(30):
            hvd.init()
            hvd.allreduce_(Array([0]))
            array, groups, fooled = Array([1]), driver.count("NCCL groups"), False
            try:
                if RANK == 0:
                    if {"sleep" in before_settling}:
                        hear(f"settling {{attempt}}")
                    start(array).wait()
                    engine().synchronize()
                    fooled = array.read()[0] != 2
                else:
                    driver.plant("link in the next collective")
                    pending = start(array)
                    {before_settling}
                    tell(f"settling {{attempt}}")
                    engine().synchronize()
                engine().allreduce_max("agree", [0])
                sys.exit("the ranks agreed")
            except hvd.HorovodInternalError:
                hvd.shutdown()
            hvd.init()
            if engine().allreduce_max("fooled", [int(fooled)]) == [1]:
                sys.exit(0)
            hvd.shutdown()
        sys.exit("no rubbish was passed on")
    """
    code, output = script("-np 2", source, **variables)
    assert code == 0, output


def test_settling_waits_for_a_collective_that_has_not_been_handed_back(script):
    source = """
        hvd.init()
        array = Array([1], slow_by=300)
        start(array)
        until(lambda: driver.count("NCCL groups"))
        engine().synchronize()
        assert array.read() == 2
    """
    assert script("-np 2", source) == (0, "")


LAGGING = """
    hvd.init()
    hvd.allreduce_(Array([0]))
    if RANK != 1:
        driver.plant("lag in the next collective")
    array = Array([1])
    pending = start(array)
    if RANK == 1:
        pending.wait()
        leave()
        tell("gone")
        os._exit(0)

    hear("gone")
    try:
        engine().allreduce_max("never", [0])
    except hvd.HorovodInternalError as error:
        print(error)
    driver.plant("end of the lag")
    try:
        pending.wait()
        engine().synchronize()
        print("sum", array.read()[0], "aborts", driver.count("aborts"))
    except hvd.HorovodInternalError:
        print("aborted")
"""


def test_a_goodbye_lets_the_gpus_of_near_and_far_ranks_finish(script):
    code, output = script("-np 4", "    leave = hvd.shutdown" + LAGGING)
    assert code == 0 and output.count("sum 4 aborts 0") == 3, output
    assert output.count("lost rank 1: it has shut down") == 3, output


def test_a_lost_link_gives_the_gpu_no_grace(script):
    code, output = script("-np 2", "    leave = lambda: None" + LAGGING)
    assert code == 0 and "aborted" in output, output


@pytest.mark.parametrize("ending", ["hvd.shutdown()", "pass"])
def test_a_script_whose_last_collective_fails_after_it_has_returned_does_not_succeed(script, ending):
    source = f"""
        hvd.init()
        hvd.allreduce_(Array([0]))
        start(Array([1], slow_by=60_000 * RANK)).wait()
        if RANK == 1:
            hear("returned")
            os._exit(0)
        tell("returned")
        {ending}
    """
    code, output = script("-np 2", source)
    assert code == 1 and "lost rank 1" in output, output


def test_a_rank_that_ends_with_work_queued_runs_it_first(script):
    source = """
        hvd.init()
        hvd.allreduce_(Array([0]))
        array = Array([1], slow_by=500 * RANK)
        start(array).wait()
        if RANK == 1:
            hvd.shutdown()
        print("sum", array.read()[0], "aborts", driver.count("aborts"))
    """
    code, output = script("-np 2", source)
    assert code == 0 and output.count("sum 2 aborts 0") == 2, output
