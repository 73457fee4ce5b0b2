"""What a checkpoint holds, who can read it, and what it takes on trust."""

import argparse
import collections
import datetime
import io
import json
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import horovod.numpy
import horovod.torch as hvd
import numpy
import pytest
import safetensors.torch
import torch
from horovod.common._decoder import deserialize
from horovod.torch.elastic._codec import TorchCodec
from horovod.torch.elastic._snapshot import OffloadedTensor

STORED = Path(__file__).with_name("stored")

SAVER = """
    import runpy, sys, horovod.torch as hvd
    hvd.init()
    values = runpy.run_path(sys.argv[1])["ordinary_values"]()
    class State(hvd.elastic.TorchState):
        def export_commit(self):
            return super().export_commit() | values
    hvd.elastic.run(lambda state: None)(State())
"""

WITHOUT_FRAMEWORKS = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'torch', 'cloudpickle']))\n"


def given(**variables):
    defaults = {"ROUNDEL_CHECKPOINT": "saved", "ROUNDEL_RUN_ID": "one"}
    return {"env": os.environ | {name: str(value) for name, value in (defaults | variables).items()}}


def python(folder, source, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ended = subprocess.run(command, cwd=folder, **pipes, **given(**variables))
    return ended.returncode, ended.stdout


def command(folder, *arguments, before=WITHOUT_FRAMEWORKS):
    return python(folder, f"{before}from horovod.runner._checkpoint import main; main()", *arguments)


def describe(value):
    """Tells apart all that a checkpoint must keep."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return "sparse", describe(value.to_dense())
        raw = value.detach().contiguous().reshape(-1).view(torch.uint8).tolist()
        return (
            type(value),
            value.dtype,
            value.shape,
            value.numel() and value.stride(),
            value.requires_grad,
            raw,
        )
    if isinstance(value, numpy.ndarray | numpy.generic):
        return type(value), value.dtype, value.shape, value.flags.f_contiguous, value.tobytes()
    if isinstance(value, dict):
        extras = getattr(value, "_metadata", None), getattr(value, "default_factory", None)
        return type(value), [*map(describe, value.items())], extras
    if isinstance(value, list | tuple):
        return type(value), [*map(describe, value)]
    if isinstance(value, torch.Generator):
        return torch.rand(2, generator=value).tolist()
    if isinstance(value, random.Random | numpy.random.RandomState):
        return value.random()
    if isinstance(value, numpy.random.Generator):
        return value.random(), value.spawn(1)[0].random()
    return type(value), repr(value)


def plain_values():
    """Those that format 1 could hold without more than harmless names in its pickle."""
    return {
        "numbers": [
            2**70,
            -(2**63),
            1.0,
            -0.0,
            float("inf"),
            float("nan"),
            1 + 2j,
            True,
            None,
            range(1, 9, 2),
        ],
        "keys": {0: "a", "0": "b", (1, 2): "c", None: "d", "$float": "e"},
        "containers": [(1, [2]), {3}, frozenset("a"), collections.deque([1], 2), collections.Counter([3, 3])],
        "default": collections.defaultdict(list, a=[1]),
        "texts": ["é\ud800", "é\ud800" * 1000, b"\0", b"\1" * 1000, bytearray(b"a"), Path("a/b")],
        "long": [[*range(1000)], [0.5] * 1000, [2**63] * 300, [True] * 300, (1,) * 300],
        "options": argparse.Namespace(rate=0.1, since=datetime.datetime(2020, 1, 2)),
        "arrays": [
            numpy.arange(6.0).reshape(2, 3).T,
            numpy.zeros((0, 2), "int8"),
            numpy.array(3),
            numpy.array([1j]),
            numpy.array(["ab", "c"]),
        ],
        "scalars": [
            numpy.float32(0.1),
            numpy.int64(2),
            numpy.bool_(True),
            numpy.complex64(1j),
            numpy.dtype("f2"),
        ],
        "of torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")],
        "generators": [random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)],
    }


def ordinary_values():
    torch.manual_seed(0)
    shared = [torch.ones(2)]
    dtypes = torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.complex128
    return plain_values() | {
        "module": torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict(),
        "types": {str(dtype): torch.rand(3).to(dtype) for dtype in dtypes},
        "layouts": {
            "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "empty": torch.ones(2, 0, 3),
            "scalar": torch.tensor(2),
            "sparse": torch.eye(2).to_sparse(),
            "parameter": torch.nn.Parameter(torch.rand(2)),
        },
        "alike": {"a.b": torch.zeros(1), "a": {"b": torch.ones(1)}, "\ud800": torch.ones(2)},
        "odd arrays": [numpy.arange(3, dtype=">i4"), numpy.array(["2020"], "datetime64[D]")],
        "generator": torch.Generator().manual_seed(1),
        "stock": stock_state_dicts(),
        "twice": [shared, shared, shared[0]],
    }


def stock_state_dicts():
    states = {}
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and kind is not torch.optim.Optimizer:
            embedding = torch.nn.Embedding(2, 2, sparse=name == "SparseAdam")
            optimizer = kind(embedding.parameters(), lr=0.1)

            def loss(embedding=embedding):
                (value := embedding(torch.tensor([0])).square().sum()).backward()
                return value

            optimizer.step(loss)
            states[name] = optimizer.state_dict()
    kinds, optimizer = torch.optim.lr_scheduler, torch.optim.SGD([torch.ones(1)], 0.1, momentum=0.9)
    for scheduler in [
        kinds.LambdaLR(optimizer, lambda _: 1),
        kinds.MultiplicativeLR(optimizer, lambda _: 1),
        kinds.MultiStepLR(optimizer, [2, 2, 4]),
        kinds.ChainedScheduler([kinds.StepLR(optimizer, 2), kinds.ExponentialLR(optimizer, 0.9)]),
        kinds.SequentialLR(optimizer, [kinds.ConstantLR(optimizer), kinds.LinearLR(optimizer)], [2]),
        kinds.PolynomialLR(optimizer),
        kinds.CosineAnnealingLR(optimizer, 2),
        kinds.CosineAnnealingWarmRestarts(optimizer, 2),
        kinds.ReduceLROnPlateau(optimizer),
        kinds.CyclicLR(optimizer, 0.1, 0.2),
        kinds.OneCycleLR(optimizer, 0.1, 10),
        torch.optim.swa_utils.SWALR(optimizer, 0.1),
        torch.amp.GradScaler("cpu"),
    ]:
        states[type(scheduler).__name__] = scheduler.state_dict()
    return states


def read_with_safetensors_alone(manifest):
    """As docs/checkpoints.md shows it."""
    tensors = {}
    for name, entry in json.loads(manifest.read_text())["tensors"].items():
        with safetensors.safe_open(manifest.with_name(entry["parts"][0]["file"]), "pt") as file:
            tensors[name] = file.get_tensor(name)
    return tensors


def test_ordinary_values_come_back_exactly_and_need_no_pickle(tmp_path):
    code, output = python(tmp_path, SAVER, __file__)
    assert code == 0, output
    folder = tmp_path / "saved/one"
    loaded = hvd.elastic.load_checkpoint(folder, allow_pickle=False)
    for name, value in ordinary_values().items():
        assert describe(loaded[name]) == describe(value), name
    first, second, tensor = loaded["twice"]
    assert first is second and first[0] is tensor

    tensors = read_with_safetensors_alone(next(folder.glob("*.json")))
    assert tensors["layouts.channels_last"].equal(loaded["layouts"]["channels_last"])
    assert torch.view_as_complex(tensors["types.torch.complex128"]).equal(loaded["types"]["torch.complex128"])


def test_other_values_share_one_pickle_which_only_their_own_run_loads_unasked(tmp_path):
    source = """
        import fractions, numpy, os, horovod.numpy as hvd
        hvd.init()
        class Tracker:
            def __init__(self):
                self.history, self.weights = [], numpy.zeros(2)
        tracker, cycle, deep = Tracker(), [], []
        cycle += [cycle, tracker.weights]
        for _ in range(100):
            deep = [deep]
        values = {"tracker": tracker, "history": tracker.history, "weights": tracker.weights}

        @hvd.elastic.run
        def train(state):
            state.history.append(len(state.history))
            assert state.cycle[0] is state.cycle and state.cycle[1] is state.tracker.weights is state.weights
            print("history", state.tracker.history, "depth", str(state.deep).count("["))

        train(hvd.elastic.NumpyState(cycle=cycle, deep=deep, **values))
    """
    assert "history [0] depth 101" in python(tmp_path, source)[1]
    assert "history [0, 1] depth 101" in python(tmp_path, source)[1]
    heir = {"ROUNDEL_RUN_ID": "two", "ROUNDEL_RESUME_FROM": "one"}
    code, output = python(tmp_path, source, **heir)
    assert code == 1 and "holds a pickled" in output and "ROUNDEL_ALLOW_PICKLE=1" in output
    assert "history [0, 1, 2]" in python(tmp_path, source, **heir, ROUNDEL_ALLOW_PICKLE=1)[1]
    with pytest.raises(ValueError, match="holds a pickled"):
        horovod.numpy.elastic.load_checkpoint(tmp_path / "saved/one")
    assert horovod.numpy.elastic.load_checkpoint(tmp_path / "saved/one", allow_pickle=True)["history"] == [
        0,
        1,
    ]


def write_format_1(file, pickled):
    text = json.dumps({"step": 1, "trainingMilliseconds": 0, "ranks": 1, "parts": [len(pickled)]}).encode()
    header = b"ROUNDEL\0" + struct.pack("<II", 1, len(text)) + text
    file.write_bytes(b"".join(part + struct.pack("<I", zlib.crc32(part)) for part in (header, pickled)))
    return file


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_format_1_needs_permission_only_for_more_than_ordinary_data(tmp_path):
    file = write_format_1(tmp_path / "best.ckpt", pickle.dumps(plain_values(), 5))
    assert describe(hvd.elastic.load_checkpoint(file)) == describe(plain_values())

    trace = tmp_path / "ran"
    for pickled in [
        pickle.dumps(numpy.array([None]), 5),
        # Numbers that are flagged as pointers.
        pickle.dumps(Reduced(numpy.dtype, ("i8", False, True), (3, "<", None, None, None, -1, -1, 63)), 5),
        # Sets an attribute of a class.
        b"ccollections\nCounter\n(N(Vchanged\nI1\ndtb.",
        pickle.dumps({"value": Reduced(os.mkdir, (str(trace),))}, 5),
    ]:
        with pytest.raises(ValueError, match="holds a pickled"):
            hvd.elastic.load_checkpoint(write_format_1(file, pickled))
    assert not trace.exists()
    hvd.elastic.load_checkpoint(file, allow_pickle=True)
    assert trace.exists()


def test_a_tensor_that_the_first_release_pickled_in_host_memory_opens(tmp_path):
    """That release had another name for the class, and pickled it for tensors that it could not stream."""
    pickled = pickle.dumps({"value": OffloadedTensor(torch.ones(1), torch.device("cpu"))}, protocol=2)
    file = write_format_1(tmp_path / "old.ckpt", pickled.replace(b"OffloadedTensor", b"Parked"))
    assert hvd.elastic.load_checkpoint(file, allow_pickle=True)["value"].data.tolist() == [1]


@pytest.mark.parametrize(
    "state",
    [
        '{"a": ' + "[" * 500 + "]" * 500 + "}",
        "[" * 200_000 + "]" * 200_000,
        '{"a": {"$tuple": {"$range": [0, 1000000000000, 1]}}}',
        '{"a": {"$bytearray": 1000000000000}}',
        '{"a": {"$tensor": "absent"}}',
        '{"a": {"$torch.dtype": "load"}}',
        "[]",
    ],
    ids=lambda state: state[:30],
)
def test_a_forged_state_is_refused_at_once(state):
    checkpoint = argparse.Namespace(state=state, tensors=[], allows_pickle=False)
    with pytest.raises(ValueError, match="values cannot be read"):
        deserialize(checkpoint, TorchCodec(to_devices=False))


LORA = """
    import torch, horovod.torch as hvd
    hvd.init()
    torch.manual_seed(0)

    class Adapted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = torch.nn.Linear(512, 512).requires_grad_(False)
            self.down, self.up = torch.nn.Linear(512, 8, bias=False), torch.nn.Linear(8, 512, bias=False)
        def forward(self, inputs):
            return self.base(inputs) + self.up(self.down(inputs))

    model = torch.nn.Sequential(Adapted(), Adapted(), Adapted())
    model[2].base.weight = model[0].base.weight
    optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)

    @hvd.elastic.run
    def train(state):
        optimizer.zero_grad()
        model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
        state.commit()

    state = hvd.elastic.TorchState(model, optimizer)
    for _ in range(4):
        train(state)
    torch.save(model.state_dict(), "expected")
