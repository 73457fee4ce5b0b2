"""How horovodrun starts, watches and ends its processes, and passes their output on."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

SLEEPERS = """
    import os, subprocess, time
    child = subprocess.Popen(["sleep", "600"])
    print("pids", os.getpid(), child.pid)
    time.sleep(600)
"""


def pids_of(process, ranks):
    return [[int(pid) for pid in process.stdout.readline().split()[1:]] for _ in range(ranks)]


def await_end(pid):
    stat = Path(f"/proc/{pid}/stat")
    for _ in range(300):
        if not stat.exists() or ") Z " in stat.read_text():
            return
        time.sleep(0.1)
    pytest.fail(f"process {pid} is still running")


def test_lines_are_whole_and_tagged_whatever_they_hold(run):
    code, output = run(
        3,
        """
        import os, sys
        for number in range(500):
            print("line", os.environ["HOROVOD_RANK"], number)
        sys.stderr.buffer.write(b"bad \\xff and no newline")
        """,
    )
    expected = [f"[{rank}]<stdout>:line {rank} {number}" for rank in range(3) for number in range(500)]
    expected += [f"[{rank}]<stderr>:bad \ufffd and no newline" for rank in range(3)]
    assert (code, sorted(output.splitlines())) == (0, sorted(expected))


def test_an_unfinished_line_shows_while_the_process_runs(launch):
    process = launch(1, "import time; print('50%', end=''); time.sleep(600)")
    assert process.stdout.read(len("[0]<stdout>:50%")) == "[0]<stdout>:50%"


@pytest.mark.parametrize(
    ("failure", "told"), [("raise SystemExit(7)", "7"), ("os.kill(os.getpid(), 9)", "137 (SIGKILL)")]
)
def test_the_rank_that_failed_first_is_named_even_if_it_is_the_last_to_exit(run, failure, told):
    code, output = run(
        3,
        f"""
        import atexit, os, time
        if os.environ["HOROVOD_RANK"] == "2":
            atexit.register(time.sleep, 3)
        import horovod.torch as hvd
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 2:
            {failure}
        hvd.barrier()
        """,
    )
    assert code == 1
    assert "Horovod detected that one or more processes exited with non-zero status" in output
    assert f"Rank 2 failed first: it exited with code {told}." in output


def test_a_rank_that_never_calls_init_fails_the_others_instead_of_hanging_them(run):
    code, output = run(2, "import os, horovod.torch as hvd\nif os.environ['HOROVOD_RANK'] == '0': hvd.init()")
    assert code == 1 and "lost rank 1: it has not connected" in output


def test_rank_0_goes_on_after_the_others_have_exited(run):
    source = (
        "import time, horovod.torch as hvd\nhvd.init()\nif hvd.rank() == 0: time.sleep(7); print('saved')"
    )
    assert run(2, source) == (0, "[0]<stdout>:saved\n")


def test_a_process_that_ignores_sigterm_is_killed_when_a_peer_fails(run):
    code, output = run(
        2,
        """
        import os, pathlib, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready = pathlib.Path("ready")
        if os.environ["HOROVOD_RANK"] == "0":
            ready.touch()
            time.sleep(600)
        while not ready.exists():
            time.sleep(0.01)
        raise SystemExit(3)
        """,
    )
    assert code == 1 and "Rank 1 failed first" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_process_and_its_children(launch, number):
    process = launch(2, SLEEPERS)
    pids = pids_of(process, 2)
    process.send_signal(number)
    assert process.wait() == 128 + number
    for pid in [*pids[0], *pids[1]]:
        await_end(pid)


def test_ranks_and_their_children_do_not_outlive_a_killed_launcher(launch):
    process = launch(2, SLEEPERS)
    pids = pids_of(process, 2)
    process.kill()
    for rank, child in pids:
        await_end(rank)
        await_end(child)


def test_a_slow_reader_loses_no_output_and_a_daemon_holds_nothing_up(launch):
    source = """
        import subprocess
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(daemon.pid, *range(10_000), sep="\\n")
    """
    process = launch(1, source)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(3)
    daemon, *numbers = (int(line.split(":")[1]) for line in process.stdout)
    os.kill(daemon, signal.SIGKILL)
    assert (process.wait(), numbers) == (0, list(range(10_000)))


def test_the_most_processes_start_under_the_usual_limit_on_open_files():
    script = "ulimit -Sn 1024; exec horovodrun -np 256 echo up"
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.count(":up\n") == 256


def test_the_wheels_agent_says_why_it_cannot_start():
    flags = "--rendezvous 127.0.0.1:1 --authority none --job j --token-file t --address 127.0.0.1 --slots 1"
    result = subprocess.run(
        ["roundel-agent", "run", *flags.split(), "--", "true"], capture_output=True, text=True
    )
    assert result.returncode == 1 and "cannot use the operator's certificate" in result.stderr
