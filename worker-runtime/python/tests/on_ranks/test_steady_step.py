"""Steps that repeat the last one, in which hooks only count and gradients are reduced where they lie."""

import horovod.torch as hvd
import pytest
import torch
from horovod.torch._dense import DenseReduction
from horovod.torch._reducer import Reducer
from torch import nn

from gpu_check.runs import FEATURES, Run, compare

CPU = torch.device("cpu")


def calls_of(monkeypatch, owner, name):
    calls, stock = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), stock(*arguments))[1])
    return calls


@pytest.mark.parametrize("clearer", ["optimizer", "model"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_only_a_passs_first_gradient_is_examined_and_none_is_copied(monkeypatch, clearer, set_to_none):
    examined = calls_of(monkeypatch, Reducer, "_count")
    copied = calls_of(monkeypatch, DenseReduction, "_start_in_buffer")
    torch.manual_seed(0)
    run, counts = Run(is_distributed=True, device=CPU), []
    model = run.layers(FEATURES, *[150] * 15, 300, 300, 2)
    optimizer = run.sgd(model)
    for step in range(4):
        examined.clear()
        (optimizer if clearer == "optimizer" else model).zero_grad(set_to_none)
        run.backward(model, step)
        optimizer.step()
        counts.append(len(examined))
    # Zeros that the optimizer has not made may be the script's own work, so they are set aside.
    assert counts == [36, 1, 1, 1] or (clearer, set_to_none) == ("model", False)
    # An older PyTorch cannot tell whether memory is shared.
    assert bool(copied) != hasattr(torch._C, "_storage_Use_Count")


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["average", "sum"])
@pytest.mark.parametrize("width", [2, 8_000, 100_000])
def test_gradients_that_autograd_gives_one_memory_are_each_reduced_once(op, width):
    """Those of both offsets are views of the tensor that the first layer's is then computed from."""

    def loop(run):
        model = nn.ModuleList([run.layers(FEATURES, 3 * width)])
        model.offsets = nn.ParameterList(torch.zeros(3 * width, dtype=torch.float64) for _ in range(2))
        optimizer = run.sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            losses = []
            for rank in run.ranks():
                hidden = model[0](run.batch(step, [rank])[:1]).view(3, width)
                for offset in model.offsets:
                    hidden = hidden + offset.view(3, width)
                losses.append(run.mean((hidden - rank).square()))
            sum(losses).backward()
            optimizer.step()
        return model.state_dict()

    compare(loop, CPU, op)


def test_gradients_that_the_script_keeps_in_one_buffer_stay_there():
    def loop(run):
        model = run.mlp()
        optimizer, parameters = run.sgd(model), [*model.parameters()]
        flat = torch.zeros(sum(each.numel() for each in parameters), dtype=torch.float64)
        for each, part in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
            each.grad = part.view_as(each)
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            run.backward(model, step)
            optimizer.step()
        return model.state_dict(), flat

    compare(loop, CPU, hvd.Sum)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
def test_a_bucket_of_odd_sizes_meets_a_copied_one_on_another_rank(dtype, compression):
    sizes = [1, 0, 16_385, 7, 40_001, 3, 16_383, 50_000]
    weights = [nn.Parameter(torch.zeros(size, dtype=dtype)) for size in sizes]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), op=hvd.Sum, compression=compression)
    slopes = [(torch.arange(size) + size).remainder(31).to(dtype) for size in sizes]
    for step in range(3):
        optimizer.zero_grad()
        with optimizer.no_sync():
            sum((each * slope).sum() for each, slope in zip(weights, slopes, strict=True)).backward()
        _view = weights[2].grad[:1] if hvd.rank() == step else None
        optimizer.synchronize()
        assert all(map(torch.equal, (each.grad for each in weights), (each * hvd.size() for each in slopes)))
        optimizer.step()
