"""Takes one run through seeded launches and faults of its store, with the real keeper and a real folder."""

import contextlib
import random
import time

import horovod.numpy as hvd
import numpy
import pytest
from horovod._roundel import Store
from horovod.common import _checkpoint_file, _elastic_loop
from horovod.common._checkpoints import keeper, resume
from horovod.common._commits import last_commit
from horovod.common._odometer import Reading, odometer

SEEDS, LAUNCHES = range(25), 8


class State(hvd.elastic.NumpyState):
    """Both halves of its weights equal the step in every sound commit."""

    tears = False

    def save(self):
        super().save()
        if self.tears:
            self._saved_values["weights"][1] = -1
            raise MemoryError

    def export_commit(self):
        return super().export_commit()


class Run:
    def __init__(self, folder, seed, monkeypatch):
        self.root, self.chance, self.monkeypatch = folder / "saved", random.Random(seed), monkeypatch
        self.mends = []
        monkeypatch.setenv("ROUNDEL_CHECKPOINT", str(self.root))
        monkeypatch.setenv("ROUNDEL_RUN_ID", "one")
        monkeypatch.setattr(keeper, "_POLL_SECONDS", 0.001)
        monkeypatch.setattr(keeper, "time", self)

    # The keeper's clock. A wait for the store is when its owner mends it.
    monotonic = staticmethod(time.monotonic)

    def sleep(self, _):
        assert self.mends, "it waits for a store that is sound"
        self.mend()

    def mend(self):
        while self.mends:
            self.mends.pop()()

    def block_store(self):
        self.root.mkdir(exist_ok=True)
        away = self.root.rename(self.root.with_name("away"))
        self.root.touch()
        self.mends.append(lambda: (self.root.unlink(), away.rename(self.root)))

    def damage_files(self):
        for file in self.root.glob("one/*.ckpt"):
            self.mends.append(lambda file=file, sound=file.read_bytes(): file.write_bytes(sound))  # noqa: B008
            file.write_bytes(b"damaged")

    def stored_steps(self):
        store = Store(str(self.root))
        steps = [step for step, _ in store.steps("one")]
        for step in steps:
            values = _checkpoint_file.read(store, "one", step, State._codec).values
            assert values["weights"].tolist() == [step] * 2, "an unsound commit was stored"
        return steps

    def launch(self):
        saved, steps = max(self.stored_steps(), default=0), self.chance.randint(1, 3)
        self.chance.choice([self.block_store, self.damage_files, list, list])()
        fault = self.chance.choice(["nan", "tear", "block", "crash", None, None])

        def train(state):
            assert state.step == saved, "the run started from less than was saved"
            for _ in range(steps):
                state.step += 1
                state.weights[:] = state.step
                is_last = state.step == saved + steps
                state.tears = is_last and fault == "tear"
                if is_last and fault == "nan":
                    state.weights[0] = numpy.nan
                state.commit()
            if fault == "block":
                self.block_store()
            if fault == "crash":
                raise ZeroDivisionError

        self.monkeypatch.setattr(_elastic_loop, "_keeper", None)
        self.monkeypatch.setattr(last_commit, "failure", None)
        odometer.start_from(Reading())
        has_succeeded = False
        with contextlib.suppress(MemoryError, FloatingPointError, ZeroDivisionError):
            hvd.elastic.run(train)(State(step=0, weights=numpy.zeros(2)))
            has_succeeded = True
        self.mend()
        furthest = max(self.stored_steps(), default=0)
        assert furthest >= saved and has_succeeded == (fault in ("block", None))
        assert not has_succeeded or furthest == saved + steps, "it succeeded with its last state unsaved"


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    def simulate():
        for seed in SEEDS:
            (folder := tmp_path / str(seed)).mkdir()
            run = Run(folder, seed, monkeypatch)
            for _ in range(LAUNCHES):
                run.launch()

    # In another test, an optimizer of this process may have counted steps.
    monkeypatch.setattr(odometer, "_updated", set())
    hvd.init()
    yield simulate
    hvd.shutdown()


def test_no_fault_of_the_store_or_the_script_loses_or_spoils_saved_work(simulate):
    simulate()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "words"),
    [
        (keeper.Keeper, "_require_finite", lambda *_: None, "an unsound commit was stored"),
        (
            type(last_commit),
            "is_torn",
            property(lambda _: False, lambda *_: None),
            "an unsound commit was stored",
        ),
        (keeper, "find_start", lambda *_: resume.Start(None, []), "started from less than was saved"),
        (keeper.Keeper, "_finish", lambda self, _: self._try_to_save(), "with its last state unsaved"),
    ],
)
def test_a_planted_fault_is_found(simulate, monkeypatch, owner, name, fault, words):
    monkeypatch.setattr(owner, name, fault, raising=False)
    with pytest.raises(AssertionError, match=words):
        simulate()
