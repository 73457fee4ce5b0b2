"""What differs by rank, with the changes of membership played on a job that keeps its ranks."""

import copy
import random
import types

import horovod.torch as hvd
import numpy
import pytest
import torch
from horovod.common import _entries, _generators
from horovod.common._state import WholeState
from horovod.numpy.elastic import NumpyState
from horovod.torch.elastic import PerRank, TorchState

GENERATORS = {
    "python": (random.Random, lambda each: each.gauss(0, 1)),
    "pcg": (numpy.random.default_rng, lambda each: each.integers(1 << 30, dtype="uint32")),
    "philox": (lambda seed: numpy.random.Generator(numpy.random.Philox(seed)), lambda each: each.random()),
    "sfc": (numpy.random.SFC64, lambda each: each.random_raw()),
    "twister": (numpy.random.MT19937, lambda each: each.random_raw()),
    "legacy": (numpy.random.RandomState, lambda each: each.normal()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda each: torch.randn((), generator=each).item(),
    ),
}


def start(state):
    hvd.elastic.run(lambda state: None)(state)
    return state


def draw():
    return random.random(), numpy.random.normal(), torch.randn(()).item()


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("kind", [TorchState, NumpyState])
def test_each_rank_keeps_its_global_generators_and_a_restore_rewinds_them(kind):
    for seed in random.seed, numpy.random.seed, torch.manual_seed:
        seed(hvd.rank())
    expected = draw(), draw()
    for seed in random.seed, numpy.random.seed, torch.manual_seed:
        seed(hvd.rank())
    state = start(kind())
    assert draw() == expected[0]
    state.commit()
    for _ in range(2):
        assert draw() == expected[1]
        state.restore()


@pytest.mark.parametrize("take", [random.random, lambda: random.gauss(0, 1), numpy.random.normal])
def test_a_commit_sees_each_draw_also_one_that_only_takes_a_waiting_variate(take):
    state = start(NumpyState())
    for _ in range(4):
        state.commit()
        drawn = take()
        state.restore()
        assert take() == drawn


@pytest.mark.parametrize("name", GENERATORS)
def test_a_given_generator_is_shared_or_marked_and_is_rewound_in_place(name):
    make, take = GENERATORS[name]
    shared, listed, own = (make(hvd.rank()) for _ in range(3))
    state = start(TorchState(shared=shared, listed=[listed], own=PerRank(own)))
    assert [take(each) for each in (shared, listed, own)] == [take(make(seed)) for seed in (0, 0, hvd.rank())]
    state.commit()
    drawn = [take(each) for each in (shared, listed, own) * 3]
    state.restore()
    assert [take(each) for each in (shared, listed, own) * 3] == drawn
    assert state.shared is shared and state.listed[0] is listed and state.own is own
    _generators.generator_of(own).seed((1 << 62) - 1)
    assert take(own) not in drawn


def test_any_state_keeps_an_object_with_a_state_dict_in_place():
    shared, own = Counter(hvd.rank()), Counter(hvd.rank())
    state = start(NumpyState(shared=shared, own=PerRank(own)))
    shared.count, own.count, state.shared = 7, 7, None
    state.restore()
    assert (state.shared, state.own, shared.count, own.count) == (shared, own, 0, hvd.rank())


def odd_values(rank):
    tensor = torch.arange(6.0).view(2, 3).T.bfloat16() + rank
    return {"twice": [tensor, tensor], "none": torch.ones(0, 2), "array": numpy.full((3, 2), rank).T}


def test_every_rank_can_export_all_ranks_values_and_an_import_hands_them_back():
    state = start(TorchState(odd=PerRank(None), head=PerRank(torch.nn.Linear(1, 1))))
    state.odd = odd_values(hvd.rank())
    state.commit()
    stored, expected = WholeState(state).export_commit(), draw()
    assert repr(stored["odd"]) == repr([odd_values(rank) for rank in range(hvd.size())])
    head = torch.nn.Linear(1, 1)
    resumed = TorchState(odd=PerRank(None), head=PerRank(head))
    WholeState(resumed).import_commit(stored)
    assert repr(start(resumed).odd) == repr(state.odd) and draw() == expected
    assert resumed.head is head and head.bias.equal(state.head.bias)
    assert resumed.odd["twice"][0] is resumed.odd["twice"][1] and resumed.odd["array"].flags.writeable
    with pytest.raises(ValueError, match='has "head" for each rank'):
        WholeState(TorchState(odd=PerRank(None), head=head)).import_commit(stored)


