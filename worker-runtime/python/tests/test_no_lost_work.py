"""A run never starts afresh by accident, keeps only valid checkpoints, and succeeds only once stored."""

import os
import signal
import subprocess
import sys
import textwrap

import horovod.torch as hvd
import pytest
import torch

from harness.cluster import eventually

# With NumPy, which starts quickly.
TRAINER = """
    import os, time, numpy, horovod.numpy as hvd
    hvd.init()
    exec(os.environ.get("BEFORE", ""))
    state = hvd.elastic.NumpyState(step=0, **{os.environ.get("NAME", "weights"): numpy.zeros(2)})

    @hvd.elastic.run
    def train(state):
        print("from step", state.step, flush=True)
        while state.step < int(os.environ.get("STEPS", 3)):
            state.step += 1
            exec(os.environ.get("EACH", ""))
            state.commit()

    train(state)
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved/one"


def given(**variables):
    defaults = {"ROUNDEL_CHECKPOINT": "saved", "ROUNDEL_RUN_ID": "one"}
    return {"env": os.environ | {name: str(value) for name, value in (defaults | variables).items()}}


def read_until(process, words):
    """Returns all lines up to there."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if words in line:
            return "".join(lines)
    pytest.fail(f"no line says {words!r}: {lines}")


def steps_in(folder):
    return sorted(int(each.stem.removeprefix("step-")) for each in folder.glob("*.json"))


def test_names_that_do_not_fit_are_an_error_that_gives_both(run):
    run(1, TRAINER, **given())
    code, output = run(1, TRAINER, **given(NAME="backbone"))
    assert code == 1 and "holds ['step', 'weights'], and the state holds ['backbone', 'step']" in output
    assert "from step" not in output


def test_a_run_waits_while_no_checkpoint_is_sound(run, launch, folder):
    run(1, TRAINER, **given())
    (file,) = folder.glob("*.safetensors")
    intact = file.read_bytes()
    file.write_bytes(intact[:-1])
    process = launch(1, TRAINER, **given(STEPS=4))
    assert "from step" not in read_until(process, "is sound. Put the files back")
    file.write_bytes(intact)
    assert "from step 3" in process.communicate()[0] and steps_in(folder) == [3, 4]


def test_a_run_waits_while_its_folder_cannot_be_used(run, launch, folder):
    run(1, TRAINER, **given())
    away = folder.rename(folder.with_name("away"))
    folder.touch()
    process = launch(1, TRAINER, **given())
    assert "from step" not in read_until(process, "Waiting to start")
    folder.unlink()
    away.rename(folder)
    assert "from step 3" in process.communicate()[0]


def test_a_run_does_not_end_until_its_last_state_is_stored(launch, folder):
    breaks = (
        "state.step == 2 and hvd.rank() == 0 and (os.rename('saved', 'away'), open('saved', 'w').close())"
    )
    process = launch(2, TRAINER, **given(EACH=breaks))
    read_until(process, "Cannot save checkpoints")
    assert process.poll() is None
    folder.parent.unlink()
    process.communicate()
    assert process.returncode == 0 and steps_in(folder) == [3]


def test_the_last_finite_checkpoint_stays_and_the_run_is_no_success(run, folder):
    run(1, TRAINER, **given())
    spoils = "state.weights[0] = numpy.nan; time.sleep(0.5)"
    code, output = run(1, TRAINER, **given(STEPS=7, EACH=spoils, ROUNDEL_CHECKPOINT_INTERVAL=1))
    assert code == 1 and '"weights" is no longer finite' in output and steps_in(folder) == [3]


def test_a_mask_may_be_infinite_and_a_weight_may_not():
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.full([2], -torch.inf))
    model.register_buffer("mean", torch.tensor([0, torch.nan]))
    model.bias.data[0] = torch.inf
    state = hvd.elastic.TorchState(model, best=torch.tensor(torch.inf))
    assert [*state._non_finite_weights(state.export_commit())] == ["model.bias", "model.mean"]


def test_a_commit_that_a_subclass_cuts_short_is_never_stored(run, folder):
    fails = """
class State(hvd.elastic.NumpyState):
    def save(self):
        super().save()
        assert self.step < 2
    def export_commit(self):
        return super().export_commit()
hvd.elastic.NumpyState = State
"""
    code, _ = run(1, TRAINER, **given(BEFORE=fails))
    assert code == 1 and 2 not in steps_in(folder)


