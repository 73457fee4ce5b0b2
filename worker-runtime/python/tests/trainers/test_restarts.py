"""Scripts that are written for torchrun, and what the hook that protects trainers leaves alone."""

import subprocess
import sys
import textwrap

import pytest

ELASTIC = "-np 2 --min-np 1 -H 127.0.0.1:1,127.0.0.2:1"


@pytest.fixture
def launch(tmp_path):
    def launch(flags, source, *variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        command = [
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            *variables,
            "horovodrun",
            *flags.split(),
            sys.executable,
            "train.py",
        ]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return ended.returncode, ended.stdout + ended.stderr

    return launch


def test_the_whole_group_restarts_and_its_store_outlives_rank_0(launch):
    source = """
        import os, signal, time, torch, torch.distributed as dist
        from pathlib import Path
        dist.init_process_group("gloo")
        store, restarts = dist.distributed_c10d._get_default_store(), os.environ["TORCHELASTIC_RESTART_COUNT"]
        assert dist.is_torchelastic_launched() and store.add(f"starts of {dist.get_rank()}", 1) == 1
        store.set(f"pid of {dist.get_rank()}", str(os.getpid()))
        dist.barrier()
        if restarts == "0" and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        if dist.get_rank() == 1:
            while Path("/proc", store.get("pid of 0").decode()).exists():
                time.sleep(0.05)
            print("the store has", store.add("late", 7), "after", restarts, "restart")
    """
    code, output = launch(ELASTIC, source)
    assert code == 0 and "the store has 7 after 1 restart" in output, output


@pytest.mark.parametrize(
    ("flags", "variables", "starts"),
    [
        (ELASTIC, [], 4),
        (f"{ELASTIC} --reset-limit 1", [], 2),
        (ELASTIC, ["ROUNDEL_PROTECT=0"], 1),
        ("-np 2", [], 1),
    ],
)
def test_a_script_that_always_fails_ends_the_job(launch, flags, variables, starts):
    source = """
        import os, time
        if os.environ["RANK"] == "0":
            exit("it has started")
        time.sleep(60)
    """
    code, output = launch(flags, source, *variables)
    assert code != 0 and output.count("<stderr>:it has started") == starts, output


def test_a_script_with_neither_library_loads_no_framework_and_keeps_its_sitecustomize(launch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('its own has run')")
    source = "import sys; print([*{'torch', 'horovod._roundel', 'horovod._restarts'} & {*sys.modules}])"
    path = f"PYTHONPATH={tmp_path / 'site'}:{':'.join(sys.path)}"
    for flags, loaded in (ELASTIC, "['horovod._restarts']"), ("-np 2", "[]"):
        _, output = launch(flags, source, path)
        assert f"[1]<stdout>:{loaded}" in output and "[1]<stdout>:its own has run" in output, output