def test_a_checkpoint_with_no_entries_gives_its_values_to_every_rank():
    shared = random.Random(5)
    state = NumpyState(shared=shared, count=PerRank(0), counter=Counter(0))
    WholeState(state).import_commit({"shared": random.Random(1), "count": 3, "counter": Counter(4)})
    random.seed(hvd.rank())
    assert (start(state).count, state.counter.count, shared.random()) == (3, 4, random.Random(1).random())
    assert random.random() == random.Random(hvd.rank()).random()


def test_a_second_run_goes_on_from_the_live_values():
    state = start(NumpyState(count=PerRank(0)))
    state.count, first = hvd.rank() + 1, draw()
    assert start(state).count == hvd.rank() + 1 and draw() != first


def test_a_commit_sends_only_what_has_changed(monkeypatch):
    state = start(TorchState(values=PerRank({"large": torch.zeros(1 << 20), "small": torch.zeros(2)})))
    draw()
    state.commit()
    lengths, gather = [], _entries._calls.allgather_with_rows
    monkeypatch.setattr(
        _entries._calls,
        "allgather_with_rows",
        lambda sent, request: lengths.append(len(sent[0])) or gather(sent, request),
    )
    state.commit()
    state.values["small"] += 1
    random.random()
    state.commit()
    assert len(lengths) == 2 and lengths[0] == 0 < lengths[1] < 200


def test_ranks_may_commit_while_others_have_joined():
    state = start(NumpyState(first=PerRank(numpy.zeros(2)), second=PerRank(0)))
    for _ in range(hvd.rank()):
        state.first += 1
        state.commit()
    hvd.join()
    state.commit()
    assert [each[0] for each in WholeState(state).export_commit()["first"]] == [*range(hvd.size())]


def test_a_copy_of_a_state_is_a_state_of_its_own():
    state = start(NumpyState(count=PerRank([hvd.rank()])))
    twin = copy.deepcopy(state)
    twin.count.append(1)
    twin.commit()
    state.restore()
    assert (state.count, twin.count) == ([hvd.rank()], [hvd.rank(), 1])


def test_a_mark_that_could_not_hold_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="cannot be within another value"):
        NumpyState(values={"count": PerRank(0)})
    state = start(TorchState(torch.nn.Linear(1, 1), step=0, large=PerRank(b"")))
    for name, words in (
        ("step", "one value for all"),
        ("model", "one value for all"),
        ("late", "before elastic.run"),
    ):
        with pytest.raises(TypeError, match=words):
            setattr(state, name, PerRank(0))
    monkeypatch.setattr(_entries, "MAX_TABLE_BYTES", 1 << 20)
    state.large = bytes(1 << 20)
    with pytest.raises(ValueError, match="has 1 MiB of PerRank values"):
        state.commit()


class GpuGenerator:
    """A test double, like the `torch.cuda` that it is put into."""

    def __init__(self, seed, offset):
        self.seed, self.offset = seed, offset

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def set_offset(self, offset):
        self.offset = offset


def test_a_gpus_generator_goes_to_the_next_processs_gpu_and_reading_starts_no_cuda(monkeypatch):
    def process(own, generators):
        cuda = types.SimpleNamespace(
            default_generators=(), is_available=lambda: True, current_device=lambda: own
        )
        cuda.is_initialized = lambda: bool(cuda.default_generators)
        cuda.init = lambda: setattr(cuda, "default_generators", generators)
        monkeypatch.setattr(torch, "cuda", cuda)
        return cuda, _generators.TorchGpus()

    cuda, old = process(1, [GpuGenerator(3, 0), GpuGenerator(3, 8), GpuGenerator(3, 0)])
    assert old.read() is None and not cuda.is_initialized()
    cuda.init()
    cuda, new = process(2, [GpuGenerator(9, 0) for _ in range(3)])
    new.write(old.read())
    assert [(each.seed, each.offset) for each in cuda.default_generators] == [(3, 0), (3, 0), (3, 8)]
