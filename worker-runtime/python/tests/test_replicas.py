"""Ranks whose weights part are named, and healed or stopped. With NumPy, which starts quickly."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import horovod.torch as hvd
import pytest

from harness.cluster import eventually

# Every weight equals the step, unless a fault is planted.
TRAINER = """
    import os, signal, time, numpy, horovod.numpy as hvd
    from horovod.numpy._replicas import RegisteredReplicas
    hvd.init()
    first_rank, comparisons, read = hvd.rank(), [], RegisteredReplicas.read

    def slow_at_first(self, skipped):
        # So no comparison falls due by itself for minutes, and a test sees only those that it causes.
        time.sleep(0 if comparisons else float(os.environ.get("FIRST_COST", 0.6)))
        comparisons.append(state.step)
        return read(self, skipped)

    def flip(rank, bit=0):
        if hvd.rank() == rank:
            state.weights.view("u8")[3] ^= 1 << bit

    def train_on():
        is_finished = hvd.broadcast_object(os.path.exists("finish"))
        return state.step < int(os.environ.get("STEPS", 6)) and not is_finished

    RegisteredReplicas.read = slow_at_first
    state = hvd.elastic.NumpyState(step=0, weights=numpy.zeros(8), seen=numpy.zeros(2))
    state.register_replicas(["weights"])

    @hvd.elastic.run
    def train(state):
        while train_on():
            state.step += 1
            state.weights += 1
            state.seen[0] += hvd.rank()
            exec(os.environ.get("EACH", ""))
            state.commit()
            print("step", state.step, "of", hvd.size(), flush=True)
            time.sleep(float(os.environ.get("PAUSE", 0)))
        exec(os.environ.get("LAST", ""))

    train(state)
    print("sound" if (state.weights == state.step).all() else "spoilt", "after comparisons at", comparisons)
"""
ENDLESS = {"STEPS": 10**9, "PAUSE": 0.02}
STORED = {"ROUNDEL_CHECKPOINT": "saved", "ROUNDEL_RUN_ID": "one", "ROUNDEL_CHECKPOINT_KEEP": 100}
# It survives the rounding of later additions.
FLIP = "state.step == 3 and flip({}, 40)"


def given(**variables):
    return {"env": os.environ | {name: str(value) for name, value in variables.items()}}


def read_until(process, pattern):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if re.search(pattern, line):
            return "".join(lines)
    pytest.fail(f"no line says {pattern!r}: {lines}")


@pytest.fixture
def sound_steps(tmp_path):
    """The steps of the run's checkpoints, none of which may hold a planted fault."""

    def sound_steps():
        folder = tmp_path / "saved/one"
        names = [re.fullmatch(r"step-(\d+)\.(ckpt|json)", each.name) for each in folder.glob("step-*")]
        steps = sorted({int(name[1]) for name in names if name})
        for step in steps:
            assert (hvd.elastic.load_checkpoint(folder, step=step)["weights"] == step).all()
        return steps

    return sound_steps


@pytest.fixture
def elastic(tmp_path):
    """Starts the trainer on hosts that are listed in a file."""
    started = []

    def offer(count):
        (tmp_path / "new").write_text("\n".join(f"127.0.0.{each + 1}" for each in range(count)))
        (tmp_path / "new").replace(tmp_path / "hosts")

    def start(ranks, **variables):
        offer(ranks)
        flags = ["-np", str(ranks), "--min-np", "1", "--host-discovery-script", "cat hosts"]
        command = ["horovodrun", *flags, sys.executable, "-c", textwrap.dedent(TRAINER)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes, **given(**variables)))
        return started[-1]

    start.offer = offer
    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.mark.parametrize(("odd", "source", "bit"), [(0, 1, 0), (2, 0, 62)])
def test_one_flipped_bit_is_found_and_its_rank_is_named_and_healed(run, odd, source, bit):
    code, output = run(3, TRAINER, **given(EACH=f"state.step == 6 and flip({odd}, {bit})"))
    named = f'rank {odd} differs from rank {source}: one element of "weights" differs. Healed'
    assert code == 0 and output.count(named) == 1, output
    assert output.count("sound after comparisons at [1, 6]") == 3, output


def test_comparisons_come_by_themselves(launch):
    process = launch(3, TRAINER, **given(**ENDLESS, FIRST_COST=0, EACH=FLIP.format(1)))
    read_until(process, "rank 1 differs from rank 0.*Healed")


def test_two_ranks_that_differ_stop_and_store_nothing_in_doubt(run, sound_steps):
    code, output = run(2, TRAINER, **given(**STORED, EACH=FLIP.format(0)))
    assert code == 1 and 'rank 1 differs from rank 0: one element of "weights"' in output, output
    assert "No majority of the ranks agrees" in output and sound_steps() == []


