import random

import horovod.torch as hvd
import pytest
import torch
from horovod.torch.elastic import _snapshot
from horovod.torch.elastic import sampler as sampler_module


def training_state():
    torch.manual_seed(hvd.rank())
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    sampler = hvd.elastic.ElasticSampler(range(100))
    return hvd.elastic.TorchState(model, optimizer, schedule=schedule, sampler=sampler, losses=[])


def step(state):
    state.model(torch.randn(4, 3)).pow(3).sum().backward()
    state.optimizer.step()
    state.schedule.step()
    state.sampler.record_batch(0, 2)
    state.losses.append(hvd.rank())


def picture(state):
    parts = [state.model, state.optimizer, state.schedule, state.sampler]
    return repr([sorted(part.state_dict().items()) for part in parts] + [state.losses])


def test_restore_goes_back_to_the_commit_in_place_any_number_of_times():
    state = training_state()
    model, losses = state.model, len(state.losses)
    step(state)
    state.commit()
    committed = picture(state)
    for _ in range(2):
        step(state)
        assert picture(state) != committed
        state.restore()
        assert picture(state) == committed
    assert state.model is model and len(state.losses) == losses + 1


def test_a_commit_reuses_its_buffers():
    state = training_state()
    step(state)
    state.commit()
    step(state)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        state.commit()
    allocated = {event.cpu_memory_usage for event in profile.function_events if event.cpu_memory_usage > 0}
    # PyTorch hands its generator's state out in a new tensor.
    assert profile.function_events and allocated <= {torch.get_rng_state().numel()}


def test_run_syncs_from_rank_0_and_returns_the_result():
    state = training_state()
    for _ in range(2 - min(hvd.rank(), 2)):
        step(state)
    roots = hvd.broadcast_object(picture(state))
    assert hvd.elastic.run(lambda state, extra: (picture(state), extra))(state, extra=7) == (roots, 7)


def test_an_assigned_model_is_saved_at_once():
    state = training_state()
    state.model = torch.nn.Linear(1, 1, bias=False)
    assigned = state.model.weight.item()
    torch.nn.init.constant_(state.model.weight, 5)
    state.restore()
    assert state.model.weight.item() == assigned


@pytest.mark.parametrize("seed", range(20))
def test_the_sampler_uses_each_sample_once_however_the_size_changes(seed, monkeypatch):
    """`size` and `rank` are test doubles here."""
    chance = random.Random(seed)
    samples, batch = chance.choice([1, 2, 50, 121]), chance.randint(1, 4)
    sampler, used = hvd.elastic.ElasticSampler(range(samples), seed=seed), []
    while sampler.processed_num < samples:
        size, shares = chance.randint(1, 5), []
        for rank in range(size):
            monkeypatch.setattr(sampler_module, "size", lambda size=size: size)
            monkeypatch.setattr(sampler_module, "rank", lambda rank=rank: rank)
            sampler.reset()
            shares.append(list(sampler))
            assert len(shares[-1]) == len(sampler)
        used += [index for row in list(zip(*shares, strict=True))[:batch] for index in row]
        sampler.record_batch(0, batch)
    assert sorted(used[:samples]) == list(range(samples)) and len(used) - samples < size
    sampler.reset()
    assert list(sampler) == []


def test_restore_after_sync_keeps_the_state_of_rank_0():
    state = training_state()
    step(state)
    roots = hvd.broadcast_object(picture(state))
    state.sync()
    state.restore()
    assert picture(state) == roots


class Odd(torch.nn.Module):
    """It has what an ordinary broadcast of a `state_dict` would trip over."""

    def __init__(self, value):
        super().__init__()
        self.note = value
        self.register_buffer("sparse", torch.full([2, 2], value + 1.0).to_sparse())
        for dtype in (torch.float8_e4m3fn, torch.complex64):
            self.register_buffer(str(dtype).removeprefix("torch."), torch.full([2], value + 0.5).to(dtype))
        self.register_buffer("scalar", torch.tensor(float(value)).to(torch.float8_e5m2))

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_buffers_of_any_type_are_synced_and_restored():
    state = hvd.elastic.TorchState(Odd(hvd.rank()))
    state.sync()
    state.model.load_state_dict(Odd(7).state_dict())
    state.restore()
    assert state.model.note == 0
    for ours, roots in zip(state.model.buffers(), Odd(0).buffers(), strict=True):
        assert ours.to_dense().to(torch.complex64).equal(roots.to_dense().to(torch.complex64))
    other = torch.zeros(1).to(torch.float8_e5m2 if hvd.rank() else torch.float8_e4m3fn)
    with pytest.raises(hvd.HorovodInternalError, match="float8"):
        hvd.broadcast_parameters({"scale": other}, 0)


