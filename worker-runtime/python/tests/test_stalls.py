"""Ranks that skip a collective, freeze or lag are named."""

import os
import re
import signal

import pytest

HEADLINE = "One or more tensors were submitted to be reduced, gathered or broadcasted by subset of ranks"


def quick(**variables):
    return os.environ | {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.3"} | variables


def read_until(process, *patterns):
    output = ""
    while not all(re.search(pattern, output) for pattern in patterns):
        line = process.stdout.readline()
        assert line, f"The job ended without {patterns}:\n{output}"
        output += line
    return output


def test_missing_ranks_are_named_and_show_their_threads_and_the_job_goes_on(launch, tmp_path):
    process = launch(
        4,
        """
        import ctypes, os, threading, time, numpy, horovod.numpy as hvd
        hvd.init()

        def load_data():
            time.sleep(600)

        def evaluate():
            while not os.path.exists("go"):
                time.sleep(0.02)

        def hold_the_gil():
            ctypes.PyDLL(None).system(b"until [ -e go ]; do sleep 0.05; done")

        if hvd.rank() == 0:
            evaluate()
        if hvd.rank() == 2:
            threading.Thread(target=load_data, daemon=True).start()
            hold_the_gil()
        print("sum", hvd.allreduce(numpy.ones(1), name="loss", op=hvd.Sum))
        """,
        # On a busy machine the other two ranks must not count as missing.
        env=quick(HOROVOD_STALL_CHECK_TIME_SECONDS="1.5"),
    )
    output = read_until(process, r"\[0\].* in evaluate", r"\[2\].* in hold_the_gil", r"\[2\].* in load_data")
    (tmp_path / "go").touch()
    assert HEADLINE in output
    assert re.search(r"Missing ranks:\n.*0: \[allreduce.loss\]\n.*2: \[allreduce.loss\]\n", output)
    assert set(re.findall(r"others wait for rank (\d)", output)) == {"0", "2"}
    assert process.stdout.read().count("sum [4.]") == 4
    assert process.wait() == 0


def test_crossed_names_shut_the_engine_down_when_asked(run):
    code, output = run(
        2,
        """
        import numpy, horovod.numpy as hvd
        hvd.init()
        hvd.allreduce(numpy.ones(1), name=f"of{hvd.rank()}")
        """,
        env=quick(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="0.6"),
    )
    assert code != 0
    assert re.search(r"0!: \[allreduce.of1\]|1!: \[allreduce.of0\]", output)
    assert re.search(
        r"HorovodInternalError: .* has not submitted .*HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", output
    )


@pytest.mark.parametrize(("disabled", "shutdown"), [("1", "0.4"), ("0", "0.1")])
def test_a_check_that_is_off_or_a_shutdown_before_the_warning_stops_nothing(run, disabled, shutdown):
    code, output = run(
        2,
        """
        import time, horovod.numpy as hvd
        hvd.init()
        time.sleep(2 * hvd.rank())
        hvd.barrier()
        """,
        env=quick(HOROVOD_STALL_CHECK_DISABLE=disabled, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=shutdown),
    )
    assert (code, "1: [barrier.noname]" in output) == (0, disabled == "0"), output
    assert output.count("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS (0.1) is ignored") == (disabled == "0"), output


def test_a_frozen_rank_0_is_named_by_the_others(launch):
    process = launch(
        2,
        """
        import os, signal, horovod.numpy as hvd
        hvd.init()
        if hvd.rank() == 0:
            print("pid", os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        hvd.barrier()
        """,
        env=quick(),
    )
    output = read_until(process, r"pid \d+", r"0: \[barrier.noname\] \(it does not answer\)")
    os.kill(int(re.search(r"pid (\d+)", output)[1]), signal.SIGCONT)
    assert process.wait() == 0


def test_a_slow_rank_is_named(launch):
    process = launch(
        3,
        """
        import time, numpy, horovod.numpy as hvd
        hvd.init()
        while True:
            time.sleep(0.03 * (hvd.rank() == 1))
            hvd.allreduce(numpy.ones(1))
        """,
        env=os.environ | {"ROUNDEL_STRAGGLER_SECONDS": "0.9"},
    )
    assert "rank 1 keeps" in read_until(process, "keeps the others waiting")


def test_the_monitors_of_an_idle_job_never_wake(run):
    code, output = run(
        2,
        """
        import pathlib, re, time, horovod.numpy as hvd
        hvd.init()
        time.sleep(0.5)
        tasks = pathlib.Path("/proc/self/task").glob("*/status")
        [status] = [each for each in tasks if "roundel-monitor" in each.read_text()]
        wakes = lambda: re.findall(r"ctxt_switches.*", status.read_text())
        for _ in range(20):
            before = wakes()
            time.sleep(0.5)
            if wakes() == before:
                print("asleep")
                break
        """,
        env=quick(HOROVOD_TIMELINE="t.json"),
    )
    assert (code, output.count("asleep")) == (0, 2), output
