"""Runs on ranks, started by test_newest.py."""

import horovod.torch as hvd
import torch

from gpu_check.loops import clipped_step
from gpu_check.runs import FEATURES, compare


def test_gradients_are_final_after_each_pass_of_compiled_autograd():
    def loop(run):
        model = run.layers(FEATURES, 3)
        optimizer = run.sgd(model)
        for step in range(2):
            for each in range(2):
                loss = run.loss(model, 2 * step + each)
                with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                    torch.autograd.grad(loss, [model[0].bias], retain_graph=True)
                    loss.backward()
            clipped_step(model, optimizer)
        return model.state_dict()

    hvd.init()
    compare(loop, torch.device("cpu"), hvd.Sum)
