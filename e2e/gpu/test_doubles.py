"""Each of the doubles' checks catches a fault that is put in on purpose."""

import pytest

RAW_NCCL = """
    import ctypes

    class Id(ctypes.Structure):
        _fields_ = [("name", ctypes.c_char * 128)]

    def connect(name):
        config = (ctypes.c_uint32 * 12)(48, 0, 0xCAFEBEEF, 21801, 0)
        comm = driver.make("ncclCommInitRankConfig", 2, Id(name), RANK, config)
        await_idle(comm)
        return comm

    def await_idle(comm):
        state = ctypes.c_uint(7)
        while state.value == 7:
            driver.call("ncclCommGetAsyncError", comm, ctypes.byref(state))

    def allreduce(comm, count=1, wait=await_idle):
        driver.call("ncclGroupStart")
        driver.call("ncclAllReduce", array.address, array.address, count, 8, 0, comm, STREAM)
        driver.call("ncclGroupEnd")
        wait(comm)

    array, one, two = Array([1.0, 1.0]), connect(b"one"), connect(b"two")
"""


def test_correct_calls_pass(script):
    assert script("-np 2", RAW_NCCL + "    allreduce(one); allreduce(two); assert array.read()[0] == 4") == (
        0,
        "",
    )


@pytest.mark.parametrize(
    "calls, words",
    [
        ("[allreduce(one, count) for count in [(1, 2), (2, 1)][RANK]]", "calls in different orders"),
        ("allreduce(one); driver.call('ncclCommAbort', one); allreduce(one)", "use after abort"),
        ("allreduce(one, wait=id); allreduce(one)", "still in progress"),
    ],
)
def test_wrong_calls_are_caught(script, calls, words):
    code, output = script("-np 2", f"{RAW_NCCL}    {calls}; array.read()")
    assert code == 1 and "VIOLATION" in output and words in output, output


def test_different_orders_across_communicators_are_caught(script):
    code, output = script(
        "-np 2", RAW_NCCL + "    [allreduce(comm) for comm in [(one, two), (two, one)][RANK]]; array.read()"
    )
    assert code == 1 and "VIOLATION: calls in different orders" in output, output


@pytest.mark.parametrize(
    "fault, words",
    [
        (
            "driver.plant('no waits'); start(Array([1])).wait()",
            "a missing event wait: a collective may overtake",
        ),
        (
            "array = Array([1], slow_by=2000); start(array).wait(GpuStream(RANK, 0)); array.read()",
            "a missing event wait: a copy to the host",
        ),
        (
            "array = Array([1], slow_by=2000); start(array).wait(GpuStream(RANK, 0)); array.free()",
            "a buffer was freed too early",
        ),
    ],
    ids=["before", "after", "free"],
)
def test_a_back_end_that_broke_the_order_of_streams_would_be_caught(script, fault, words):
    source = f"""
        hvd.init()
        {fault}
    """
    code, output = script("-np 2", source)
    assert code == 1 and f"VIOLATION: {words}" in output, output
