"""What the runtime does when processes fork, die, or lack what it would like to use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def python(source, **variables):
    return subprocess.run(
        [sys.executable, "-c", source], env=os.environ | variables, capture_output=True, text=True
    )


def test_with_no_launcher_a_script_is_rank_0_of_1():
    source = "import torch, horovod.torch as hvd; hvd.init()\n"
    source += "print(hvd.rank(), hvd.size(), hvd.allgather(torch.ones(1)))"
    assert python(source).stdout == "0 1 tensor([1.])\n"


@pytest.mark.parametrize(
    ("variable", "value"), [("OMPI_COMM_WORLD_SIZE", "4"), ("HOROVOD_FUSION_THRESHOLD", "64M")]
)
def test_an_environment_that_cannot_work_is_named(variable, value):
    assert (
        f"ValueError: {variable}"
        in python("import horovod.torch as hvd; hvd.init()", **{variable: value}).stderr
    )


def test_forked_loaders_leave_the_engine_alone_and_do_not_hide_a_death(run):
    code, output = run(
        2,
        """
        import os, signal, torch, horovod.torch as hvd
        hvd.init()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                try:
                    hvd.barrier()
                except hvd.HorovodInternalError as error:
                    return hvd.rank() + ("forked" in str(error))

        loader = torch.utils.data.DataLoader(Data(), num_workers=4, multiprocessing_context="fork")
        print("total", sum(hvd.allreduce(item, op=hvd.Sum).item() for _ in range(20) for item in loader))
        children = iter(loader)
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()
        """,
    )
    assert code == 1 and output.count("total 480") == 2
    assert "[0]<stderr>:horovod.common.exceptions.HorovodInternalError: Horovod has been shut down" in output


def test_ctrl_c_ends_a_wait_and_the_engine_goes_on(run):
    code, output = run(
        2,
        """
        import os, signal, threading, torch, horovod.torch as hvd
        hvd.init()
        if hvd.rank() == 0:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                hvd.allreduce(torch.ones(1), name="never matched")
            except KeyboardInterrupt:
                print("interrupted")
        hvd.barrier()
        """,
    )
    assert (code, output) == (0, "[0]<stdout>:interrupted\n")


LARGE_ALLREDUCE = """
    import os, resource, torch, horovod.torch as hvd
    {limit}
    hvd.init()
    data = torch.ones(64 << 20)
    hvd.allreduce_(data, op=hvd.Sum)
    shared = [line.split()[0].split("-") for line in open("/proc/self/maps") if "roundel-link" in line]
    mapped = sum(int(end, 16) - int(start, 16) for start, end in shared)
    print(data.min().item(), data.max().item(), mapped >> 20)
"""


def test_256_mib_pass_through_a_few_mib_of_shared_memory_and_no_file(run):
    before = set(Path("/dev/shm").iterdir())
    code, output = run(4, LARGE_ALLREDUCE.format(limit=""))
    results = [line.split(":")[1].split() for line in output.splitlines()]
    assert code == 0 and [result[:2] for result in results] == [["4.0", "4.0"]] * 4
    assert all(0 < int(result[2]) <= 16 for result in results)
    # Other tests' processes have files of OpenMP's and MPI's there.
    assert not [path for path in set(Path("/dev/shm").iterdir()) - before if "roundel" in path.name]


def test_without_shared_memory_ranks_use_sockets_and_warn_once(run):
    code, output = run(
        2, LARGE_ALLREDUCE.format(limit="resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))")
    )
    assert (code, output.count("2.0 2.0 0\n"), output.count("no shared memory")) == (0, 2, 1)


def test_one_link_without_shared_memory_is_heeded_by_the_rank_that_has_all_of_its_own(run):
    # The lower rank of a pair makes its memory, so only ranks 1 and 2 lack it.
    limit = "if os.environ['HOROVOD_RANK'] == '1': resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    code, output = run(3, LARGE_ALLREDUCE.format(limit=limit))
    assert (code, output.count(":3.0 3.0 "), output.count("no shared memory")) == (0, 3, 1)


def test_shared_memory_can_be_turned_off(run):
    code, output = run(2, LARGE_ALLREDUCE.format(limit="os.environ['ROUNDEL_SHARED_MEMORY'] = '0'"))
    assert (code, output.count("2.0 2.0 0\n"), output.count("\n")) == (0, 2, 2)


def test_ranks_that_would_fuse_differently_are_refused(run):
    source = """
        import os, horovod.torch as hvd
        os.environ["HOROVOD_FUSION_THRESHOLD"] = os.environ["HOROVOD_RANK"]
        hvd.init()
    """
    code, output = run(2, source)
    assert code == 1 and "HOROVOD_FUSION_THRESHOLD differs between ranks" in output


def test_a_script_behind_a_shell_can_handle_sigterm_with_its_loaders_alive():
    source = """if True:
        import signal, time, torch, horovod.torch as hvd
        hvd.init()
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(batches)
        signal.signal(signal.SIGTERM, lambda *_: exit(print("saved after", len(list(batches)))))
        print("ready")
        time.sleep(600)
    """
    command = ["horovodrun", "-np", "1", "sh", "-c", '"$0" -c "$1"; true', sys.executable, source]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "[0]<stdout>:ready\n"
        process.terminate()
        assert process.stdout.read() == "[0]<stdout>:saved after 99\n"


@pytest.mark.parametrize("next_call", ["optimizer.step()", "hvd.barrier()"])
def test_a_pass_through_sync_batch_norm_on_one_rank_alone_says_what_to_write(run, next_call):
    code, output = run(
        2,
        f"""
        import torch, horovod.torch as hvd
        hvd.init()
        model = hvd.SyncBatchNorm(2)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        loss = model(torch.randn(3, 2, requires_grad=True)).sum()
        if hvd.rank() == 0:
            loss.backward()
        {next_call}
        """,
    )
    assert code == 1 and "call (loss * 0).backward()" in output
