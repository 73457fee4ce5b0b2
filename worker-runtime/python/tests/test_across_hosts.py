"""Launches on three network namespaces, with a real sshd on two of them."""

import json
import os
import re
import subprocess
import sys

import pytest

from harness.cluster import eventually
from harness.launchers import MPICH, OPEN_MPI_ANYWHERE, REPORT, reports, srun_double
from harness.network import network

IN_BLOCKS = [[0, 3, 0, 2, 0, 2], [1, 3, 1, 2, 0, 1], [2, 3, 0, 1, 1, 2]]
ROUND_ROBIN = [[0, 3, 0, 2, 0, 2], [1, 3, 0, 1, 1, 2], [2, 3, 1, 2, 0, 1]]
PYTHON = [sys.executable, "-c"]
SLEEPERS = "sleep 601 & echo up; wait"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with network(tmp_path_factory.mktemp("hosts"), ["node1", "node2", "node3"]) as hosts:
        for host in hosts.addresses:
            # As Docker leaves it: the first interface has the same address everywhere, and leads nowhere.
            hosts.shell(
                host, "ip link add docker0 index 50 up type bridge; ip address add 172.17.0.1/16 dev docker0"
            )
        hosts.start_sshd("node2")
        hosts.start_sshd("node3")
        with (hosts.folder / ".ssh/config").open("a") as config:
            config.write("Host Alias\nHostName node2\n")
        yield hosts


@pytest.fixture
def start(hosts):
    started = []

    def start(*command, host="node1", cwd=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
        started.append(subprocess.Popen(hosts.command(host, *command, cwd=cwd), text=True, **pipes))
        return started[-1]

    yield start
    if any(process.poll() is None for process in started):
        send(hosts, "KILL", "bin/horovodrun")


def finish(process):
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


def until(process, pattern):
    seen = ""
    while not re.search(pattern, seen):
        line = process.stdout.readline()
        assert line, seen
        seen += line


def send(hosts, signal, words):
    """Signals the processes in the test's namespace that have these words on their command line."""
    pids = [str(pid) for pid, line in hosts.processes().items() if words in line]
    hosts.shell(None, f"kill -s {signal} {' '.join(pids)}")


def wait_until_no_process_is_left(hosts):
    def left():
        lines = hosts.processes().values()
        return [line for line in lines if re.search("sleep 601|roundel-reaper|horovod|^ssh ", line)]

    eventually("all processes to end", lambda: not left(), seconds=30)


@pytest.mark.parametrize(
    "flags",
    ["-H node1:2,node2:1", "-H localhost:2,Alias:8", "-H node2:2,node3:1 --network-interface ib0,eth0"],
)
def test_horovodrun_reaches_other_hosts_through_ssh(start, flags):
    code, output = finish(start("horovodrun", "-np", "3", *flags.split(), *PYTHON, REPORT))
    assert (code, reports(output), output.count("\n")) == (0, IN_BLOCKS, 3), output


def test_the_log_level_applies_to_the_agents_on_other_hosts(start):
    code, output = finish(start("horovodrun", "-np", "1", "-H", "node2", "--log-level", "INFO", "true"))
    assert code == 0 and re.search(r"\[node2\]<ssh>:.*starting rank 0 of 1", output), output


def test_the_folder_the_variables_and_the_arguments_arrive_as_text(hosts, start, tmp_path):
    odd = ["$(touch made); `touch made` '\"\\ *\n!", "", "-np"]
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes((hosts.folder / ".ssh/id_ed25519").read_bytes())
    hosts.start_sshd("node2", 2222)
    kept_here = ["OLDPWD=/", "CUDA_VISIBLE_DEVICES=1", "HOROVOD_SECRET_KEY=k", "BASH_FUNC_f%%=() { :; }"]
    source = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))"
    flags = "-np 1 -H node2 -p 2222 -i key --timeline-filename t.json --output-filename logs"
    code, output = finish(
        start(
            "env",
            f"ODD={odd[0]}",
            *kept_here,
            "horovodrun",
            *flags.split(),
            *PYTHON,
            source,
            *odd,
            cwd=folder,
        )
    )
    assert code == 0 and (folder / "logs/rank.0/stdout").read_text() == output, output
    cwd, arguments, variables = json.loads(output.removeprefix("[0]<stdout>:"))
    assert (cwd, arguments, variables["ODD"]) == (str(folder), odd, odd[0])
    assert [variables[name] for name in ("HOROVOD_TIMELINE", "NCCL_SOCKET_IFNAME", "MASTER_ADDR")] == [
        "t.json",
        "=eth0",
        hosts.addresses["node2"],
    ]
    assert not {f"{name}={value}" for name, value in variables.items()} & {*kept_here}


