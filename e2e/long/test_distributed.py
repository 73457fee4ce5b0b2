"""The torch.distributed back end with other versions of PyTorch, other launchers and more kills."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import doubles
from harness.cluster import REPOSITORY
from harness.distributed import SUITES, train_through_kills
from harness.environments import assert_suites_pass, run_in

pytestmark = pytest.mark.timeout(1800)

SUM = """
import horovod.torch, torch, torch.distributed as dist

def main(rank=-1, **options):
    dist.init_process_group("roundel", rank=rank, **options)
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    print(f"sum {total} of {dist.get_world_size()}\\n", end="")
    dist.destroy_process_group()
"""


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_suites_pass_on_the_newest_pytorch():
    assert_suites_pass("newest", 3, *SUITES)


def test_the_suites_pass_through_the_double_of_nccl(tmp_path):
    variables = doubles.environment(tmp_path) | {"PRETEND_GPU": "1", "ROUNDEL_REQUIRE_NCCL": "1"}
    inner = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", *SUITES]
    output = run("env", *map("=".join, variables.items()), "horovodrun", "-np", "3", *inner)
    assert len(re.findall(r"\d+ passed", output)) == 3


@pytest.mark.parametrize("environment", [None, "newest"])
def test_each_kind_of_ddp_goes_through_a_kill(environment, tmp_path):
    kills = ["plain:forward", "views:backward", "unused:backward", "static:backward", "hook:backward"]
    train_through_kills(tmp_path, kills, environment)


def test_an_old_pytorch_is_refused_and_keeps_its_own_back_ends():
    source = """
import horovod.torch, pytest, torch.distributed as dist
with pytest.raises(RuntimeError, match="needs PyTorch 2.13 or later, not 2.1"):
    dist.init_process_group("roundel")
dist.init_process_group("gloo")
print(dist.get_backend())
"""
    assert run_in("older", 2, "-c", source).count("gloo") == 2


def test_under_torchrun():
    flags = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags.split(), "--no-python"]
    assert run(*launcher, sys.executable, "-c", f"{SUM}\nmain()").count("sum 3 of 2") == 2


def test_with_no_launcher_alone_and_spawned(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    spawn = f"""
if __name__ == "__main__":
    import functools
    torch.multiprocessing.spawn(functools.partial(main, world_size=2, init_method="{address}"), nprocs=2)
    main()
"""
    (tmp_path / "script.py").write_text(SUM + spawn)
    assert run(sys.executable, tmp_path / "script.py").splitlines() == ["sum 3 of 2"] * 2 + ["sum 1 of 1"]


@pytest.mark.parametrize("environment", [None, "newest"])
def test_a_compiled_ddp_model_and_a_distributed_checkpoint(environment, tmp_path):
    source = f"""
import horovod.torch, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
dist.init_process_group("roundel")
layer = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
model = torch.compile(torch.nn.parallel.DistributedDataParallel(layer), backend="aot_eager")
step = torch.compile(torch.optim.SGD(model.parameters(), 1).step, backend="eager")
for _ in range(2):
    model.zero_grad()
    model(torch.full([2], dist.get_rank() + 1.0)).sum().backward()
    step()

@torch.compile(backend="aot_eager")
def twice(tensor):
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, async_op=True).wait()
    return tensor * dist.get_world_size()

assert twice(torch.ones(1)) == 8
checkpoint.async_save(layer.state_dict(), checkpoint_id="{tmp_path}").result()
checkpoint.load(loaded := dict(weight=torch.empty(1, 2)), checkpoint_id="{tmp_path}")
print(loaded["weight"].tolist())
"""
    assert run_in(environment, 2, "-c", source).count("[[-3.0, -3.0]]") == 2


def test_a_rank_that_exits_with_a_code_is_blamed_and_not_one_that_waits_for_it():
    source = """
import sys, horovod.torch, torch.distributed as dist
dist.init_process_group("roundel")
sys.exit(42) if dist.get_rank() else dist.barrier()
"""
    command = ["horovodrun", "-np", "2", sys.executable, "-c", source]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert "Rank 1 failed first: it exited with code 42" in errors, errors


def test_the_example_learns():
    data = Path(os.environ["ROUNDEL_TOOLS"], "data")
    output = run_in(None, 2, REPOSITORY / "manifests/examples/ddp/train.py", "--data", data, "--epochs", "1")
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 80
    assert len(set(re.findall(r"weights (\w+)", output))) == 1
