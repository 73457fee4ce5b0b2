"""The newest PyTorch, with ONNX and JAX beside it."""

from pathlib import Path

import pytest

from harness.environments import RANK_SUITES, assert_suites_pass, run_in

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_suites_pass_with_many_more_random_loops(ranks, monkeypatch):
    monkeypatch.setenv("RANDOM_LOOPS", "600")
    # PyTorch 2.16 has no TorchScript.
    assert_suites_pass("newest", ranks, "-k", "not torchscript", *RANK_SUITES)


@pytest.mark.parametrize("dynamo", [True, False])
def test_sync_batch_norm_is_exported_to_onnx_as_a_batch_norm(dynamo, tmp_path):
    source = f"""
import onnx, torch, horovod.torch as hvd
from onnx.reference import ReferenceEvaluator
hvd.init()
model, inputs = torch.nn.Sequential(hvd.SyncBatchNorm(3), torch.nn.Tanh()), torch.randn(5, 3) + 3
model(inputs)
if hvd.rank() == 0:
    torch.onnx.export(model.eval(), (inputs,), "{tmp_path}/model.onnx", dynamo={dynamo}, input_names=["x"])
    exported = onnx.load("{tmp_path}/model.onnx")
    (served,) = ReferenceEvaluator(exported).run(None, dict(x=inputs.numpy()))
    torch.testing.assert_close(torch.from_numpy(served), model(inputs))
    print([node.op_type for node in exported.graph.node])
"""
    assert "BatchNormalization" in run_in("newest", 2, "-c", source)


def test_a_jax_array_is_never_changed():
    source = """
import jax.numpy as jnp, pytest, horovod.dlpack as hvd
hvd.init()
array = jnp.ones(2) * hvd.rank()
grouped, broadcast = lambda each: hvd.grouped_allreduce_([each]), lambda each: hvd.broadcast_(each, 1)
for call in [hvd.allreduce_, hvd.reducescatter_, grouped, broadcast]:
    with pytest.raises(TypeError, match="JAX arrays never change"):
        call(array)
print(hvd.allgather(array, jnp.empty).tolist(), array.tolist() == [hvd.rank()] * 2)
"""
    assert run_in("newest", 2, "-c", source).count("[0.0, 0.0, 1.0, 1.0] True") == 2


def test_compiled_autograd():
    assert_suites_pass("newest", 2, Path(__file__).with_name("ranks_compiled_autograd.py"))
