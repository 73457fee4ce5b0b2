"""The `horovod-checkpoint` command. It needs no framework, except to export format 1."""

import argparse
import importlib
import importlib.util
import signal
import sys
import time
from collections.abc import Sequence

from horovod._roundel import Checkpoints, StoredCheckpoint, write_safetensors
from horovod.common._decoder import deserialize
from horovod.common._encoder import serialize
from horovod.common._load_checkpoint import is_pickle_allowed, open_checkpoints
from horovod.common._serialization import TensorCodec

_ROW = "{:>12}  {:<20}  {:>6}  {:>5}  {:>10}  {:>10}"


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _list(checkpoints: Checkpoints, options: argparse.Namespace) -> int:
    entries = checkpoints.entries()
    print(_ROW.format("STEP", "WRITTEN", "FORMAT", "RANKS", "SIZE", "NEW"))
    for entry in reversed(entries):
        written = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.written))
        try:
            each = checkpoints.summarize(entry)
        except (ValueError, RuntimeError) as error:
            print(f"{entry.step:>12}  {written}  unusable: {error}")
            continue
        sizes = _size(each["bytes"]), _size(each["new_bytes"])
        print(_ROW.format(each["step"], written, each["format"], each["ranks"], *sizes))
    return 0


def _verify(checkpoints: Checkpoints, options: argparse.Namespace) -> int:
    code = 0
    for entry in reversed(checkpoints.entries()):
        try:
            checkpoints.verify(entry)
        except ValueError as error:
            # The run's writer may have pruned it meanwhile.
            if entry in checkpoints.entries():
                print(f"{entry.file} is damaged: {error}", flush=True)
                code = 1
        else:
            print(f"{entry.file} is sound", flush=True)
    return code


def _export(checkpoints: Checkpoints, options: argparse.Namespace) -> int:
    def rename(names: Sequence[str]) -> list[str | None]:
        if options.only is None:
            return [*names]
        prefix = f"{options.only}."
        renamed = [name.removeprefix(prefix) if f"{name}.".startswith(prefix) else None for name in names]
        if not any(renamed):
            present = sorted({name.partition(".")[0] for name in names})
            raise ValueError(f'The checkpoint has no tensor under "{options.only}". It has {present}.')
        return renamed

    step, damage, unwritten = checkpoints.export(
        options.output, rename, is_pickle_allowed(options.allow_pickle)
    )
    for sentence in damage:
        print(sentence, file=sys.stderr)
    if unwritten is not None:
        names, tensors = _tensors_of_format_1(unwritten)
        chosen = zip(rename(names), tensors, strict=True)
        write_safetensors(options.output, [(name, tensor) for name, tensor in chosen if name is not None])
    print(f"Wrote step {step} to {options.output}.")
    return 0


def _tensors_of_format_1(checkpoint: StoredCheckpoint) -> tuple[list[str], list[object]]:
    codec = TensorCodec()
    if importlib.util.find_spec("torch"):
        codec = importlib.import_module("horovod.torch.elastic._codec").TorchCodec(to_devices=False)
    tensors = serialize(deserialize(checkpoint, codec), codec).tensors
    return [name for name, _ in tensors], [tensor for _, tensor in tensors]


def _step(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is no step")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovod-checkpoint", description="List, verify and export the checkpoints of a run."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, run, summary in [
        ("list", _list, "show each checkpoint's step, age and size"),
        ("verify", _verify, "read every byte, and exit with 1 if a checkpoint is damaged"),
        ("export", _export, "write the latest sound checkpoint's tensors, whole, to one safetensors file"),
    ]:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument(
            "location", help="the path or URL of a run's folder, or of one checkpoint's manifest"
        )
        command.add_argument("--step", type=_step, help="take only the checkpoint of this step")
        command.set_defaults(run=run)
    export = commands.choices["export"]
    export.add_argument("output", help="the local file to write")
    export.add_argument(
        "--only", metavar="NAME", help="take the tensors of this value, such as model, without that prefix"
    )
    export.add_argument(
        "--allow-pickle",
        action="store_true",
        default=None,
        help="in format 1, load more than ordinary data, which can run any code",
    )
    return parser


def main() -> None:
    # Python's handler would run only once the native code has read a whole checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options = _parser().parse_args()
    try:
        sys.exit(options.run(open_checkpoints(options.location, options.step), options))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"horovod-checkpoint: {error}")


if __name__ == "__main__":
    main()
