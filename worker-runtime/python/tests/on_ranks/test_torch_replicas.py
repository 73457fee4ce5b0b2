"""A process stops after its third healing, so these tests spread their faults over the ranks."""

import copy

import horovod.torch as hvd
import pytest
import torch
from horovod.torch.elastic._replicas import fold


@pytest.fixture(autouse=True, scope="module")
def without_earlier_joins():
    """Other suites have called `join`, after which the ranks tolerate differences."""
    hvd.shutdown()
    hvd.init()


def training_state(wrap=hvd.DistributedOptimizer, **values):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4).requires_grad_(False), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    model = torch.nn.Sequential(*layers)
    optimizer = wrap(torch.optim.Adam(model[1:].parameters(), 0.01))
    return hvd.elastic.TorchState(model, optimizer, **values)


def loss_of(state, step):
    inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + hvd.rank()))
    return state.model(inputs).pow(3).mean()


def take_step(state, step):
    state.optimizer.zero_grad()
    loss_of(state, step).backward()
    state.optimizer.step()


def trained(state, after_step=lambda step: None, step=take_step):
    @hvd.elastic.run
    def train(state):
        for number in range(4):
            step(state, number)
            after_step(number)
            state.commit()

    train(state)
    return state


def flip(tensor, bit):
    tensor.data.view(torch.int32).view(-1)[1] ^= 1 << bit


def picture(state):
    moments = [each["exp_avg"].tolist() for each in state.optimizer.state.values()]
    return (
        [each.tolist() for each in state.model.parameters()],
        moments,
        state.optimizer.param_groups[0]["lr"],
    )


def assert_healed_or_stopped(state, fault, words, capfd):
    if hvd.size() == 2:
        with pytest.raises(
            hvd.HorovodInternalError, match=f"rank 1 differs from rank 0: {words}.*No majority"
        ):
            trained(state, fault)
        return
    trained(state, fault)
    assert all(each == picture(state) for each in hvd.allgather_object(picture(state)))
    assert hvd.rank() != 0 or "Healed" in capfd.readouterr().err


@pytest.mark.parametrize(("odd", "name"), [(0, "2.weight"), (1, "0.weight")], ids=["trained", "frozen"])
def test_the_lowest_bit_of_one_weight_is_found(odd, name, capfd):
    state = training_state()

    def fault(step):
        if (step, hvd.rank()) == (3, odd):
            flip(state.model.get_parameter(name), 0)

    assert_healed_or_stopped(state, fault, f'one element of "model.{name}" differs', capfd)
    if hvd.size() > 2:
        assert picture(state) == picture(trained(training_state()))


def test_a_fault_in_the_optimizers_state_is_healed_with_its_weight(capfd):
    state = training_state()

    def fault(step):
        if (step, hvd.rank()) == (2, 0):
            flip(state.optimizer.state[state.model[2].weight]["exp_avg"], 22)

    assert_healed_or_stopped(state, fault, 'one element of "model.2.weight" differs', capfd)


def test_a_setting_that_differs_is_named(capfd):
    state = training_state()

    def fault(step):
        if (step, hvd.rank()) == (3, 1):
            state.optimizer.param_groups[0]["lr"] = 0.5

    assert_healed_or_stopped(state, fault, r'"optimizer.param_groups\[0\].lr" is 0.5, not 0.01', capfd)


@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_scheduler_on_each_ranks_own_loss_stops_with_what_to_write(is_averaged):
    state = training_state()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=0)

    def follow_loss(step):
        # It stalls at another step on each rank.
        loss = torch.tensor(10.0 - min(step, hvd.rank()))
        scheduler.step(hvd.allreduce(loss.detach()) if is_averaged else loss)

    if is_averaged:
        assert trained(state, follow_loss).optimizer.param_groups[0]["lr"] < 0.01
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r'lr" is .*training stops.*step\(hvd.allreduce'):
            trained(state, follow_loss)


def differs_by_rank(tensor):
    return len({*map(repr, hvd.allgather_object(tensor.tolist()))}) > 1


def test_what_is_meant_to_differ_is_left_alone():
    own = torch.nn.Linear(2, 2)
    average = copy.deepcopy(own).requires_grad_(False)
    state = training_state(own=own, own_optimizer=torch.optim.SGD(own.parameters(), 0.1), average=average)

    def train_own(step):
        own(torch.full([2], float(hvd.rank()))).sum().backward()
        state.own_optimizer.step()
        state.optimizer.param_groups[0]["note"] = hvd.rank()
        if hvd.rank() == 0:
            average.weight.data.mul_(0.9)

    trained(state, train_own)
    assert all(map(differs_by_rank, (own.weight, average.weight, state.model[1].running_mean)))


def test_local_steps_of_a_wrapped_optimizer_are_left_alone():
    def local_step(state, step):
        if step == 0:
            return take_step(state, step)
        state.optimizer.zero_grad()
        with state.optimizer.no_sync():
            loss_of(state, step).backward()
        with state.optimizer.skip_synchronize():
            state.optimizer.step()

    assert differs_by_rank(trained(training_state(), step=local_step).model[2].weight)


def test_the_weights_of_a_process_set_are_left_alone():
    first = hvd.add_process_set([0])
    state = trained(training_state(lambda optimizer: hvd.DistributedOptimizer(optimizer, process_set=first)))
    assert differs_by_rank(state.model[2].weight)
    hvd.remove_process_set(first)


def test_rank_0_may_end_by_loading_other_weights():
    @hvd.elastic.run
    def train(state):
        best = copy.deepcopy(state.model.state_dict())
        take_step(state, 0)
        state.commit()
        if hvd.rank() == 0:
            state.model.load_state_dict(best)

    train(state := training_state())
    assert differs_by_rank(state.model[2].weight)


@pytest.mark.parametrize("offset", [0, 4])
def test_the_sums_that_a_gpu_sends_to_the_host_see_any_bit(offset):
    data = torch.randint(256, [20_000], dtype=torch.uint8)[offset:]
    folded = fold(data).tolist()
    assert len(folded) < len(data) // 4
    for index in (*range(16), 8183, 8184, 16_367, 16_368, -1):
        for bit in range(8):
            data[index] ^= 1 << bit
            assert fold(data).tolist() != folded
            data[index] ^= 1 << bit
