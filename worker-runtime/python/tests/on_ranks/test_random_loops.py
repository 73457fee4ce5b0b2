"""Composes training loops at random, and compares the ranks with one process."""

import contextlib
import copy
import itertools
import os
import random

import horovod.torch as hvd
import pytest
import torch
from horovod.torch._gradient import Gradient, Stage
from horovod.torch._reducer import Reducer, _Pass
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_check.runs import FEATURES, LARGE_SIDE, compare

CPU = torch.device("cpu")
SEEDS = range(int(os.environ.get("RANDOM_LOOPS", 60)))
KINDS = [
    lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.1),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3),
]


class Training:
    """Both runs draw the same numbers from `chance`."""

    def __init__(self, run, seed):
        self.run, self.chance = run, random.Random(seed)
        side = self.chance.choice([5, 5, LARGE_SIDE["cpu"]])
        self.model = nn.ModuleList([run.layers(FEATURES, side), *(run.layers(side, side) for _ in range(3))])
        self.declared = self.chance.choice([1, 1, 2, 3])
        self.optimizers, self.schedulers = [], []
        owners = [self.chance.sample(range(3), self.chance.choice([1, 1, 2])) for _ in self.model]
        for number in sorted({each for chosen in owners for each in chosen}):
            self.add_optimizer(
                nn.ModuleList(layer for layer, own in zip(self.model, owners, strict=True) if number in own)
            )
        self.in_place = self.chance.random() < 0.3
        self.state = hvd.elastic.TorchState(
            self.model, optimizers=self.optimizers, schedulers=self.schedulers
        )
        self.seen, self.is_uneven = [], False

    def add_optimizer(self, layers):
        optimizer, names = (
            self.chance.choice(KINDS)(layers.parameters()),
            self.chance.choice([None, layers.named_parameters()]),
        )
        makers = [
            lambda: self.schedulers.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)),
            lambda: self.optimizers.append(
                self.run.wrap(optimizer, names, backward_passes_per_step=self.declared)
            ),
        ]
        for make in self.chance.sample(makers, 2):
            make()

    def backward(self, among=None):
        """Each rank takes a path of its own through the layers."""
        number, reentrant = self.chance.randrange(10**6), self.chance.choice([None, None, True, False])
        paths = [self.chance.choices(range(1, 4), k=self.chance.randint(0, 3)) for _ in range(hvd.size())]
        if self.chance.random() < 0.6:
            paths = paths[:1] * hvd.size()

        def forward(inputs, path):
            hidden = self.model[0](inputs)
            for index in path:
                layer = self.model[index]
                hidden = (
                    layer(hidden) if reentrant is None else checkpoint(layer, hidden, use_reentrant=reentrant)
                )
            return hidden

        losses = [
            self.run.loss(lambda rows, rank=rank: forward(rows, paths[rank]), number, [rank])
            for rank in self.run.ranks(among)
        ]
        if losses:
            sum(losses).backward()

    def read_or_edit(self):
        parameters, what = [*self.model.parameters()], self.chance.choice(["read", "clip", "square", "drop"])
        chosen = self.chance.choice(parameters)
        if what == "read":
            self.seen.append([None if each.grad is None else each.grad.norm() for each in parameters])
        elif what == "clip":
            nn.utils.clip_grad_norm_(parameters, 0.05)
        elif chosen.grad is not None:
            chosen.grad = chosen.grad.square() if what == "square" else None

    def passes(self):
        count = self.chance.randint(1, 4)
        for index in range(count):
            is_quiet = self.chance.random() < 0.25
            with contextlib.ExitStack() as stack:
                for optimizer in self.optimizers if is_quiet else []:
                    stack.enter_context(self.run.no_sync(optimizer))
                self.backward()
            is_final = self.declared == 1 and not is_quiet
            if is_final and self.chance.random() < 0.4:
                self.read_or_edit()
            if index < count - 1 and self.chance.random() < 0.15:
                self.roll_back()
        self.is_uneven = self.chance.random() < 0.25 and is_final
        if self.is_uneven:
            self.backward(among=[self.chance.randrange(hvd.size())])
            if self.chance.random() < 0.5:
                hvd.barrier()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)

    def roll_back(self):
        """One process never does the work that the ranks undo."""
        seed = self.chance.random()
        if self.run.is_distributed:
            self.state.commit()
            calm, self.chance = self.chance, random.Random(seed)
            self.backward()
            self.finish_step()
            self.chance = calm
            self.state.restore()

    def finish_step(self):
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            # A pass that only some ranks make must be followed by a step.
            if self.chance.random() < 0.85 or self.is_uneven:
                optimizer.step()
                scheduler.step()
            if self.chance.random() < 0.15:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=not self.in_place)
        if self.chance.random() < 0.3:
            self.chance.choice(self.model[1:]).requires_grad_(self.chance.random() < 0.5)

    def train(self):
        for _ in range(5):
            self.passes()
            self.finish_step()
            if self.chance.random() < 0.25:
                self.roll_back()
        return self.model.state_dict(), [each.state_dict()["state"] for each in self.optimizers], self.seen


def check(seed):
    compare(lambda run: Training(run, seed).train(), CPU, [hvd.Average, hvd.Sum][seed % 2])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_ends_where_one_process_ends(seed, overlap):
    # Ranks have different numbers of cores, so some may overlap while others do not.
    overlap([True, False, hvd.rank() > 0][seed % 3])
    check(seed)


def test_the_loops_go_in_and_out_of_steady_steps(monkeypatch):
    """A pass is steady if a hook has only counted, and it has differed if such a one waited in vain."""
    kinds, stop_counting = [], _Pass.stop_counting

    def note(self):
        counted = [
            each for countdown in self.countdowns.values() for each in countdown.awaited if each.countdown
        ]
        kinds.append("differed" if counted else "steady" if len(self.arrivals) > len(examined) else "matched")
        examined.clear()
        stop_counting(self)

    examined, count = set(), Reducer._count
    monkeypatch.setattr(Reducer, "_count", lambda self, each: (examined.add(each), count(self, each))[1])
    monkeypatch.setattr(_Pass, "stop_counting", note)
    for seed in range(12):
        check(seed)
    assert set(itertools.pairwise(kinds)) == set(
        itertools.product(["steady", "differed", "matched"], repeat=2)
    )


def test_a_planted_fault_is_found(monkeypatch):
    """What earlier passes have reduced is sent again, and so counted twice under `Sum`."""
    set_aside = Gradient.set_aside
    monkeypatch.setattr(
        Gradient, "set_aside", lambda self, in_place: self.stage is Stage.REDUCED or set_aside(self, in_place)
    )
    found = []
    for seed in range(1, 16, 2):
        try:
            check(seed)
        except (AssertionError, hvd.HorovodInternalError):
            found.append(seed)
    assert found
