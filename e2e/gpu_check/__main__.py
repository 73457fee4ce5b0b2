"""Check and benchmark Roundel on this machine's GPUs. It needs PyTorch, and the wheel in dist/."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

E2E = Path(__file__).resolve().parents[1]
sys.path[0] = str(E2E)

from gpu_check.launcher import Launcher  # noqa: E402
from gpu_check.stages import STAGES, Check  # noqa: E402

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python e2e/gpu_check", description=__doc__)
    parser.add_argument("--wheel", type=Path, help="if it is not in dist/")
    parser.add_argument("--stage", action="append", choices=STAGES, help="only this one; may be repeated")
    parser.add_argument("--logs", type=Path, help="the folder for each stage's output (default: a new one)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, against the test doubles")
    return parser.parse_args()


def conclude(check: Check, left_out: list[str], needs_nccl: bool) -> None:
    gaps = [*check.not_covered, *(f"the stage {name}" for name in left_out)]
    print("Not covered:", *(f"\n  - {gap}" for gap in dict.fromkeys(gaps)), sep="", flush=True)
    if check.failed:
        sys.exit(f"Failed: {', '.join(check.failed)}.")
    if needs_nccl and not check.has_used_nccl:
        sys.exit("Nothing failed, but NCCL never connected two ranks, so the check has not passed.")
    print("All checks passed.")


def main() -> None:
    options = parse_options()
    gpus = 2 if options.rehearse else torch.cuda.device_count()
    if gpus == 0:
        sys.exit("PyTorch finds no GPU.")
    wheel = options.wheel or next(E2E.parent.glob("dist/roundel-*.whl"), None)
    if wheel is None or not zipfile.is_zipfile(wheel):
        sys.exit("There is no wheel. Run `make wheel`, or pass --wheel.")
    logs = options.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    chosen = options.stage or [*STAGES]
    with tempfile.TemporaryDirectory() as unpacked, zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
        paths = os.pathsep.join([unpacked, str(E2E), *filter(None, [os.environ.get("PYTHONPATH")])])
        own = {"PYTHONPATH": paths, "CHECK_REHEARSAL": str(int(options.rehearse))}
        environment = {**ON_LOOPBACK, **os.environ, **own}
        subprocess.run([sys.executable, "-m", "horovod.runner.launch", "-cb"], env=environment, check=True)
        kind = "a test double" if options.rehearse else torch.cuda.get_device_name()
        print(f"\n{gpus} x {kind}. The logs go to {logs}", flush=True)
        check = Check(Launcher(environment, logs), gpus)
        for name in chosen:
            STAGES[name](check)
    conclude(check, [name for name in STAGES if name not in chosen], needs_nccl=chosen != ["host-memory"])


if __name__ == "__main__":
    main()
