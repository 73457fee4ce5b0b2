import copy
import os

import horovod.torch as hvd
import pytest
import torch
from horovod.torch._reduce_config import ReduceConfig
from torch import nn

from harness.cluster import eventually

BATCH = 4


def convnet(seed=0):
    """Its gradients fill a bucket, travel alone, and have channels-last strides."""
    torch.manual_seed(seed)
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(144, 1024),
        nn.Tanh(),
        nn.Linear(1024, 5),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def joined_batch(step):
    generator = torch.Generator().manual_seed(step)
    rows = BATCH * hvd.size()
    return torch.randn(rows, 3, 8, 8, generator=generator), torch.randint(5, (rows,), generator=generator)


def own_batch(step):
    return [whole.split(BATCH)[hvd.rank()] for whole in joined_batch(step)]


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def distribute(model, make=sgd, **options):
    return hvd.DistributedOptimizer(make(model), named_parameters=model.named_parameters(), **options)


def train(model, optimizer, batch, passes=1, set_to_none=True, steps=5):
    for step in range(steps):
        optimizer.zero_grad(set_to_none=set_to_none)
        for each in range(passes):
            loss(model, batch(step * passes + each)).backward()
        optimizer.step()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same_on_all_ranks(tensor):
    assert torch.equal(tensor, hvd.broadcast(tensor, 0))


class DoublingCompressor:
    compress = staticmethod(lambda tensor: (tensor * 2, tensor.shape))
    decompress = staticmethod(lambda tensor, shape: tensor.view(shape) / 2)


@pytest.mark.parametrize(
    ("options", "habits", "tolerance"),
    [
        ({}, {}, 1e-6),
        ({}, {"set_to_none": False}, 1e-6),
        ({"backward_passes_per_step": 2}, {"passes": 2}, 1e-6),
        ({"compression": hvd.Compression.bf16}, {}, 1e-2),
        ({"gradient_predivide_factor": 2.0, "groups": 2}, {}, 1e-6),
        ({"compression": DoublingCompressor}, {}, 1e-6),
        ({"compression": hvd.Compression.fp16}, {}, 1e-3),
    ],
)
def test_n_ranks_on_batch_b_reach_the_weights_of_one_process_on_batch_n_times_b(options, habits, tolerance):
    alone, model = convnet(seed=0), convnet(seed=hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    train(alone, sgd(alone), joined_batch, **habits)
    train(model, distribute(model, **options), own_batch, **habits)
    assert (weights(alone) - weights(convnet())).abs().max() > 0.01
    torch.testing.assert_close(weights(model), weights(alone), atol=tolerance, rtol=0)
    assert_same_on_all_ranks(weights(model))


def test_a_gradient_is_reduced_while_the_backward_pass_goes_on(monkeypatch):
    early, late = nn.Parameter(torch.ones(300_000)), nn.Parameter(torch.ones(300_000))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([early, late], lr=0), op=hvd.Sum)
    seen, sent, start = [], [], ReduceConfig.start
    monkeypatch.setattr(ReduceConfig, "start", lambda *given: (sent.append(given[1]), start(*given))[1])

    def look(_):
        if seen:
            eventually("the reduction", lambda: sent[2][0] == hvd.size(), seconds=30)
        seen.append(len(sent))

    for _ in range(2):
        optimizer.zero_grad()
        hidden = early * 1
        hidden.register_hook(look)
        (late * hidden).sum().backward()
        optimizer.step()
    assert seen == [0, 3]


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"backward_passes_per_step": 2}])
def test_a_head_that_only_one_rank_uses_gets_its_share(options):
    heads = nn.ModuleList(nn.Linear(400, 400 if rank else 1) for rank in range(hvd.size()))
    optimizer = distribute(heads, **options)
    passes = options.get("backward_passes_per_step", 1)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(passes):
            heads[hvd.rank()](torch.ones(400)).sum().backward()
        optimizer.step()
        for parameter in heads.parameters():
            torch.testing.assert_close(parameter.grad, torch.full_like(parameter, passes / hvd.size()))


def test_all_ranks_skip_a_step_in_which_one_overflows():
    model, scaler = convnet(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = distribute(model)
    moved = []
    for step in range(5):
        before = weights(model)
        optimizer.zero_grad()
        overflow = float("inf") if (step, hvd.rank()) == (3, 1) else 1
        scaler.scale(loss(model, own_batch(step)) * overflow).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, weights(model)))
    assert (moved, scaler.get_scale()) == ([True, True, True, False, True], 512)
    assert_same_on_all_ranks(weights(model))


def test_a_closures_gradients_are_reduced():
    alone, model = convnet(), convnet()
    train(alone, sgd(alone), joined_batch, steps=2)
    optimizer = distribute(model)
    for step in range(2):
        optimizer.step(lambda step=step: (optimizer.zero_grad(), loss(model, own_batch(step)).backward()))
    torch.testing.assert_close(weights(model), weights(alone))


def test_layers_that_are_unfrozen_later_are_reduced_and_frozen_ones_stay_put():
    model = convnet()
    model[0].requires_grad_(False)
    optimizer = distribute(model)
    train(model, optimizer, own_batch, steps=2)
    model[0].requires_grad_(True)
    model[5].requires_grad_(False)
    first, last = weights(model[0]), weights(model[5])
    train(model, optimizer, own_batch, steps=2)
    assert not torch.equal(first, weights(model[0])) and torch.equal(last, weights(model[5]))
    assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients_stay_sparse(sparse_as_dense):
    table = nn.Embedding(10, 2, sparse=True)
    optimizer = distribute(
        table, lambda model: torch.optim.SparseAdam(model.parameters()), sparse_as_dense=sparse_as_dense
    )
    expected = torch.zeros(10, 2)
    expected[1 : hvd.size()], expected[9] = 1 / hvd.size(), (hvd.size() - 1) / hvd.size()
    for _ in range(2):
        optimizer.zero_grad()
        if hvd.rank() > 0:
            table(torch.tensor([hvd.rank(), 9])).sum().backward()
        optimizer.step()
        torch.testing.assert_close(table.weight.grad.to_dense(), expected)