@pytest.mark.parametrize(
    ("name", "signals", "steps"), [("SIGINT", 1, [2]), ("SIGUSR1", 1, [2]), ("SIGINT", 2, [])]
)
def test_a_commit_that_one_signal_cuts_short_is_completed_and_stored(run, folder, name, signals, steps):
    interrupts = f"""
import functools, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGUSR1, lambda *_: exit(3))
left = [signal.{name}] * {signals}
class Model:
    def state_dict(self):
        if left and "state" in globals() and state.step == 2:
            signal.raise_signal(left.pop())
        return {{}}
    def load_state_dict(self, values): ...
hvd.elastic.NumpyState = functools.partial(hvd.elastic.NumpyState, model=Model())
"""
    code, output = run(1, TRAINER, **given(BEFORE=interrupts))
    assert code != 0 and steps_in(folder) == steps, output
    assert ("Press Ctrl-C again" in output) == ("KeyboardInterrupt" in output) == (name == "SIGINT")


def test_a_save_by_the_script_mends_a_commit_that_an_assignment_has_torn(run, folder):
    source = """
        import os, torch, horovod.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            state.commit()
            state.model = torch.nn.Linear(1, 1)
            if os.environ["SAVES"] == "1":
                state.save()
            raise ZeroDivisionError

        train(hvd.elastic.TorchState(torch.nn.Linear(1, 1)))
    """
    for saves, steps in [(0, []), (1, [1])]:
        assert "ZeroDivisionError" in run(1, source, **given(SAVES=saves))[1]
        assert steps_in(folder) == steps


def test_a_commit_is_saved_while_the_script_hangs_in_a_collective(launch, folder):
    hangs = "state.step == 3 and (hvd.barrier() if hvd.rank() == 0 else time.sleep(600))"
    launch(2, TRAINER, **given(EACH=hangs, ROUNDEL_CHECKPOINT_INTERVAL=1))
    eventually("the checkpoint", lambda: 2 in steps_in(folder), seconds=60)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"BEFORE": "open('saved', 'w').close()"}, "Waiting to start"),
        ({"EACH": "state.step == 2 and (os.rename('saved', 'away'), open('saved', 'w'))"}, "Cannot save"),
    ],
)
def test_ctrl_c_ends_a_wait_for_the_store(tmp_path, variables, words):
    source = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + textwrap.dedent(
        TRAINER
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", source], cwd=tmp_path, **pipes, **given(**variables)
    ) as process:
        read_until(process, words)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0].endswith("KeyboardInterrupt\n")


def test_a_forked_child_that_exits_leaves_the_run_to_its_parent(run, folder):
    forks = "os.fork() or exit(); assert os.wait()[1] == 0 and os.path.exists('saved/one/lease')"
    code, output = run(1, TRAINER, **given(EACH=forks))
    assert code == 0 and steps_in(folder) == [3], output


def test_commits_go_to_spare_buffers_only_while_a_checkpoint_reads_the_others():
    state = hvd.elastic.TorchState(torch.nn.Linear(1, 1))
    exported = state.export_commit()["model"]["bias"]
    for value, is_read in [(1, True), (2, True), (3, False)]:
        if not is_read:
            state._end_export()
        state.model.bias.data.fill_(value)
        state.save()
        assert (exported == value) != is_read


def test_a_second_launch_of_a_run_is_told_and_touches_nothing(launch, run, folder, tmp_path):
    first = launch(1, TRAINER, **given(EACH="while not os.path.exists('finish'): time.sleep(0.05)"))
    read_until(first, "from step 0")
    code, output = run(1, TRAINER, **given(STEPS=9))
    assert code == 1 and "Another launch is writing the checkpoints of the run one" in output
    (tmp_path / "finish").touch()
    assert first.wait() == 0 and steps_in(folder) == [3] and not (folder / "lease").exists()


def test_launches_with_no_run_id_never_resume_each_other_nor_restart_afresh(tmp_path):
    def alone(**variables):
        command = [sys.executable, "-c", textwrap.dedent(TRAINER)]
        environment = given(ROUNDEL_RUN_ID="", **variables)
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **environment)

    assert [alone().stdout for _ in range(2)] == ["from step 0\n"] * 2
    assert "is a restart (TORCHELASTIC_RESTART_COUNT)" in alone(TORCHELASTIC_RESTART_COUNT=1).stderr


def test_a_script_cannot_move_its_checkpoints(run, folder):
    moves = (
        "os.mkdir('inner'); os.chdir('inner'); os.environ.update(ROUNDEL_CHECKPOINT='x', ROUNDEL_RUN_ID='y')"
    )
    assert run(1, TRAINER, **given(BEFORE=moves))[0] == 0
    assert steps_in(folder) == [3]


def test_a_job_that_is_made_again_is_told_of_the_earlier_run(run):
    outputs = [
        run(1, TRAINER, **given(ROUNDEL_RUN_ID=f"team.net.{uid}", ROUNDEL_JOB_UID=f"{uid}-rest"))[1]
        for uid in ("11111111", "22222222")
    ]
    assert "earlier" not in outputs[0] and "earlier run team.net.11111111 has saved step 3" in outputs[1]