def fine_tuning():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    model[0].requires_grad_(False)
    temperature = torch.nn.Parameter(torch.ones(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam([*model[2].parameters(), temperature]))
    return hvd.elastic.TorchState(model, optimizer), temperature


def change_structure(state):
    state.model[0].requires_grad_(True)
    state.model[1].eval()
    state.model.register_buffer("queue", torch.arange(4))
    state.optimizer.add_param_group({"params": [*state.model[0].parameters()], "lr": 0.5})


def structure(state):
    groups = [(each["lr"], len(each["params"])) for each in state.optimizer.param_groups]
    flags = [each.requires_grad for each in state.model.parameters()], state.model[1].training
    return groups, flags, repr(state.model.state_dict())


def tune(state, temperature):
    state.optimizer.zero_grad()
    (state.model(torch.ones(2, 3).cumsum(0)) * temperature).square().sum().backward()
    state.optimizer.step()


def test_sync_gives_every_rank_the_structure_of_rank_0():
    state, temperature = fine_tuning()
    tune(state, temperature)
    if hvd.rank() == 0:
        change_structure(state)
        temperature.data += 1
    roots = hvd.broadcast_object((structure(state), temperature.item()))
    state.sync()
    assert (structure(state), temperature.item()) == roots
    tune(state, temperature)
    assert len(set(hvd.allgather_object(repr(structure(state))))) == 1


def test_a_rollback_undoes_changes_of_structure_and_keeps_what_the_script_holds():
    state, temperature = fine_tuning()
    tune(state, temperature)
    state.commit()
    committed, group, head = (
        (structure(state), temperature.item()),
        state.optimizer.param_groups[0],
        state.model[2],
    )
    change_structure(state)
    tune(state, temperature)
    state.model[2] = torch.nn.Linear(3, 7)
    state.restore()
    assert (structure(state), temperature.item()) == committed
    assert state.optimizer.param_groups[0] is group and state.model[2] is head
    tune(state, temperature)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.model.append(torch.nn.Tanh()), 'it lacks the module "model.3"'),
        (
            lambda state: state.model.__setitem__(0, torch.nn.Linear(3, 5)),
            r'shapes of "model.0.weight": \[3, 3\]',
        ),
        (
            lambda state: setattr(
                state, "optimizer", torch.optim.SGD(state.optimizer.param_groups[0]["params"], 1)
            ),
            "is Adam",
        ),
    ],
)
def test_a_rank_that_cannot_be_made_to_fit_says_why(change, words):
    state, _ = fine_tuning()
    if hvd.rank() == 0:
        change(state)
    with pytest.raises(
        hvd.HorovodInternalError, match=f"Rank 1 cannot take over the state of rank 0: .*{words}"
    ):
        state.sync()


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_layer_takes_the_shape_that_it_has_on_rank_0():
    state = hvd.elastic.TorchState(torch.nn.LazyLinear(2))
    if hvd.rank() == 0:
        state.model(torch.ones(5))
    state.sync()
    assert state.model(torch.ones(5)).equal(hvd.broadcast(state.model(torch.ones(5)), 0))


def test_no_tensor_of_a_state_is_pickled_with_its_device(monkeypatch):
    """A pickled CUDA tensor would come back on the GPU of rank 0."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(hvd.rank() + 0.5)
    optimizer.state[model.bias]["blocks"] = [torch.tensor(hvd.rank())]
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = hvd.elastic.TorchState(
        model, optimizer, schedule=schedule, best={"loss": torch.tensor(hvd.rank())}
    )
    monkeypatch.setattr(torch.Tensor, "__reduce_ex__", lambda *_: pytest.fail("a tensor was pickled"))
    state.sync()
    assert optimizer.param_groups[0]["lr"] is rate and rate == schedule.base_lrs[0] == 0.5
    assert optimizer.state[model.bias]["blocks"][0] == state.best["loss"] == 0


@pytest.mark.parametrize(("setting", "is_offloaded"), [("false", False), ("On", True)])
def test_host_snapshots_follow_their_variable(setting, is_offloaded, monkeypatch):
    monkeypatch.setenv("ROUNDEL_HOST_SNAPSHOTS", setting)
    assert isinstance(_snapshot.take(torch.ones(1), None), _snapshot.OffloadedTensor) == is_offloaded