def test_the_result_is_still_the_users_optimizer():
    model = convnet()
    plain = torch.optim.Adam(model.parameters(), lr=1e-3)
    torch.optim.lr_scheduler.StepLR(plain, 1)
    train(model, plain, joined_batch, steps=1)
    optimizer = hvd.DistributedOptimizer(plain)
    assert isinstance(optimizer, torch.optim.Adam) and type(optimizer).__name__ == "Adam"
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    scheduler, hooked = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    optimizer.register_step_post_hook(lambda *_: hooked.append(True))
    train(model, optimizer, own_batch, steps=1)
    scheduler.step()
    assert (optimizer.state[model[0].bias]["step"], optimizer.param_groups[0]["lr"], hooked) == (
        2,
        5e-4,
        [True],
    )
    assert_same_on_all_ranks(weights(model))


def test_an_optimizer_that_was_dropped_stops_sending():
    model = convnet()
    for _ in range(2):
        train(model, distribute(model), own_batch, steps=2)
    assert_same_on_all_ranks(weights(model))


@pytest.mark.parametrize("trained_rank", [0, 1])
def test_optimizer_state_follows_the_root_whoever_had_a_checkpoint(trained_rank):
    def adam(rank):
        model = convnet()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (rank + 1), betas=(0.5, 0.9 + rank / 100))
        train(model, optimizer, joined_batch, steps=2 if rank == trained_rank else 0)
        return model, optimizer

    (model, optimizer), (_, roots) = adam(hvd.rank()), adam(0)
    before = weights(model)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.state_dict()["param_groups"] == roots.state_dict()["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], roots.state_dict()["state"], atol=0, rtol=0)
    assert torch.equal(before, weights(model))


def test_different_models_raise_on_every_rank_and_name_the_parameter():
    wider = nn.Linear(2, 3 if hvd.rank() else 4)
    with pytest.raises(
        hvd.HorovodInternalError, match=r'"bias": Mismatched tensor shapes: \[4\] on rank 0, \[3\]'
    ):
        distribute(wider).step()
    with pytest.raises(hvd.HorovodInternalError, match='"weight": Mismatched tensor shapes'):
        hvd.broadcast_parameters(wider.named_parameters(), 0)

    biased = nn.Linear(2, 2, bias=hvd.rank() == 1)
    with pytest.raises(hvd.HorovodInternalError, match='"bias": Mismatched parameters'):
        distribute(biased).step()
    with pytest.raises(hvd.HorovodInternalError, match='"bias" is on rank 1 but not on rank 0'):
        hvd.broadcast_parameters(biased.state_dict(), 0)
    with pytest.raises(hvd.HorovodInternalError, match="parameter groups"):
        hvd.broadcast_optimizer_state(sgd(biased), 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda model: {"named_parameters": model.parameters()}, "tuples"),
        (lambda model: {"named_parameters": [("a", model.weight), ("a", model.bias)]}, "unique"),
        (lambda model: {"named_parameters": [("a", model.weight)]}, "unnamed"),
        (lambda model: {"backward_passes_per_step": 0}, "at least 1"),
        (lambda model: {"op": hvd.Sum, "gradient_predivide_factor": 2.0}, "Average"),
        (lambda model: {"groups": [[model.bias], [model.bias]]}, "only one"),
        (lambda model: {"groups": "two"}, "groups must be"),
    ],
)
def test_bad_options_are_refused(options, words):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=words):
        hvd.DistributedOptimizer(sgd(model), **options(model))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_a_forgotten_broadcast_raises_before_any_weight_changes(op):
    model = convnet(seed=hvd.rank())
    with pytest.raises(
        hvd.HorovodInternalError, match=r'different weights, such as "0.weight".*broadcast_parameters'
    ):
        train(model, distribute(model, op=op), own_batch, steps=1)
    assert torch.equal(weights(model), weights(convnet(seed=hvd.rank())))


def test_only_the_members_of_a_process_set_average():
    members = hvd.add_process_set(range(1, hvd.size()))
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = distribute(model, process_set=members)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.tensor([10.0 + hvd.rank()])).backward()
        optimizer.step()
        assert model.weight.grad == 10 + (hvd.size() / 2 if members.included() else 0)
    hvd.remove_process_set(members)


def test_ranks_with_uneven_data_join_even_before_their_first_step():
    model = convnet()
    optimizer = distribute(model)
    for steps in [hvd.rank(), 1 + hvd.rank()]:
        train(model, optimizer, own_batch, steps=steps)
        last = hvd.join()
        assert last == hvd.size() - 1
        assert not torch.equal(hvd.broadcast(weights(model), last), weights(convnet()))
        hvd.broadcast_parameters(model.state_dict(), last)


def test_adasum_combines_the_steps_that_the_ranks_take():
    model = nn.Linear(hvd.size(), 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = distribute(model, op=hvd.Adasum)
    model(torch.eye(hvd.size())[hvd.rank()]).backward()
    with pytest.raises(AssertionError, match="skip_synchronize"):
        optimizer.skip_synchronize()
    if hvd.size() == 3:
        with pytest.raises(NotImplementedError, match="power of two"):
            optimizer.step()
        return
    optimizer.step()
    torch.testing.assert_close(
        model.weight, torch.full([1, 2], 0.975 if "PRETEND_GPU" in os.environ else 0.95)
    )