def test_a_script_that_catches_the_error_cannot_store_the_state(run, sound_steps):
    catches = """
if state.step == 1:
    flip(0, 40)
    for _ in range(2):
        try:
            state.commit()
        except hvd.HorovodInternalError:
            print("caught")
    state.save()
    raise ZeroDivisionError
"""
    code, output = run(2, TRAINER, **given(**STORED, EACH=catches, FIRST_COST=0))
    assert code == 1 and output.count("<stdout>:caught") == 4 and sound_steps() in ([], [0]), output


def test_a_checkpoint_waits_for_a_comparison(launch, sound_steps):
    # The interval is also how long a save waits for a commit, which a loaded machine must not outlast.
    settings = given(**STORED, **ENDLESS, ROUNDEL_CHECKPOINT_INTERVAL=3, EACH=FLIP.format(0))
    read_until(launch(3, TRAINER, **settings), "rank 0 differs from rank 1.*Healed")
    eventually("a checkpoint", lambda: max(sound_steps(), default=0) >= 3, seconds=60)


def test_the_commit_at_which_a_job_is_stopped_is_compared(launch, sound_steps):
    process = launch(3, TRAINER, **given(**STORED, **ENDLESS, EACH=FLIP.format(0)))
    read_until(process, r"\[0\].*step 4")
    process.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 143 and "Healed from rank 1" in output and sound_steps()[-1] >= 4, output


def test_an_uncompared_commit_is_saved_when_no_other_follows(launch, sound_steps):
    hangs = "state.step == 4 and (hvd.barrier() if hvd.rank() == 0 else time.sleep(600))"
    launch(2, TRAINER, **given(**STORED, ROUNDEL_CHECKPOINT_INTERVAL=2, EACH=hangs))
    eventually("the checkpoint", lambda: 3 in sound_steps(), seconds=60)


def test_a_rank_that_keeps_parting_leaves_and_the_others_lose_no_step(elastic):
    process = elastic(3, FIRST_COST=0, EACH="first_rank == 0 and flip(0, 40)")
    output = process.communicate()[0]
    assert process.returncode == 0 and output.count("Healed from rank 1") == 3, output
    assert "This rank has parted from the others 3 times" in output and output.count(":sound after") == 2
    assert re.findall(r"\[1\]<stdout>:step (\d) of 2", output) == ["4", "5", "6"], output


def test_a_joiner_does_not_get_the_flipped_bit_of_rank_0(elastic, tmp_path):
    process = elastic(3, **ENDLESS, EACH=FLIP.format(0))
    read_until(process, "step 4")
    elastic.offer(4)
    assert "rank 0 differs from rank 1" in read_until(process, r"step \d+ of 4")
    (tmp_path / "finish").touch()
    assert process.communicate()[0].count(":sound after") == 4


def test_a_rollback_does_not_spread_the_flipped_bit_of_rank_0(elastic):
    dies = "state.step == 5 and first_rank == 3 and os.kill(os.getpid(), signal.SIGKILL)"
    output = elastic(4, EACH=f"{FLIP.format(0)}; {dies}").communicate()[0]
    assert "At step 4, rank 0 differs from rank 1" in output and output.count(":sound after") == 3, output


def test_rounding_is_evened_out_and_hides_no_fault(run):
    rounds = "state.weights[:3] += hvd.rank() * 1e-14"
    code, output = run(2, TRAINER, **given(EACH=rounds))
    assert code == 0 and "That is rounding" in output and output.count(":sound after") == 2, output
    code, output = run(3, TRAINER, **given(EACH=f"{rounds}; {FLIP.format(0)}"))
    assert code == 0 and re.search("rank 0 differs from rank 1: [^.]*. Healed", output), output


@pytest.mark.parametrize(
    ("variables", "spoilt"),
    [
        ({"LAST": "hvd.rank() == 0 and state.weights.fill(-1)"}, 1),
        ({"LAST": "hvd.rank() == 0 and state.weights.fill(-1)", **STORED}, 1),
        ({"EACH": "state.weights += hvd.rank(); state.step == 1 and hvd.join()"}, 1),
        ({"EACH": "state.weights += hvd.rank()", "ROUNDEL_COMPARE_REPLICAS": 0}, 1),
        ({"LAST": "hvd.rank() == 1 and exit()"}, 0),
    ],
    ids=["best weights", "best weights, stored", "join", "switched off", "early exit"],
)
def test_ranks_that_differ_by_the_scripts_own_doing_are_left_alone(run, variables, spoilt):
    code, output = run(2, TRAINER, **given(FIRST_COST=0, **variables))
    assert code == 0 and ":sound after" in output and output.count(":spoilt after") == spoilt, output


def test_a_wide_difference_from_before_the_last_commit_stops_the_job_at_its_end(run):
    code, output = run(2, TRAINER, **given(EACH="state.step == 3 and hvd.rank() and state.weights.fill(0)"))
    assert code == 1 and 'At step 6, rank 1 differs from rank 0: 8 elements of "weights"' in output, output


def test_only_arrays_of_floats_can_be_registered():
    from horovod.numpy.elastic import NumpyState

    for name in ("step", "absent"):
        with pytest.raises(ValueError, match=f'"{name}" is no array of floats'):
            NumpyState(step=0).register_replicas([name])
