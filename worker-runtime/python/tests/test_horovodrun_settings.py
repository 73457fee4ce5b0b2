"""What horovodrun makes of its flags, files and variables."""

import os
import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("true", "--num-proc"),
        ("-np 2", "<COMMAND>"),
        ("-np 0 true", "1..=65535"),
        ("-np -1 true", "1..=65535"),
        ("-np 257 true", "than one host can run (256)"),
        ("-np two true", "invalid value 'two'"),
        ("-np 2 -H localhost:1 true", "Requested more processes (2)"),
        ("-np 1 -H localhost:1 --hostfile h true", "cannot be used with"),
        ("-np 1 --hostfile no-such-file true", "cannot read no-such-file"),
        ("-np 1 --gloo --mpi true", "cannot be used with"),
        ("-np 1 --cycle-time-ms -1 true", "not negative"),
        ("-np 1 --autotune-gaussian-process-noise 2 true", "from 0 to 1"),
        ("-np 1 --log-level LOUD true", "one of TRACE"),
        ("-np 1 --output-filename /dev/null/logs true", "cannot make the folder /dev/null/logs"),
        ("-np 2 no-such-program", 'cannot start "no-such-program": No such file'),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    result = subprocess.run(["horovodrun", *arguments.split()], capture_output=True, text=True)
    assert result.returncode != 0 and words in result.stderr


def test_arguments_reach_the_command_as_text():
    odd = ["$(echo no); *", "-np", "", "a b"]
    result = subprocess.run(
        ["horovodrun", "-np", "1", "printf", "<%s>", *odd], capture_output=True, text=True
    )
    assert re.findall("<(.*?)>", result.stdout)[1:] == odd


