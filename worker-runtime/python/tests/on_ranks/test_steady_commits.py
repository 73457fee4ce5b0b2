"""A commit that finds the structure unchanged takes a short cut. No change may get past it."""

import copy

import horovod.torch as hvd
import pytest
import torch
from horovod.torch.elastic._download import copy_through
from torch import nn
from torch.nn.utils import parametrizations, prune


def set_data(model, data):
    model[0].weight.data = data


def count_in_state_dict(model, _):
    model[0]._register_state_dict_hook(lambda module, state, *_: state.update({"0.bias": module.bias + 1}))


CHANGES = {
    "new memory": lambda model, _: set_data(model, torch.ones(3, 3)),
    "other strides": lambda model, _: set_data(model, torch.randn(3, 3).T),
    "a shape that broadcasts": lambda model, _: set_data(model, torch.ones(1, 3)),
    "another type": lambda model, _: model.double(),
    "a new parameter": lambda model, _: setattr(model[0], "bias", nn.Parameter(torch.ones(3))),
    "a new buffer": lambda model, _: model[0].register_buffer("seen", torch.ones(2)),
    "a replaced buffer": lambda model, _: setattr(model[1], "running_mean", torch.ones(3)),
    "a buffer that is not saved": lambda model, _: model[1].register_buffer(
        "running_var", model[1].running_var, False
    ),
    "a new layer": lambda model, _: model.append(nn.Linear(3, 1)),
    "pruning": lambda model, _: prune.l1_unstructured(model[0], "weight", 0.5),
    "a parametrization": lambda model, _: parametrizations.weight_norm(model[0]),
    "a hook": count_in_state_dict,
    "eval mode": lambda model, _: model[1].eval(),
    "freezing": lambda model, _: model[0].requires_grad_(False),
    "a new group": lambda _, optimizer: optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    "a new rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=5),
    "a new moment": lambda model, optimizer: optimizer.state[model[0].bias].update(exp_avg=torch.ones(1)),
    "a sparse moment": lambda model, optimizer: optimizer.state[model[0].bias].update(
        exp_avg=torch.ones(3).to_sparse()
    ),
}


def assert_equal(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_equal(one[key], other[key])
    elif torch.is_tensor(one):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    else:
        assert one == other


@pytest.mark.parametrize("change", CHANGES)
def test_a_commit_after_a_change_is_that_of_a_new_state(change):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    state = hvd.elastic.TorchState(model, optimizer)
    for _ in range(3):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
        state.commit()
    CHANGES[change](model, optimizer)
    state.commit()
    expected = copy.deepcopy(hvd.elastic.TorchState(model, optimizer).export_commit())
    for each in model.parameters():
        each.detach().add_(1)
    assert_equal(state.export_commit(), expected)


def test_a_large_commit_has_every_byte_at_any_alignment():
    model = nn.Module()
    for index, length in enumerate([9_000_001, 4096, 4097, 63, 70_000]):
        model.register_buffer(f"buffer{index}", torch.zeros(length + index, dtype=torch.uint8)[index:])
    state = hvd.elastic.TorchState(model)
    for each in model.buffers():
        each.random_()
    state.commit()
    assert_equal(state.export_commit()["model"], model.state_dict())


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.arange(50)[7:],
        torch.arange(50)[::2],
        torch.tensor([1j, 2]).conj(),
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
    ],
)
def test_a_tensor_goes_whole_through_a_small_staging_buffer(tensor):
    assert_equal(copy_through(torch.empty(28, dtype=torch.uint8), tensor), tensor)
