import contextlib
import copy
import gc
import pickle
import threading
import weakref

import horovod.torch as hvd
import pytest
import torch
from horovod.torch import _streams
from horovod.torch._buckets import Bucket
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_check import loops
from gpu_check.runs import FEATURES, Run, compare

CPU = torch.device("cpu")


@pytest.fixture
def run():
    torch.manual_seed(0)
    return Run(is_distributed=True, device=CPU)


@pytest.fixture
def sent(monkeypatch):
    """The names of the buckets that have left."""
    names, start = [], Bucket.start
    monkeypatch.setattr(Bucket, "start", lambda self, *rest: (names.append(self.name), start(self, *rest))[1])
    return names


def trained(run, **options):
    """After one step, so that the buckets are planned."""
    model = run.mlp()
    optimizer = run.sgd(model, **options)
    run.backward(model, 0)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["average", "sum"])
@pytest.mark.parametrize("loop", loops.LOOPS, ids=lambda loop: loop.__name__)
@pytest.mark.parametrize("overlaps", [True, False], ids=["overlapped", "at the end"])
def test_a_loop_ends_where_one_process_ends(loop, op, overlaps, overlap):
    overlap(overlaps)
    compare(loop, CPU, op)


def test_what_each_rank_adds_to_a_reduced_gradient_is_averaged():
    def loop(run):
        model = run.mlp()
        optimizer, parameters = run.sgd(model), [*model.parameters()]
        for step in range(4):
            optimizer.zero_grad()
            run.backward(model, step)
            for each, own in zip(
                parameters, torch.autograd.grad(run.loss(model, 9), parameters), strict=True
            ):
                (each.grad.data if step % 2 else each.grad).add_(own)
            optimizer.step()
        return model.state_dict()

    compare(loop, CPU)
    with pytest.raises(hvd.HorovodInternalError, match=r"changed differently on each rank.*no_sync"):
        compare(loop, CPU, hvd.Sum)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("skips", [contextlib.nullcontext, None])
def test_the_idiom_with_synchronize_reduces_once(op, skips):
    def loop(run):
        model = run.mlp()
        optimizer = run.sgd(model)
        for step in range(4):
            optimizer.zero_grad()
            run.backward(model, step, among=[0] if step == 2 else None)
            if run.is_distributed:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with (skips or getattr(optimizer, "skip_synchronize", contextlib.nullcontext))():
                optimizer.step()
        return model.state_dict()

    compare(loop, CPU, op)


def test_a_rank_may_call_synchronize_in_place_of_its_pass():
    def loop(run):
        model = run.mlp()
        optimizer = run.sgd(model)
        for step in range(3):
            run.backward(model, step, among=[0])
            if run.is_distributed and hvd.rank() > 0:
                optimizer.synchronize()
            loops.clipped_step(model, optimizer)
        return model.state_dict()

    compare(loop, CPU)


def poll_for_a_sum():
    handle = hvd.allreduce_async(torch.ones(1), name="polled")
    while not hvd.poll(handle):
        pass
    hvd.synchronize(handle)


@pytest.mark.parametrize(
    "collective",
    [
        hvd.barrier,
        hvd.join,
        poll_for_a_sum,
        lambda: hvd.allreduce_(torch.ones(1)),
        lambda: hvd.allgather_object("next"),
        lambda: hvd.broadcast(torch.ones(100_000), hvd.size() - 1),
        lambda: hvd.alltoall(torch.ones(hvd.size())),
    ],
)
def test_a_pass_on_one_rank_alone_is_harmless_whatever_collective_comes_next(collective):
    def loop(run):
        model = run.mlp()
        optimizer = run.sgd(model)
        for step in range(3):
            run.backward(model, 100, among=[step % 2])
            if run.ranks([step % 2]):
                optimizer.zero_grad()
            with torch.inference_mode():
                collective()
            run.backward(model, step)
            loops.clipped_step(model, optimizer)
        return model.state_dict()

    compare(loop, CPU)