"""


def test_frozen_weights_are_written_once_and_other_tools_read_them(tmp_path):
    code, output = python(tmp_path, LORA, ROUNDEL_CHECKPOINT_KEEP=2)
    assert code == 0, output
    folder, expected = tmp_path / "saved/one", torch.load(tmp_path / "expected")
    # The adapters, and Adam's two moments of them.
    changed = 3 * sum(each.nbytes for name, each in expected.items() if "base" not in name)
    manifests = sorted(folder.glob("*.json"))
    assert [each.stem[-1] for each in manifests] == ["3", "4"]
    for manifest in manifests:
        assert (
            changed < sum(each.stat().st_size for each in folder.glob(f"{manifest.stem}.*")) <= 1.2 * changed
        )
    tensors = read_with_safetensors_alone(manifests[-1])
    assert all(tensors[f"model.{name}"].equal(each) for name, each in expected.items())
    arrays = horovod.numpy.elastic.load_checkpoint(folder)["model"]
    assert (arrays["2.base.weight"] == expected["2.base.weight"].numpy()).all()

    code, output = command(tmp_path, "list", folder)
    _, third, fourth = (line.split() for line in output.splitlines())
    assert (code, third[0], fourth[0], fourth[2:4], fourth[5], fourth[7]) == (
        0,
        "3",
        "4",
        ["2", "1"],
        "MiB",
        "KiB",
    )
    assert command(tmp_path, "export", folder, "out", "--only", "model") == (0, "Wrote step 4 to out.\n")
    assert describe(dict(sorted(safetensors.torch.load_file(tmp_path / "out").items()))) == describe(
        dict(sorted(expected.items()))
    )
    code, output = command(tmp_path, "export", manifests[0], "other", "--only", "mod")
    assert code == 1 and 'no tensor under "mod"' in output and not [*tmp_path.glob("other*")]

    assert command(tmp_path, "verify", folder)[0] == 0
    with max(folder.glob("*.rank-0.safetensors")).open("r+b") as file:
        file.seek(-100, io.SEEK_END)
        file.write(b"damage")
    code, output = command(tmp_path, "verify", folder)
    assert code == 1 and "3.json is sound" in output and "4.json is damaged: the checksum of" in output
    assert command(tmp_path, "export", folder, "out")[1].endswith("Wrote step 3 to out.\n")


def test_the_command_takes_format_1_and_names_a_wrong_place(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path / "old")
    assert command(tmp_path, "verify", "old") == (0, "step-000000000003.ckpt is sound\n")
    assert command(tmp_path, "export", "old", "out", "--only=model", before="")[0] == 0
    weight = hvd.elastic.load_checkpoint(tmp_path / "old")["model"]["0.weight"]
    assert safetensors.torch.load_file(tmp_path / "out")["0.weight"].equal(weight)
    code, output = command(tmp_path, "list", "absent")
    assert code == 1 and "absent has no checkpoint" in output and "Traceback" not in output
