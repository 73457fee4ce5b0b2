import horovod.torch as hvd
import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.compilers import nop

from gpu_check.loops import clipped_step
from gpu_check.runs import FEATURES, compare

# Dynamo's own, and not of our making.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*not a leaf Tensor")
# An older PyTorch keeps its graphs whole.
IS_SPLIT = hasattr(torch.compiler, "is_exporting")


def test_a_compiled_model_and_step_with_collectives_inside_train_as_eager_ones_do():
    def trained(compiler):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), hvd.SyncBatchNorm(4), nn.Tanh(), nn.Linear(4, 1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))

        @compiler
        def step(batch):
            optimizer.zero_grad()
            outputs = model(batch)
            (outputs * hvd.allgather(outputs).mean() - 1).square().mean().backward()
            optimizer.step()
            return hvd.allreduce_(outputs.detach().sum(), name="total")

        torch.manual_seed(hvd.rank())
        return [step(torch.randn(4, 3)) for _ in range(4)], list(model.parameters())

    torch.testing.assert_close(trained(torch.compile(backend="aot_eager")), trained(lambda step: step))


def test_gradients_are_final_after_the_backward_pass_of_a_compiled_model():
    def loop(run):
        model = run.mlp()
        optimizer, compiled = run.sgd(model), torch.compile(model, backend="aot_eager")
        for step in range(3):
            run.backward(compiled, step)
            clipped_step(model, optimizer)
        return model.state_dict()

    compare(loop, torch.device("cpu"))


def test_a_compiled_models_buckets_leave_during_its_backward_pass_and_its_export_is_one_graph():
    events = []

    def noting_backward(graph, inputs):
        return make_boxed_func(lambda *values: (events.append("computing"), graph(*values))[1])

    def loop(run):
        model = run.layers(FEATURES, 1100, 1100, 1100, 1100, 2)
        optimizer = run.sgd(model)
        model[6].weight.register_post_accumulate_grad_hook(lambda _: events.append("arrived"))
        torch.compiler.reset()
        compiled = torch.compile(model, backend=aot_autograd(fw_compiler=nop, bw_compiler=noting_backward))
        for step in range(2):
            events.clear()
            run.backward(compiled if run.is_distributed else model, step)
            clipped_step(model, optimizer)
        exported = torch.export.export(model, (run.batch(0),), strict=True) if IS_SPLIT else None
        assert exported is None or not [*exported.graph_module.children()]
        return model.state_dict()

    compare(loop, torch.device("cpu"))
    assert (events[-1] == "computing") == IS_SPLIT