def test_a_pass_on_one_rank_that_meets_the_others_next_one_says_what_to_write(run):
    model, optimizer = trained(run)
    with pytest.raises(hvd.HorovodInternalError, match=r"Rank 0 has cleared .* optimizer.no_sync\(\)"):
        run.backward(model, 1, among=[0])
        optimizer.zero_grad()
        run.backward(model, 2)
        optimizer.step()


def test_a_rank_that_skips_its_step_too_is_told(run):
    model, optimizer = trained(run)
    with pytest.raises(hvd.HorovodInternalError, match=r"Call optimizer.step\(\) on every rank"):
        if hvd.rank() == 0:
            run.backward(model, 1)
            optimizer.step()
        handle = hvd.allreduce_async(torch.ones(1), name="next")
        hvd.synchronize(handle)
    hvd.synchronize(hvd.allreduce_async(torch.ones(1), name="next") if hvd.rank() == 0 else handle)


def test_passes_that_reach_the_optimizers_of_several_process_sets(run):
    pair = hvd.add_process_set([0, 1]) if hvd.size() > 2 else hvd.add_process_set([1])
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizers = [
        hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum, process_set=among)
        for weight, among in zip(weights, [hvd.global_process_set, pair], strict=True)
    ]
    for order in [weights, weights[:: 1 if hvd.rank() else -1], [weights[hvd.rank() % 2]]]:
        sum(weight * 1 for weight in order).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert weights[0] == -2 * hvd.size() - (hvd.size() + 1) // 2
    assert weights[1] == (-2 * len(pair.ranks) - 1 if pair.included() else -2)
    hvd.remove_process_set(pair)


def test_a_rank_that_joins_between_two_passes_keeps_what_it_gave():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    (weight * hvd.size()).backward()
    if hvd.rank() == 0:
        (weight * hvd.size()).backward()
        optimizer.step()
        assert weight == -hvd.size() - 1
    hvd.join()


def test_only_the_last_of_the_declared_passes_sends_and_none_under_no_sync(run, sent):
    model, optimizer = trained(run, backward_passes_per_step=2)
    buckets, counts = len(sent), []
    for manner in [contextlib.nullcontext, contextlib.nullcontext, optimizer.no_sync, contextlib.nullcontext]:
        with manner():
            run.backward(model, 1)
        counts.append(len(sent) / buckets - 1)
    optimizer.step()
    assert counts == [0, 1, 1, 2] and len(sent) == 3 * buckets


def test_nested_passes_send_each_bucket_once_and_as_one_pass(run, sent):
    layer = run.layers(FEATURES, FEATURES)
    optimizer = run.sgd(layer, backward_passes_per_step=2)
    for step in range(3):
        for expected in (step, step + 1):
            hidden = run.batch(step).requires_grad_()
            for _ in range(3):
                hidden = checkpoint(
                    lambda each: checkpoint(layer, each, use_reentrant=True), hidden, use_reentrant=True
                )
            hidden.sum().backward()
            assert len(sent) == expected
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_gradients_that_were_never_reduced_says_what_to_write(run, clip):
    model, optimizer = trained(run, backward_passes_per_step=2)
    run.backward(model, 1)
    clip(model.parameters(), 0.01)
    with pytest.raises(hvd.HorovodInternalError, match=r"Call optimizer.synchronize\(\) before you clip"):
        optimizer.step()


def test_a_hook_that_changes_a_gradient_in_flight_is_refused(run):
    model, _ = kept = trained(run)
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(2).ndim and None)
    with pytest.raises(RuntimeError, match=r'"2.weight" was changed while it was being reduced'):
        run.backward(model, 1)
    assert kept[1].state and all(each.grad is None for each in model.parameters())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_is_refused_in_the_first_step_with_the_reason(run):
    model = run.mlp()
    optimizer = run.sgd(model, backward_passes_per_step=2)
    with pytest.raises(NotImplementedError, match=r"would span all ranks. Use torch.autograd.grad"):
        run.loss(model, 0).backward(create_graph=True)
    optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("clearer", ["optimizer", "model"])
