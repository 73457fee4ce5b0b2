import copy
import pickle

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from gpu_check.runs import FEATURES, Run

LOSSY = [hvd.Compression.int8, hvd.Compression.low_rank(2)]
each_compressor = pytest.mark.parametrize("compression", LOSSY, ids=str)
SHAPES = [(40, 30), (700,), (16, 3, 3, 3), (), (0, 2), (3, 2)]


def slopes(rank, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in SHAPES]


class Slide:
    """Each rank's gradient is constant, so the weights add up all that has arrived."""

    def __init__(self, compression, op=hvd.Sum, dtype=torch.float32):
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in SHAPES)
        sgd = torch.optim.SGD(self.weights.parameters(), 1)
        self.optimizer = hvd.DistributedOptimizer(sgd, compression=compression, op=op)
        self.slopes = slopes(hvd.rank(), dtype)

    def backward(self, factor=1.0, count=None):
        self.optimizer.zero_grad()
        pairs = [*zip(self.weights, self.slopes, strict=True)][:count]
        sum((each * slope * factor).sum().real for each, slope in pairs).backward()

    def steps(self, count, factor=1.0):
        for _ in range(count):
            self.backward(factor)
            self.optimizer.step()
        return copy.deepcopy([each.detach() for each in self.weights])


def total(times, dtype=torch.float32):
    return [
        -times * sum(each).conj()
        for each in zip(*(slopes(rank, dtype) for rank in range(hvd.size())), strict=True)
    ]


@each_compressor
@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_what_a_step_loses_arrives_later(compression, op, dtype):
    slide, share = Slide(compression, op, dtype), 1 if op == hvd.Sum else 1 / hvd.size()
    assert (slide.steps(1)[0] - total(share, dtype)[0]).abs().max() > 1e-3
    found = slide.steps(60, factor=0)
    torch.testing.assert_close(found, total(share, dtype), atol=1e-4, rtol=1e-4)
    assert all(torch.equal(hvd.broadcast(each, 0), each) for each in found)


@each_compressor
def test_a_pass_that_leaves_a_parameter_out_keeps_its_residual(compression):
    slide = Slide(compression)
    slide.steps(1)
    for count in [1, 1, 1 + 2 * hvd.rank()]:
        slide.backward(0, count)
        slide.optimizer.step()
    torch.testing.assert_close(slide.steps(60, factor=0), total(1), atol=1e-4, rtol=1e-4)


@each_compressor
def test_a_rollback_takes_the_residual_back(compression):
    calm, disturbed = Slide(compression), Slide(compression)
    state = hvd.elastic.TorchState(disturbed.weights, disturbed.optimizer)
    for steps in 0, 3:
        disturbed.steps(steps)
        state.commit()
        disturbed.steps(2, factor=5)
        state.restore()
    assert all(map(torch.equal, disturbed.steps(3), calm.steps(6)))


@each_compressor
def test_an_overflow_on_one_rank_reaches_all_and_spoils_no_later_step(compression):
    slide = Slide(compression)
    slide.backward(float("inf") if hvd.rank() == 1 else 1)
    assert not any(each.grad.isfinite().all() for each in slide.weights if each.numel())
    assert all(each.isfinite().all() for each in slide.steps(2))


@each_compressor
def test_a_model_learns_as_well_as_without_it_and_draws_the_same_numbers(compression):
    def trained(compression):
        torch.manual_seed(0)
        run = Run(is_distributed=True, device=torch.device("cpu"))
        model = run.layers(FEATURES, 64, 64, 1)
        model, optimizer = pickle.loads(pickle.dumps((model, run.sgd(model, compression=compression))))
        assert optimizer._wrapping.config.compression == compression
        for step in range(150):
            optimizer.zero_grad()
            run.backward(model, step)
            optimizer.step()
        return sum(run.loss(model, 1000 + each).item() for each in range(50)), torch.rand(1)

    (loss, drawn), (exact_loss, exact_drawn) = trained(compression), trained(hvd.Compression.none)
    assert loss < 1.5 * exact_loss and drawn == exact_drawn


def test_a_wrong_use_is_named():
    for rank in 0, 1.5, True:
        with pytest.raises(ValueError, match="integer of at least 1"):
            hvd.Compression.low_rank(rank)
    with pytest.raises(ValueError, match=r"as in Compression.low_rank\(4\)"):
        Slide(hvd.Compression.low_rank)
    with pytest.raises(ValueError, match=r"int8 needs op=hvd.Average or op=hvd.Sum"):
        Slide(hvd.Compression.int8, hvd.Adasum)
    for compression in LOSSY:
        with pytest.raises(ValueError, match="only DistributedOptimizer"):
            hvd.allreduce(torch.ones(1), compression=compression)
