"""`GlobalBatches` beside one process that takes each step's samples at once."""

import copy
import itertools
import multiprocessing
import os
import random
from contextlib import nullcontext

import horovod.torch as hvd
import numpy
import pytest
import torch
from horovod.common import _sharing
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch import _stopwatch
from horovod.torch._buckets import Bucket
from horovod.torch.elastic import GlobalBatches
from torch import nn

SAMPLES = 23
FEATURES = torch.randn(SAMPLES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.rare, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.table = nn.Embedding(SAMPLES, 3, sparse=True)
        self.double()

    def forward(self, indices):
        """The mean loss. Only one sample goes through `rare`."""
        hidden = self.body(FEATURES[indices]).tanh() + self.table(indices)
        if 5 in indices:
            hidden = hidden + self.rare(hidden) * (indices == 5).unsqueeze(1)
        return self.head(hidden).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


class Training:
    def __init__(self, batch_size=9, micro_batch_size=2, dataset=range(SAMPLES), wrapping=None, **options):
        self.model = Model()
        self.optimizer = hvd.DistributedOptimizer(
            sgd(self.model.parameters()), self.model.named_parameters(), **(wrapping or {})
        )
        self.batches = GlobalBatches(dataset, self.optimizer, batch_size, micro_batch_size, **options)

    def accumulate(self, step):
        self.optimizer.zero_grad()
        for indices in step:
            self.model(indices).backward()


def of_all_ranks(own):
    return [each for theirs in hvd.allgather_object(own) for each in theirs]


def assert_same_gradients(model, reference, tolerance=1e-12):
    for (name, parameter), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (parameter.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            torch.testing.assert_close(
                parameter.grad.to_dense(), expected.grad.to_dense(), atol=tolerance, rtol=tolerance
            )


def follow_one_process(training, passes=lambda loss: loss.backward(), tolerance=1e-12, clear=None):
    """Each step's gradients are those of its mean loss. Returns the steps' samples."""
    model, optimizer, steps = training.model, training.optimizer, []
    reference = Model()
    plain, clear = sgd(reference.parameters()), clear or (lambda optimizer, step: optimizer.zero_grad())
    for step in training.batches:
        clear(optimizer, step)
        own = []
        for indices in step:
            passes(loss := model(indices))
            step.record(loss=loss)
            own += indices.tolist()
        steps.append(of_all_ranks(own))
        clear(plain, step)
        (expected := reference(torch.tensor(steps[-1]))).backward()
        assert_same_gradients(model, reference, tolerance)
        assert step.mean("loss") == pytest.approx(expected.item(), abs=tolerance)
        assert step.samples == len(steps[-1])
        optimizer.step()
        plain.step()
    return steps


@pytest.mark.parametrize("sizes", [(9, 2), (6, 1), (4, 4), (5, 8), (22, 3), (100, 4)])
def test_each_step_has_the_gradient_of_its_mean_loss_and_each_sample_comes_once(sizes):
    training = Training(*sizes, epochs=2)
    total = len(training.batches)
    steps = follow_one_process(training)
    used = list(itertools.chain(*steps))
    assert sorted(used[:SAMPLES]) == sorted(used[SAMPLES:]) == list(range(SAMPLES))
    assert (training.batches.epoch, training.batches.steps_done, len(steps)) == (2, total, total)


@pytest.mark.parametrize(
    "wrapping, tolerance",
    [
        ({"op": hvd.Sum}, 1e-12),
        ({"gradient_predivide_factor": 4.0}, 1e-12),
        ({"sparse_as_dense": True}, 1e-12),
        ({"backward_passes_per_step": 4}, 1e-12),
        ({"compression": hvd.Compression.fp16}, 5e-3),
    ],
)
def test_the_options_of_the_optimizer_change_nothing(wrapping, tolerance):
    follow_one_process(Training(wrapping=wrapping), tolerance=tolerance)


@pytest.mark.parametrize("passes_per_step", [1, 2])
def test_a_micro_batch_may_make_two_passes(passes_per_step):
    def twice(loss):
        (loss * 0.25).backward(retain_graph=True)
        (loss * 0.75).backward()

    follow_one_process(Training(wrapping={"backward_passes_per_step": passes_per_step}), twice)


def test_gradients_may_be_zeroed_in_place_or_kept_over_steps():
    follow_one_process(Training(epochs=2), clear=lambda optimizer, _: optimizer.zero_grad(set_to_none=False))
    follow_one_process(Training(epochs=2), clear=lambda each, step: step.number % 3 or each.zero_grad())


def test_a_micro_batch_may_be_left_out_and_a_pass_may_come_before_or_after_the_loop():
    training, reference = Training(12, 2, shuffle=False), Model()
    step = next(iter(training.batches))
    for model in training.model, reference:
        model.head.weight.square().sum().backward()
    for indices in step:
        if 10 not in indices:
            training.model(indices).backward()
    (reference(torch.arange(10)) * 10 / 12).backward()
    for model in training.model, reference:
        model.body.weight.square().sum().backward()
    assert_same_gradients(training.model, reference)


def test_several_optimizers_and_a_second_inner_loop():
    model, reference = Model(), Model()
    groups = [
        [*model.body.parameters()],
        [each for name, each in model.named_parameters() if "body" not in name],
    ]
    optimizers = [hvd.DistributedOptimizer(sgd(each), model.named_parameters()) for each in groups]
    for step in GlobalBatches(range(SAMPLES), optimizers, 9, 2):
        seen = []
        for optimizer in optimizers:
            model.zero_grad()
            seen.append([])
            for indices in step:
                model(indices).backward()
                seen[-1] += indices.tolist()
            reference.load_state_dict(model.state_dict())
            reference.zero_grad()
            reference(torch.tensor(of_all_ranks(seen[-1]))).backward()
            assert_same_gradients(model, reference)
            optimizer.step()
        assert seen[0] == seen[1]


def test_a_closure_may_hold_the_inner_loop():
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double()
    reference = copy.deepcopy(model)
    optimizer, plain = (torch.optim.LBFGS(each.parameters(), max_iter=3) for each in (model, reference))
    optimizer = hvd.DistributedOptimizer(optimizer)
    (step,) = itertools.islice(GlobalBatches(FEATURES, optimizer, SAMPLES, 4), 1)

    def closure():
        optimizer.zero_grad()
        for inputs in step:
            (loss := model(inputs).cosh().mean()).backward()
            step.record(loss=loss)
        return step.mean("loss")

    def plain_closure():
        plain.zero_grad()
        (loss := reference(FEATURES).cosh().mean()).backward()
        return loss.item()

    optimizer.step(closure)
    plain.step(plain_closure)
    torch.testing.assert_close(model.weight, reference.weight)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on a GPU")
def test_a_scaler_works_on_a_rank_with_no_micro_batch_and_skips_a_step_on_all():
    model, scaler = nn.Linear(3, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=8.0)
    nn.init.zeros_(model.weight)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    for step in GlobalBatches(torch.ones(12, 3), optimizer, 4, 4):
        optimizer.zero_grad()
        for inputs in step:
            scaler.scale(model(inputs).mean() * (torch.inf if step.number == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight[0].tolist() == pytest.approx([-0.2] * 3) and scaler.get_scale() == 4


@pytest.mark.parametrize("batch_size", [1, 7])
def test_each_bucket_is_sent_once_a_step_and_during_the_last_pass(monkeypatch, batch_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 400), nn.Linear(400, 400), nn.Linear(400, 1))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    events, start = [], Bucket.start
    monkeypatch.setattr(Bucket, "start", lambda *all: (events.append("sent"), start(*all))[1])
    model[0].weight.register_hook(lambda _: events.append("pass ends"))
    for step in GlobalBatches(FEATURES[:21].float(), optimizer, batch_size, 1):
        events.clear()
        optimizer.zero_grad()
        for inputs in step:
            model(inputs).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        if step.number and len(step):
            assert events == ["pass ends"] * (len(step) - 1) + ["sent", "pass ends", "sent"]
        assert events.count("sent") == 2


def test_buckets_do_not_depend_on_which_gradients_came_first_or_were_frozen():
    def layout(first_sample, was_frozen):
        training = Training(1, 1, dataset=[first_sample, 5], shuffle=False)
        for step in training.batches:
            training.model.head.requires_grad_(not (was_frozen and step.number == 0))
            training.accumulate(step)
        buckets = training.optimizer._reducer._exchanges.plan.buckets.values()
        return {tuple(each.name for each in bucket.gradients) for bucket in buckets}

    assert layout(5, was_frozen=False) == layout(0, was_frozen=False) == layout(5, was_frozen=True)


def test_sync_batch_norm_normalises_each_micro_batch_by_itself():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), hvd.SyncBatchNorm(3)).double()
    reference = nn.Sequential(copy.deepcopy(model[0]), nn.BatchNorm1d(3).double())
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    for inputs in next(iter(GlobalBatches(FEATURES, optimizer, 20, 4, shuffle=False))):
        model(inputs).exp().mean().backward()
    for inputs in FEATURES[:20].split(4):
        (reference(inputs).exp().mean() / 5).backward()
    assert_same_gradients(model, reference)


def draw():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


class Noisy:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, draw()


class NoisyShards:
    shard_lengths = (1, 2) * 7 + (2,)

    def read_shard(self, shard, start):
        first = sum(self.shard_lengths[:shard])
        samples = (Noisy()[first + offset] for offset in range(self.shard_lengths[shard]))
        return itertools.islice(samples, start, None)


def everything_drawn(batches, steps=None):
    """For each step: what all ranks drew before it, in its micro-batches, and after it."""
    drawn = []
    for step in itertools.islice(batches, steps):
        before, own, after = draw(), [(*data, draw()) for data in step], draw()
        assert hvd.allgather_object((before, after)) == [(before, after)] * hvd.size()
        drawn.append((before, sorted(of_all_ranks(own)), after))
    return drawn


@pytest.mark.parametrize("dataset", [Noisy(), NoisyShards()], ids=["map-style", "streamed"])
def test_random_numbers_follow_from_the_position_whoever_draws_them(monkeypatch, dataset):
    def batches(**options):
        collate = lambda samples: (samples, draw())  # noqa: E731
        return Training(5, 2, dataset, epochs=2, collate_fn=collate, **options).batches

    expected = everything_drawn(batches())
    numbers = [
        each
        for before, micro_batches, after in expected
        for samples, collated, trained in micro_batches
        for each in (*collated, *trained, *(number for _, noise in samples for number in noise))
    ]
    assert len(set(numbers)) == len(numbers) and everything_drawn(batches(seed=1)) != expected

    # The last rank now gets all, through loader workers, and a rollback takes them back.
    monkeypatch.setattr(_sharing, "deal", lambda count, slowness: [len(slowness) - 1] * count)
    ahead = batches(num_workers=2)
    assert everything_drawn(ahead, 2) == expected[:2]
    saved, workers = ahead.state_dict(), multiprocessing.active_children()
    assert everything_drawn(ahead, 4) == expected[2:6]
    ahead.load_state_dict(saved)
    assert everything_drawn(ahead, 7) == expected[2:9] and multiprocessing.active_children() == workers
    assert everything_drawn(ahead) == expected[9:] and not multiprocessing.active_children()


class CountedShards:
    shard_lengths = (12,) * 4 * 3

    def __init__(self):
        self.reads = multiprocessing.Value("i")

    def read_shard(self, shard, start):
        assert torch.utils.data.get_worker_info().dataset is self
        for _ in range(start, 12):
            with self.reads.get_lock():
                self.reads.value += 1
            yield os.getpid()


def test_loader_workers_share_a_stream_and_read_nothing_twice():
    dataset = CountedShards()
    training = Training(2 * hvd.size(), 2, dataset, num_workers=3)
    readers = [reader for step in training.batches for each in step for reader in each.tolist()]
    assert dataset.reads.value == len(readers) == 144 // hvd.size() and len(set(readers)) > 1


def test_an_error_in_a_loader_worker_is_raised_only_by_its_own_step():
    class Broken(Noisy):
        def __getitem__(self, index):
            return 1 // (index // 6 - 1)

    def go_through(skipped):
        batches = Training(6, 1, Broken(), shuffle=False, num_workers=1).batches
        try:
            return [list(step) for step in batches if step.number != skipped]
        finally:
            batches.close()

    assert len(go_through(skipped=1)) == 3
    with pytest.raises(ZeroDivisionError, match="in DataLoader worker"):
        go_through(skipped=None)


@pytest.mark.parametrize("balance", [True, False])
def test_a_slow_rank_gets_fewer_micro_batches_with_the_same_result(monkeypatch, balance):
    class Clock:
        now = 0

        def perf_counter(self):
            return self.now

        monotonic = perf_counter

    clock, counts = Clock(), []
    for module in _stopwatch, _sharing:
        monkeypatch.setattr(module, "time", clock)

    def slowly(loss):
        clock.now += 6 if hvd.rank() == 0 else 1
        counts[-1] += 1
        loss.backward()

    def begin(optimizer, step):
        counts.extend([0] * (step.number + 1 - len(counts)))
        optimizer.zero_grad()

    training = Training(12, 1, range(12), epochs=8, balance=balance, num_workers=1)
    follow_one_process(training, slowly, clear=begin)
    assert counts[0] == 12 // hvd.size()
    assert hvd.broadcast_object(counts[-1]) == (1 if balance else counts[0])


def test_a_commit_has_the_position_after_its_step_and_the_loop_goes_on_from_a_rollback():
    training = Training(epochs=None)
    batches, numbers = training.batches, []
    state = hvd.elastic.TorchState(training.model, training.optimizer, batches=batches)
    for step in batches:
        numbers.append((step.number, step.epoch, step.ends_epoch))
        if step.number == 1:
            continue
        if step.number == 4:
            break
        training.accumulate(step)
        training.optimizer.step()
        if step.number == 2:
            state.commit()
        elif len(numbers) == 4:
            state.restore()
    assert [number for number, *_ in numbers] == [0, 1, 2, 3, 3, 4] and batches.steps_done == 4
    assert numbers[1:4] == [(1, 0, False), (2, 0, True), (3, 1, False)]
    with pytest.raises(TypeError, match="no end"):
        len(batches)


@pytest.mark.parametrize("place, steps_done", [("in the loop", 0), ("before the step", 0), ("after it", 1)])
def test_a_new_membership_that_cuts_a_step_short_has_it_done_again(place, steps_done):
    training = Training(12, 1)

    def check_host_updates(here):
        if here == place:
            raise HostsUpdatedInterrupt(skip_sync=True)

    try:
        for step in training.batches:
            micro_batches = iter(step)
            for indices in micro_batches:
                training.model(indices).backward()
                check_host_updates("in the loop")
            check_host_updates("before the step")
            training.optimizer.step()
            check_host_updates("after it")
    except HostsUpdatedInterrupt:
        assert training.batches.state_dict()["step"] == steps_done
    assert (training.model.head.weight.grad is None) == (steps_done == 0)


def test_a_resume_takes_new_settings_once_all_ranks_have_them():
    old = Training(9, 2, Noisy(), collate_fn=lambda samples: [index for index, _ in samples], epochs=2)
    used = [index for step in itertools.islice(old.batches, 1) for each in step for index in each]

    mixed = Training(9 + hvd.rank(), 2, epochs=2).batches
    mixed.load_state_dict(old.batches.state_dict())
    with pytest.warns(UserWarning, match="keeps batch_size=9") if hvd.rank() else nullcontext():
        assert next(iter(mixed)).samples == 9

    new = Training(4, 3, seed=7).batches
    new.load_state_dict(old.batches.state_dict())
    with nullcontext() if hvd.rank() else pytest.warns(UserWarning, match="from step 1 with batch_size=4"):
        used += [index for step in new for each in step for index in each.tolist()]
    assert sorted(of_all_ranks(used)) == list(range(SAMPLES)) and len(new) == new.steps_done == 5
    with pytest.warns(UserWarning, match="through all its epochs"):
        assert not list(new)

    other = Training(dataset=range(20)).batches
    with pytest.raises(ValueError, match="of 23 samples, and this one has 20"):
        other.load_state_dict(old.batches.state_dict())
    other.load_state_dict(new.state_dict())


def in_the_loop(action):
    def loop(training, step, state):
        for indices in step:
            action(training, state)
            training.model(indices).backward()

    return loop


def leave_early(training, step, state):
    for indices in step:
        training.model(indices).backward()
        break


def commit_early(training, step, state):
    training.accumulate(step)
    state.commit()
    training.optimizer.step()


def read_ahead(training, step, state):
    for indices in list(step):
        training.model(indices).backward()


def clip_early(training, step, state):
    for indices in step:
        training.model(indices).backward()
        training.model.head.weight.grad.clamp_(-1, 1)


def forget_an_optimizer(training, step, state):
    scale = nn.Parameter(torch.ones(()))
    with hvd.DistributedOptimizer(sgd([scale])).no_sync():
        for indices in step:
            (training.model(indices) * scale).backward()


@pytest.mark.parametrize(
    "body, words",
    [
        (in_the_loop(lambda training, state: training.optimizer.step()), r"step\(\) was called in the inner"),
        (
            in_the_loop(lambda training, state: training.optimizer.synchronize()),
            r"synchronize\(\) was called",
        ),
        (in_the_loop(lambda training, state: training.optimizer.zero_grad()), "cleared or changed"),
        (in_the_loop(lambda training, state: training.model.zero_grad()), "cleared or changed"),
        (in_the_loop(lambda training, state: state.commit()), r"commit\(\) was called in the inner"),
        (clip_early, "cleared or changed"),
        (leave_early, "left before its end"),
        (lambda training, *rest: (leave_early(training, *rest), training.optimizer.step()), "left before"),
        (commit_early, r"Call state.commit\(\) after optimizer.step"),
        (read_ahead, "taken ahead of their use"),
        (forget_an_optimizer, "Pass a list of all optimizers"),
    ],
)
def test_a_loop_that_would_depend_on_the_size_is_refused(body, words):
    training = Training(12, 1)
    state = hvd.elastic.TorchState(training.model, training.optimizer, batches=training.batches)
    with pytest.raises(RuntimeError, match=words):
        for step in training.batches:
            body(training, step, state)
    assert training.batches.steps_done <= 1


def test_ranks_that_part_are_told_so():
    with pytest.raises(hvd.HorovodInternalError, match="samples=23 on rank 0, and samples=22 on rank 1"):
        list(Training(dataset=range(SAMPLES - hvd.rank())).batches)

    training = Training()
    with pytest.raises(hvd.HorovodInternalError, match="at step 2 on rank 0, and at step 1 on rank 1"):
        for step in training.batches:
            if (step.number, hvd.rank()) != (1, 0):
                training.accumulate(step)


def test_a_collective_in_uneven_micro_batches_is_refused_on_all_ranks():
    training = Training(hvd.size() + 1, 1)
    with pytest.raises(hvd.HorovodInternalError, match="Rank 0 waits for a collective in the inner loop"):
        for indices in next(iter(training.batches)):
            hvd.allreduce(torch.ones(1), name="in the loop")
            training.model(indices).backward()
    # Rank 0's call is still there to be matched.
    if hvd.rank():
        hvd.allreduce(torch.ones(1), name="in the loop")


def test_batches_that_are_not_in_the_state_are_refused():
    training = Training()
    with pytest.raises(RuntimeError, match="is not in the state"):
        hvd.elastic.run(lambda state: list(training.batches))(hvd.elastic.TorchState(training.model))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"micro_batch_size": 2.5}, "micro_batch_size must be an integer"),
        ({"batch_size": 10**12}, "Raise micro_batch_size"),
        ({"dataset": []}, "0 samples"),
        ({"batch_size": 24, "drop_last": True}, "no step of 24"),
        ({"dataset": torch.utils.data.ChainDataset([])}, "shard_lengths and read_shard"),
        ({"sampler": range(3)}, "takes no sampler"),
        ({"wrapping": {"op": hvd.Max}}, "op=hvd.Average or hvd.Sum"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Training(**arguments)