def test_training_goes_on_after_a_pass_that_raised(clearer):
    def refuse(_):
        raise MemoryError

    def loop(run):
        model = run.mlp()
        optimizer = run.sgd(model)
        for step in range(3):
            with model[0].weight.register_hook(refuse), pytest.raises(MemoryError):
                run.backward(model, 9)
            (optimizer if clearer == "optimizer" else model).zero_grad()
            run.backward(model, step)
            loops.clipped_step(model, optimizer)
        return model.state_dict()

    compare(loop, CPU)


def test_another_threads_collective_does_not_stand_in_for_a_pass(run):
    def loop(run):
        model = run.mlp()
        optimizer, norms = run.sgd(model), []
        for step in range(3):
            logger = threading.Thread(target=hvd.allreduce, args=[torch.ones(1)], kwargs={"name": "logged"})
            if hvd.rank() > 0:
                logger.start()
                logger.join(0.05)
            run.backward(model, step)
            if hvd.rank() == 0:
                logger.start()
            logger.join()
            norms.append(loops.clipped_step(model, optimizer))
        return norms

    compare(loop, CPU)


def test_a_bucket_waits_for_every_stream_that_wrote_to_it(run, monkeypatch):
    waits = []

    class StreamDouble:
        def wait_stream(self, other):
            waits.append((self, other))

    first, last = run.layers(FEATURES, 3), run.layers(3, 1)
    model = nn.Sequential(first, last)
    optimizer, main, side = run.sgd(model), StreamDouble(), StreamDouble()
    on_side = {*map(id, last.parameters())}
    monkeypatch.setattr(_streams, "current", lambda tensor: current[0])
    current = [main]
    for each in model.parameters():
        each.register_hook(lambda _, each=each: current.__setitem__(0, side if id(each) in on_side else main))
    for step in range(2):
        run.backward(model, step)
        optimizer.step()
    assert waits == [(main, side)] * 2


def test_the_wrapper_is_the_users_optimizer_and_all_that_holds_it_keeps_working(run):
    model, calls = run.mlp(), []
    plain = torch.optim.Adam(model.parameters())
    plain.note, groups, group, state = "mine", plain.param_groups, plain.param_groups[0], plain.state
    plain.register_step_pre_hook(lambda *_: calls.append("hook"))
    inner = plain.step
    plain.step = lambda: (calls.append("patch"), inner())
    for _ in range(2):
        assert hvd.DistributedOptimizer(plain) is plain
        run.backward(model, 0)
        plain.step()
        plain.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert (plain.note, calls) == ("mine", ["patch", "hook"] * 2)
    assert plain.param_groups is groups and groups[0] is group and plain.state is state
    assert state[model[0].bias]["step"] == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_a_wrapped_optimizer_is_wrapped_too(duplicate):
    def loop(run):
        model, optimizer = duplicate(trained(run))
        run.backward(model, 1)
        loops.clipped_step(model, optimizer)
        return model.state_dict()

    compare(loop, CPU, hvd.Sum)


def test_a_model_and_its_optimizer_are_freed_without_the_garbage_collector(run):
    gc.disable()
    try:
        model, optimizer = trained(run)
        run.backward(model, 1)
        held = [weakref.ref(each) for each in (optimizer, model[2].weight, model[2].weight.grad)]
        del model, optimizer
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_optimizers_that_share_parameters_need_the_same_options_while_both_exist(run):
    model, averaging = trained(run)
    summing = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), op=hvd.Sum)
    run.backward(model, 1)
    summing.step()
    with pytest.raises(ValueError, match="the same options"):
        averaging.step()
    total = model[0].bias.grad
    del summing
    averaging.zero_grad()
    run.backward(model, 1)
    averaging.step()
    torch.testing.assert_close(model[0].bias.grad * hvd.size(), total)
