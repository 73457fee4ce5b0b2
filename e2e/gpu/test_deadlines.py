"""No call that blocks in CUDA or NCCL holds a process for good."""

import pytest

HASTY = {"ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS": "1"}

PEER_VANISHES = """
    hvd.init()
    hvd.allreduce_(Array([0]), op=hvd.Sum)
    array = Array([1], slow_by=60_000 * RANK)
    prepare()
    pending = start(array, Operation.allreduce(ReduceSpec(ReduceOp.Sum, postscale=2)))
    until(lambda: driver.count("NCCL groups") == 2)
    if RANK == 1:
        hear("launched")
        os._exit(0)
    tell("launched")
    try:
        pending.wait()
        engine().synchronize()
    except hvd.HorovodInternalError as error:
        print(error, "aborts:", driver.count("aborts"), flush=True)
    hvd.shutdown()
    print("has shut down", flush=True)
"""


def test_a_kernels_first_use_does_not_wait_behind_a_stuck_collective(script):
    code, output = script("-np 2", "    prepare = lambda: None" + PEER_VANISHES, **HASTY)
    assert code == 0 and "lost rank 1" in output and "aborts: 1" in output, output


@pytest.mark.parametrize("fault", ["stall in queries", "stall in abort"])
def test_a_stuck_gpu_raises_and_then_ends_the_process(script, fault):
    source = f"    prepare = lambda: driver.plant({fault!r}){PEER_VANISHES}    time.sleep(60)"
    code, output = script("-np 2", source, **HASTY)
    assert "The GPU has failed: its collectives could not be aborted within 1 s" in output, output
    assert code == 1 and "has shut down" in output and "roundel: ending the process" in output, output


@pytest.mark.parametrize("fault, aborts", [("stall in finalize", 1), ("stall in destroy", 0)])
def test_a_communicator_that_will_not_close_holds_up_neither_shutdown_nor_the_next_epoch(
    script, fault, aborts
):
    source = f"""
        hvd.init()
        hvd.allreduce_(Array([1]))
        driver.plant("{fault}")
        hvd.shutdown()
        assert driver.count("aborts") == {aborts}
        hvd.init()
        assert hvd.allreduce_(Array([1]), op=hvd.Sum).read() == 2
        engine().barrier(0)
        os._exit(0)
    """
    assert script("-np 2", source, **HASTY) == (0, "")


def test_a_timeout_of_zero_is_refused(script):
    code, output = script("-np 1", "hvd.init()", ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS="0")
    assert code == 1 and 'ROUNDEL_GPU_ABORT_TIMEOUT_SECONDS must be from 1 to 86400, not "0"' in output