@pytest.mark.parametrize("signal", ["INT", "TERM", "KILL"])
def test_a_signal_leaves_no_process_on_any_host_and_no_variable_is_on_a_command_line(hosts, start, signal):
    launcher = start("env", "TOKEN=hush", "horovodrun", "-np", "2", "-H", "node1,node2", "sh", "-c", SLEEPERS)
    until(launcher, r"(?s)up.*up")
    assert not any("hush" in line for line in hosts.processes().values())
    send(hosts, signal, "bin/horovodrun")
    assert finish(launcher)[0] != 0
    wait_until_no_process_is_left(hosts)


def test_a_lost_host_ends_a_job_that_is_not_elastic(hosts, start):
    launcher = start("horovodrun", "-np", "2", "-H", "node1,node2", "sh", "-c", SLEEPERS)
    until(launcher, r"(?s)up.*up")
    send(hosts, "KILL", "BatchMode")
    code, output = finish(launcher)
    assert code == 1 and "lost node2: ssh ended with" in output, output
    wait_until_no_process_is_left(hosts)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            "-H node1,nowhere true",
            "cannot start on nowhere: ssh ended with exit status: 255: ssh: Could not resolve",
        ),
        ("-H node2:2 -p 9 true", "Connection refused"),
        ("-H node2:2 -p 9 --min-np 1 true", "cannot start on node2"),
        ("-H node2:2 --network-interface ib0 true", 'no network interface "ib0"'),
        ("-H node2:2 --start-timeout 0 true", "did not answer within 0 s"),
        ("-H node2:2 false", "failed first: it exited with code 1"),
    ],
)
def test_a_host_that_does_not_work_is_named(start, flags, words):
    code, output = finish(start("horovodrun", "-np", "2", *flags.split()))
    assert code == 1 and words in output, output


def test_an_elastic_job_takes_on_other_hosts_and_outlives_one(hosts, start, tmp_path):
    source = """if True:
        import os, time, horovod.numpy as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print("size", hvd.size(), "from step", state.step)
            while not hvd.broadcast_object(os.path.exists("finish")):
                state.step += 1
                state.commit()
                time.sleep(0.05)

        train(hvd.elastic.NumpyState(step=0))
    """
    (tmp_path / "hosts").write_text("localhost\n")
    launcher = start(
        "horovodrun", "-np", "1", "--host-discovery-script", "cat hosts", *PYTHON, source, cwd=tmp_path
    )
    until(launcher, "size 1 from step 0")
    with (tmp_path / "hosts").open("a") as available:
        available.write("node2\n")
    until(launcher, r"\[1\]<stdout>:size 2 from step [1-9]")
    send(hosts, "KILL", "BatchMode")
    until(launcher, r"(?s)(?=.*going on without node2).*size 1 from step [1-9]")
    (tmp_path / "finish").touch()
    assert finish(launcher)[0] == 0
    wait_until_no_process_is_left(hosts)


def test_a_function_runs_on_other_hosts(start):
    source = (
        "import horovod, socket; print(horovod.run(socket.gethostname, num_proc=2, hosts='node2:1,node1:1'))"
    )
    assert finish(start(*PYTHON, source)) == (0, "['node2', 'node1']\n")


@pytest.mark.parametrize(
    "mpirun",
    [
        [
            *OPEN_MPI_ANYWHERE,
            *["--map-by", "node", "-H", "node1:2,node2:2", "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"],
            *["--mca", "btl_tcp_if_include", "eth0", "--mca", "oob_tcp_if_include", "eth0"],
        ],
        ["env", "UCX_NET_DEVICES=eth0", "UCX_TLS=tcp,self", MPICH[-1], "-hosts", "node1,node2", "-ppn", "1"],
    ],
    ids=["Open MPI", "MPICH"],
)
def test_mpirun_may_deal_ranks_round_robin(start, mpirun):
    code, output = finish(start(*mpirun, "-np", "3", *PYTHON, REPORT))
    assert (code, reports(output)) == (0, ROUND_ROBIN), output


def test_slurm_may_deal_tasks_round_robin(start):
    tasks = [
        start(*srun_double(rank, 3, "node[2-3]", "2,1"), *PYTHON, REPORT, host=host)
        for rank, host in enumerate(["node2", "node3", "node2"])
    ]
    output = "".join(finish(task)[1] for task in tasks)
    assert reports(output) == ROUND_ROBIN, output


def test_torchs_variables_suffice_without_torchrun(start):
    job = ["env", "WORLD_SIZE=3", "MASTER_ADDR=node1", f"MASTER_PORT={os.getpid() % 60000}"]
    tasks = [start(*job, f"RANK={rank}", *PYTHON, REPORT, host=f"node{rank // 2 + 1}") for rank in range(3)]
    output = "".join(finish(task)[1] for task in tasks)
    assert reports(output) == IN_BLOCKS, output
