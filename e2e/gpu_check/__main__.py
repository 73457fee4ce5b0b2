"""Check and benchmark Roundel on this machine's GPUs. It needs PyTorch, and the wheel in dist/."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import torch

BUDGET_SECONDS = 450
MOST_RANKS = 8
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
WITH_NCCL = {"ROUNDEL_REQUIRE_NCCL": "1"}
WITHOUT_NCCL = {"ROUNDEL_NCCL_LIBRARY": "left-out-on-purpose", "ROUNDEL_REQUIRE_NCCL": "0"}
EARLY = {"HOROVOD_ENABLE_ASYNC_COMPLETION": "1"}
# NCCL refuses two ranks on one GPU, except in these ways.
WAYS_TO_SHARE = {
    "NCCL, told that each rank is a host of its own": {"CHECK_OWN_HOST_ID": "1"},
    "NCCL with NCCL_MULTI_RANK_GPU_ENABLE": {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4"},
}


class Stages:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.failed: list[str] = []
        self._deadline = time.monotonic() + BUDGET_SECONDS

    def passes(self, stage: str, flags: str, seconds: float, variables: dict[str, str]) -> tuple[bool, str]:
        command = [
            sys.executable,
            "-m",
            "horovod.runner.launch",
            *flags.split(),
            sys.executable,
            "-m",
            "gpu_check.rank",
            stage,
        ]
        with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
            environment = self.environment | variables | {"CHECK_FOLDER": folder}
            with subprocess.Popen(command, env=environment, stdout=output, stderr=output) as launcher:
                try:
                    launcher.wait(max(0, min(seconds, self._deadline - time.monotonic())))
                except subprocess.TimeoutExpired:
                    # Its ranks die with it.
                    launcher.kill()
            output.seek(0)
            return launcher.returncode == 0, output.read() + (
                "Out of time.\n" if launcher.returncode < 0 else ""
            )

    def check(
        self, title: str, stage: str, flags: str, variables: dict[str, str], seconds: float = 60
    ) -> None:
        started = time.monotonic()
        passed, output = self.passes(stage, flags, seconds, variables)
        print(f"{'ok    ' if passed else 'FAILED'} {title} ({time.monotonic() - started:.0f} s)")
        results = (line.partition("RESULT ")[2] for line in output.splitlines(keepends=True))
        print("".join(results) if passed else output[-6000:], end="", flush=True)
        if not passed:
            self.failed.append(title)

    def way_to_share(self, ranks: int) -> dict[str, str]:
        for title, variables in WAYS_TO_SHARE.items():
            if self.passes("probe", f"-np {ranks}", 30, WITH_NCCL | variables)[0]:
                print(f"{ranks} ranks share GPUs through {title}.")
                return WITH_NCCL | variables
        print(f"NCCL cannot run {ranks} ranks here, so they go through host memory.")
        return WITHOUT_NCCL


def run_all(stages: Stages, gpus: int, rehearsal: bool) -> None:
    ranks = min(max(gpus, 2), MOST_RANKS)
    every, four = f"-np {ranks}", WITH_NCCL if gpus >= 4 else stages.way_to_share(4)
    usual = WITH_NCCL if gpus >= 2 else four if four is not WITHOUT_NCCL else stages.way_to_share(2)
    stages.check("collectives, streams and training", "correctness", every, usual)
    stages.check("the same through host memory", "correctness", "-np 2", WITHOUT_NCCL)
    if not rehearsal:
        stages.check("the same with early completion", "correctness", every, usual | EARLY)
    if usual is WITHOUT_NCCL:
        stages.check("the same through NCCL on one rank", "correctness", "-np 1", WITH_NCCL)
    if four is not WITHOUT_NCCL:
        hierarchical = four | {"HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}
        stages.check("hierarchical allreduce", "reductions", "-np 4 -H localhost:2,127.0.0.1:2", hierarchical)
    hosts = "localhost,127.0.0.1" + (",127.0.0.2" if four is not WITHOUT_NCCL else "")
    stages.check(
        "abort and recovery",
        "recovery",
        f"-np {hosts.count(',') + 1} --min-np 1 -H {hosts}",
        four if four is not WITHOUT_NCCL else usual,
    )
    if gpus < 2:
        print("The ranks take turns on one GPU, so the figures below mean little.")
    flags, variables = ("-np 1", WITH_NCCL) if usual is WITHOUT_NCCL else (every, usual)
    stages.check("benchmarks", "benchmarks", flags, variables, seconds=BUDGET_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python e2e/gpu_check", description=__doc__)
    parser.add_argument("--wheel", type=Path, help="if it is not in dist/")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, against the test doubles")
    options = parser.parse_args()
    gpus, e2e = 2 if options.rehearse else torch.cuda.device_count(), Path(__file__).resolve().parents[1]
    if gpus == 0:
        sys.exit("PyTorch finds no GPU.")
    wheel = options.wheel or next(e2e.parent.glob("dist/roundel-*.whl"), None)
    if wheel is None or not zipfile.is_zipfile(wheel):
        sys.exit("There is no wheel. Run `make wheel`, or pass --wheel.")
    with tempfile.TemporaryDirectory() as unpacked, zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
        paths = os.pathsep.join([unpacked, str(e2e), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {
            **ON_LOOPBACK,
            **os.environ,
            "PYTHONPATH": paths,
            "CHECK_REHEARSAL": str(int(options.rehearse)),
        }
        subprocess.run(
            [sys.executable, "-m", "horovod.runner.launch", "--check-build"], env=environment, check=True
        )
        print(
            f"\n{gpus} x {'a test double' if options.rehearse else torch.cuda.get_device_name()}", flush=True
        )
        stages = Stages(environment)
        run_all(stages, gpus, options.rehearse)
    if stages.failed:
        sys.exit(f"Failed: {'; '.join(stages.failed)}.")
    print("All checks passed.")


if __name__ == "__main__":
    main()
