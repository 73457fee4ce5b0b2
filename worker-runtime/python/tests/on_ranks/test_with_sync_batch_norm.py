import io
import subprocess
import sys

import horovod.torch as hvd
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}])
def test_sync_batch_norm_on_uneven_batches_is_batch_norm_on_the_whole(options):
    rows = [2 * rank for rank in range(hvd.size())]
    whole, upstream = torch.randn(2, sum(rows), 3, 4, generator=torch.Generator().manual_seed(0)) + 100
    own = whole.split(rows)[hvd.rank()].clone().requires_grad_()
    whole.requires_grad_()
    synced, plain = hvd.SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options)
    for training in [True, True, False]:
        ours, theirs = synced.train(training)(own), plain.train(training)(whole)
        ours.backward(upstream.split(rows)[hvd.rank()] - 100)
        theirs.backward(upstream - 100)
        for mine, everyone in [(ours, theirs), (own.grad, whole.grad)]:
            torch.testing.assert_close(mine, everyone.split(rows)[hvd.rank()], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(synced.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad, atol=1e-2, rtol=1e-3)
    with pytest.raises(ValueError, match="2 dimensions"):
        synced(torch.ones(3))


def network(norm, **options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), norm(3, **options), norm(3, **options))


def reloaded(save, load):
    def export(model, inputs):
        file = io.BytesIO()
        save(model, inputs, file)
        file.seek(0)
        return load(file)

    return export


def load_torchscript(file):
    return torch.jit.load(file)


EXPORTS = {
    "pickle": reloaded(
        lambda model, _, file: torch.save(model, file), lambda file: torch.load(file, weights_only=False)
    ),
    "torchscript": reloaded(
        lambda model, _, file: torch.jit.save(torch.jit.script(model), file), load_torchscript
    ),
    "torchscript_trace": reloaded(
        lambda model, inputs, file: torch.jit.save(torch.jit.trace(model, inputs), file), load_torchscript
    ),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "export": lambda model, inputs: torch.export.export(model, (inputs,)).module(),
    "compile": lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("way", EXPORTS)
def test_one_rank_alone_can_export_and_serve_it(way):
    model, plain, inputs = network(hvd.SyncBatchNorm), network(nn.BatchNorm1d), torch.randn(5, 3)
    model(inputs + hvd.rank())
    plain.load_state_dict(model.state_dict())
    if hvd.rank() == 0:
        torch.testing.assert_close(EXPORTS[way](model.eval(), inputs)(inputs * 2), plain.eval()(inputs * 2))


def test_a_symbolic_trace_for_training_stays_synchronized():
    model, inputs = network(hvd.SyncBatchNorm), torch.randn(5, 3) + hvd.rank()
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(inputs), model(inputs))
    assert model[1].num_batches_tracked == 2


def test_torchscript_is_refused_for_training():
    model, inputs = network(hvd.SyncBatchNorm), torch.randn(5, 3)
    with pytest.raises(RuntimeError, match=r"Call model.eval\(\) first"):
        torch.jit.trace(model, inputs)
    with pytest.raises(torch.jit.Error, match="_with_batch_statistics"):
        torch.jit.script(model)(inputs)


def test_a_process_that_never_called_init_has_an_ordinary_layer():
    source = """
import torch, horovod.torch as hvd
for options in [{}, {"track_running_stats": False}, {"momentum": None}]:
    ours, theirs = hvd.SyncBatchNorm(3, **options), torch.nn.BatchNorm1d(3, **options)
    inputs = torch.randn(5, 3)
    for training in [True, True, False]:
        torch.testing.assert_close(ours.train(training)(inputs), theirs.train(training)(inputs))
"""
    if hvd.rank() == 0:
        subprocess.run([sys.executable, "-c", source], check=True)