@pytest.mark.parametrize("hosts, name", [([], os.uname().nodename), (["-H", "127.0.0.2:1"], "127.0.0.2")])
def test_the_hostname_is_the_machines_unless_hosts_are_named(hosts, name):
    command = ["horovodrun", "-np", "1", *hosts, "printenv", "HOROVOD_HOSTNAME"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"[0]<stdout>:{name}\n"


def horovodrun(*arguments, **variables):
    command = ["horovodrun", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def variables_of(*flags, **variables):
    result = horovodrun("-np", "1", *flags, "env", **variables)
    assert result.returncode == 0, result.stderr
    return dict(re.findall(r"<stdout>:(\w+)=(.*)", result.stdout))


def test_each_of_horovods_flags_is_taken_and_sets_its_variable():
    expected = {
        "--fusion-threshold-mb 2": "HOROVOD_FUSION_THRESHOLD=2097152",
        "--cycle-time-ms=0.5": "HOROVOD_CYCLE_TIME=0.5",
        "--cache-cap 0": "HOROVOD_CACHE_CAPACITY=0",
        "--hierarchical-allreduce": "HOROVOD_HIERARCHICAL_ALLREDUCE=1",
        "--no-hierarchical-allgather": "HOROVOD_HIERARCHICAL_ALLGATHER=0",
        "--no-torus-allreduce --torus-allreduce": "HOROVOD_TORUS_ALLREDUCE=1",
        "--autotune": "HOROVOD_AUTOTUNE=1",
        "--autotune-log-file a.csv": "HOROVOD_AUTOTUNE_LOG=a.csv",
        "--autotune-warmup-samples 1": "HOROVOD_AUTOTUNE_WARMUP_SAMPLES=1",
        "--autotune-steps-per-sample 2": "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE=2",
        "--autotune-bayes-opt-max-samples 3": "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3",
        "--autotune-gaussian-process-noise 0.8": "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.8",
        "--timeline-filename t.json": "HOROVOD_TIMELINE=t.json",
        "--timeline-mark-cycles": "HOROVOD_TIMELINE_MARK_CYCLES=1",
        "--no-stall-check": "HOROVOD_STALL_CHECK_DISABLE=1",
        "--stall-check-warning-time-seconds 4": "HOROVOD_STALL_CHECK_TIME_SECONDS=4",
        "--stall-check-shutdown-time-seconds 5": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=5",
        "--mpi-threads-disable": "HOROVOD_MPI_THREADS_DISABLE=1",
        "--tcp": "NCCL_IB_DISABLE=1",
        "--num-nccl-streams 2": "HOROVOD_NUM_NCCL_STREAMS=2",
        "--thread-affinity 1": "HOROVOD_THREAD_AFFINITY=1",
        "--gloo-timeout-seconds 6": "HOROVOD_GLOO_TIMEOUT_SECONDS=6",
        "--log-level DEBUG": "HOROVOD_LOG_LEVEL=DEBUG",
        "--log-hide-timestamp": "HOROVOD_LOG_HIDE_TIME=1",
        "--network-interface lo": "HOROVOD_GLOO_IFACE=lo",
        "--network-interfaces ib0,ib1": "NCCL_SOCKET_IFNAME=lo,ib0,ib1",
    }
    others = ["--mpi", "--mpi-args", "-x A", "--binding-args=-bind-to none", "--disable-cache", "--verbose"]
    found = variables_of(*" ".join(expected).split(), *others)
    assert set(expected.values()) <= {f"{name}={value}" for name, value in found.items()}


@pytest.mark.parametrize(
    ("flags", "variables", "shown"),
    [
        ("", {}, ["is no setting"]),
        ("--verbose", {}, ["is no setting", "gets 1 of the processes"]),
        ("--log-level info", {}, ["is no setting", "gets 1 of the processes"]),
        ("", {"HOROVOD_LOG_LEVEL": "DEBUG"}, ["is no setting", "gets 1 of the processes", "Directive"]),
        ("--verbose --log-level FATAL", {"HOROVOD_LOG_LEVEL": "DEBUG"}, []),
        ("", {"HOROVOD_LOG_LEVEL": "LOUD"}, ["HOROVOD_LOG_LEVEL must be", "is no setting"]),
    ],
)
def test_the_log_level_applies_to_the_launcher_but_never_hides_why_it_failed(
    tmp_path, flags, variables, shown
):
    (tmp_path / "file").write_text("params: {cache: 1}")
    result = horovodrun("-np", "1", "--config-file", tmp_path / "file", *flags.split(), "false", **variables)
    events = ["HOROVOD_LOG_LEVEL must be", "is no setting", "gets 1 of the processes", "Directive"]
    assert [event for event in events if event in result.stderr] == shown
    assert result.returncode == 1 and "Rank 0 failed first" in result.stderr


def test_flags_win_over_a_config_file_and_that_over_the_environment(tmp_path):
    config = tmp_path / "config.yaml"
    text = "controller: gloo\nparams:\n  fusion_threshold_mb: 1 # small\n\tcache_capacity: 7\n\nautotune:\n"
    config.write_text(f"{text}stall_check: {{enabled: no}}\n", encoding="utf-8-sig", newline="\r\n")
    found = variables_of("--config-file", config, "--cache-capacity", "8", HOROVOD_FUSION_THRESHOLD="3")
    names = "FUSION_THRESHOLD", "CACHE_CAPACITY", "STALL_CHECK_DISABLE"
    assert [found[f"HOROVOD_{name}"] for name in names] == ["1048576", "8", "1"]


@pytest.mark.parametrize(
    ("flag", "text", "words"),
    [
        ("-hostfile", "localhost slots=1\n\nlocalhost slots=two", 'line 3: "localhost slots=two" is not'),
        ("--config-file", "params: {cache_capacity: -1}", "params.cache_capacity is -1: expected a whole"),
        ("--config-file", "params:\n  a: [", "line 2"),
        ("--config-file", "params: {cache: 1}", "params.cache in the config file is no setting"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, flag, text, words):
    (tmp_path / "file").write_text(text)
    assert words in horovodrun("-np", "1", flag, tmp_path / "file", "true").stderr


@pytest.mark.parametrize(("flag", "limit"), [("--hostfile", 4), ("--config-file", 1)])
def test_a_file_is_read_only_up_to_a_limit(tmp_path, flag, limit):
    file = tmp_path / "file"
    file.write_text(("localhost" if flag == "--hostfile" else "params:").ljust(limit << 20))
    assert horovodrun("-np", "1", flag, file, "true").returncode == 0
    os.truncate(file, 3 << 30)
    for path in [file, "/dev/zero"]:
        result = horovodrun("-np", "1", flag, path, "true")
        assert result.returncode != 0 and f"{path} is over the limit of {limit} MiB" in result.stderr


def test_a_discovery_script_may_not_print_for_ever():
    assert (
        "over the limit of 4 MiB" in horovodrun("-np", "1", "--host-discovery-script", "yes", "true").stderr
    )


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 99 + "]" * 99,
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
        f"a: &a {'x' * 500_000}\nb: [*a, *a]",
    ],
    ids=["nesting", "aliases", "long aliases"],
)
def test_a_config_file_may_not_grow_without_bound(tmp_path, text):
    (tmp_path / "file").write_text(text)
    result = horovodrun("-np", "1", "--config-file", tmp_path / "file", "true")
    assert result.returncode == 2 and "is over a limit" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_ranks_fill_the_hosts_of_a_file_in_order(tmp_path, encoding):
    text = "# rack 1\n127.0.0.2\tslots=2\n\nlocalhost slots=4  # spare\n"
    (tmp_path / "hosts").write_text(text, encoding=encoding, newline="\r\n")
    result = horovodrun("-np", "3", "--hostfile", tmp_path / "hosts", "printenv", "HOROVOD_HOSTNAME")
    assert re.findall(":(.*)", "\n".join(sorted(result.stdout.split()))) == ["127.0.0.2"] * 2 + ["localhost"]


def test_output_is_also_kept_in_a_file_for_each_rank_and_may_have_the_time(tmp_path):
    for _ in range(2):
        flags = "-np", "11", "-prefix-timestamp", "--output-filename", tmp_path
        result = horovodrun(*flags, "sh", "-c", "echo out; echo err $RANK >&2")
    line = (tmp_path / "rank.03/stderr").read_text()
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[3\]<stderr>:err 3\n", line)
    assert line in result.stderr and (tmp_path / "rank.10/stdout").read_text().endswith(":out\n")


def test_the_limit_on_processes_is_for_each_host():
    result = horovodrun("-np", "260", "-H", "localhost:256,127.0.0.1:4", "printenv", "WORLD_SIZE")
    assert result.stdout.count(":260\n") == 260


def test_the_report_of_the_build_has_horovods_headings():
    report = horovodrun("--verbose", "-cb").stdout
    assert re.search(r"Available Frameworks:\s+\[.\] TensorFlow\s+\[X\] PyTorch\s+\[.\] MXNet", report)
    assert re.search(r"Available Controllers:\s+\[X\] MPI\s+\[X\] Gloo", report)
    assert re.search(r"\[ \] DDL\s+\[ \] CCL\s+\[X\] MPI\s+\[X\] Gloo", report)


def test_the_report_of_the_build_shows_what_is_missing_or_broken(tmp_path):
    for name in ["torch", "tensorflow"]:
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('built for another NumPy')")
    (tmp_path / "mxnet").mkdir()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    report = horovodrun("-cb", PYTHONPATH=path, ROUNDEL_MPI_LIBRARY=str(tmp_path / "absent.so")).stdout
    assert re.search(
        r"\[ \] PyTorch: it is installed, but .* built for another NumPy\n +\[ \] MXNet\n", report
    )
    assert report.count("[ ] MPI") == 2


def test_the_engines_boolean_variables_read_words_and_refuse_the_rest(run):
    source = """
        import os, pytest, horovod.numpy as hvd
        for name in (
            "ROUNDEL_SHARED_MEMORY ROUNDEL_REQUIRE_NCCL HOROVOD_HIERARCHICAL_ALLREDUCE "
            "HOROVOD_ENABLE_ASYNC_COMPLETION HOROVOD_TIMELINE_MARK_CYCLES HOROVOD_STALL_CHECK_DISABLE"
        ).split():
            os.environ[name] = "2"
            with pytest.raises(ValueError, match=f"{name} must be 1, true, yes or on"):
                hvd.init()
            os.environ[name] = "False"
        # The ranks refuse to start unless they read the same value here.
        for spellings in [["1", "TRUE", "Yes", "on"], ["0", "", "NO", "Off"]]:
            os.environ["HOROVOD_HIERARCHICAL_ALLREDUCE"] = spellings[int(os.environ["HOROVOD_RANK"])]
            hvd.init()
            hvd.barrier()
            hvd.shutdown()
    """
    assert run(4, source) == (0, "")


def test_a_script_for_torch_distributed_runs_and_the_users_master_port_is_kept():
    source = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print(d.get_rank())"
    flags = "-np", "2", "-H", "localhost,127.0.0.1"
    result = horovodrun(
        *flags,
        sys.executable,
        "-c",
        f"{source}; d.destroy_process_group()",
        RANK="9",
    )
    assert sorted(result.stdout.split()) == ["[0]<stdout>:0", "[1]<stdout>:1"], result.stderr
    assert variables_of(MASTER_PORT="29500")["MASTER_PORT"] == "29500"


@pytest.mark.parametrize(("size", "lines"), [(2, 2), (1, 3)])
def test_in_a_job_it_starts_no_process_unless_the_job_has_one_rank(size, lines):
    """The outer horovodrun, with a job's UID, is a test double for a pod's agent."""
    inner = "horovodrun", "-np", "3", "--timeline-filename", "t.json", "printenv", "HOROVOD_TIMELINE"
    result = horovodrun("-np", size, *inner, ROUNDEL_JOB_UID="double")
    assert (result.stdout.count(":t.json\n"), result.stderr.count("-np 3 is ignored")) == (lines, size - 1)


@pytest.mark.parametrize(("elastic", "lines"), [("off", 2), ("True", 1), ("maybe", 0)])
def test_in_a_job_it_reads_whether_that_is_elastic_as_a_boolean(elastic, lines):
    inner = "env", f"HOROVOD_ELASTIC={elastic}", "horovodrun", "-np", "2", "echo", "up"
    result = horovodrun("-np", "1", *inner, ROUNDEL_JOB_UID="double")
    assert (result.stdout.count(":up\n"), "HOROVOD_ELASTIC must be" in result.stderr) == (lines, not lines)
