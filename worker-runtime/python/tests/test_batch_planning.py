"""The order of samples, the reading of shards and the shares, with no framework and no ranks."""

import itertools
import random
from collections import Counter

import pytest
from horovod.common import _samples
from horovod.common._batch_schedule import Position, Schedule, Settings
from horovod.common._permutation import Permutation
from horovod.common._samples import samples_of
from horovod.common._sharing import Balancer, Pace


class Shards:
    """Its samples are their own numbers."""

    def __init__(self, lengths):
        self.shard_lengths, self.actual_lengths = lengths, list(lengths)
        self.seeks = self.reads = self.open = 0

    def read_shard(self, shard, start):
        self.seeks += start > 0
        self.open += 1
        try:
            for offset in range(start, self.actual_lengths[shard]):
                self.reads += 1
                yield sum(self.shard_lengths[:shard]) + offset
        finally:
            self.open -= 1


def settings(batch_size, micro_batch_size, **changes):
    return Settings(batch_size, micro_batch_size, 1, True, 0, False, True)._replace(**changes)


def steps_of(schedule, position=None):
    step = schedule.step_at(position or Position(0, 0, 0, schedule.settings.order))
    while step is not None:
        yield step
        step = schedule.step_at(step.end)


def read(samples, steps, numbers=range(100)):
    return [
        sample
        for step in steps
        for micro_batch in step.micro_batches(numbers)
        for sample in samples.read(micro_batch, lambda seed: None)
    ]


def test_a_permutation_is_one_at_every_length():
    for length in [*range(70), 1000, 1025]:
        assert sorted(Permutation(length, seed=length)) == list(range(length))


def test_a_permutation_favours_no_place_and_no_neighbour():
    orders = [list(Permutation(10, seed)) for seed in range(4000)]
    places = Counter(pair for order in orders for pair in enumerate(order))
    neighbours = Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert (len(places), len(neighbours)) == (100, 90)
    assert all(300 < count < 500 for count in [*places.values(), *neighbours.values()])


def test_the_order_and_the_seeds_stay_as_checkpoints_know_them():
    """A run that is resumed under another release must go on in the order that it began with."""
    samples, schedule = samples_of(range(10**15)), Schedule(settings(4, 2), 10**15)
    step = schedule.step_at(Position(7, 0, 10**14, schedule.settings.order))
    assert read(samples, [step]) == [442297711625153, 296100057052266, 630450039935184, 113635325646935]
    assert step.micro_batches([1])[0].seed("train") == 1285356622293332107
    assert read(samples_of(Shards([3] * 8)), steps_of(Schedule(settings(4, 2), 24)))[:8] == [
        6,
        7,
        3,
        4,
        21,
        22,
        12,
        13,
    ]


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_is_used_once_in_an_epoch_even_if_the_settings_change_within_it(seed):
    chance = random.Random(seed)
    lengths = [1, *(chance.randrange(9) for _ in range(chance.randrange(60)))]
    length = sum(lengths)
    old, new = (
        Schedule(settings(chance.randint(1, 24), chance.randint(1, 9), seed=each, epochs=2), length)
        for each in (1, 2)
    )
    before = list(steps_of(old))[: chance.randint(1, old.steps_in(length))]
    steps = before + list(steps_of(new, new.settle(before[-1].end)))
    for dataset in range(length), Shards(lengths):
        used = read(samples_of(dataset), steps)
        assert sorted(used[:length]) == sorted(used[length:]) == list(range(length))
        assert length < 30 or used[:length] != used[length:]


def test_drop_last_leaves_out_only_a_short_step():
    for length in 20, 23:
        steps = steps_of(Schedule(settings(5, 2, drop_last=True, epochs=2), length))
        assert [(step.start.epoch, step.samples) for step in steps] == [(0, 5)] * 4 + [(1, 5)] * 4


def test_a_rank_reads_only_its_share_of_a_stream_and_a_resume_seeks():
    dataset, steps = Shards([50] * 37), list(steps_of(Schedule(settings(32, 4), 50 * 37)))
    for first in 0, 40:
        dataset.reads = dataset.seeks = 0
        samples = samples_of(dataset)
        share = read(samples, steps[first:], numbers=[1, 5])
        # Two lanes take turns for each of its two micro-batches. A seek reads one sample more.
        assert dataset.seeks <= 4 and len(share) <= dataset.reads <= len(share) + 4
        samples.close()
        assert dataset.open == 0


def test_only_so_many_shards_stay_open(monkeypatch):
    monkeypatch.setattr(_samples, "MAX_OPEN_SHARDS", 3)
    dataset = Shards([10] * 8)
    samples = samples_of(dataset)
    assert sorted(read(samples, steps_of(Schedule(settings(16, 1), 80)))) == list(range(80))
    assert dataset.open == 3


@pytest.mark.parametrize("actual, words", [(4, "Shard 1 has fewer"), (6, "Shard 1 has more")])
def test_a_shard_of_another_length_is_named(actual, words):
    dataset = Shards([5, 5, 5])
    dataset.actual_lengths[1] = actual
    with pytest.raises(ValueError, match=words):
        read(samples_of(dataset), steps_of(Schedule(settings(4, 2), 15)))


def shares(balancer, *paces):
    balancer.end_period([pace and Pace(*pace) for pace in paces])
    return [balancer.owners.count(rank) for rank in range(len(paces))]


def test_a_slow_rank_gets_fewer_micro_batches_until_it_recovers():
    balancer, quick = Balancer(32, 4), (0.9, 1)
    assert shares(balancer, quick, (2.9, 3), quick, quick) == [10, 3, 10, 9]
    assert shares(balancer, quick, (2.4, 2.6), quick, quick) == [10, 3, 10, 9]
    assert shares(balancer, quick, (1, 1.1), quick, quick) == [8, 8, 8, 8]


def test_noise_leaves_the_shares_even():
    balancer = Balancer(32, 4)
    # One rank is often held up but not always, and one is always a little slower.
    assert shares(balancer, (0.9, 1), (1.1, 5), (1.4, 1.45), (0.2, 1)) == [8, 8, 8, 8]


def test_an_idle_rank_stands_in_for_a_slow_one_which_is_later_tried_again():
    balancer, quick = Balancer(2, 3), (1, 1)
    assert shares(balancer, (5, 5), quick, None) == [0, 1, 1]
    later = [shares(balancer, None, quick, quick) for _ in range(60)]
    assert later[40] == [0, 1, 1] and [1, 1, 0] in later
