"""One protected call of a trainer, whichever library it is of."""

import contextlib
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from horovod._restarts import warm
from horovod._roundel import Next, ProtectedRun
from horovod.common import _basics, _elastic_loop
from horovod.common._basics import current_runtime, local_rank, rank, size
from horovod.common._objects import allgather_object, broadcast_object
from horovod.torch._trainers import buckets, own_values
from horovod.torch._trainers.encoding import Encoded
from horovod.torch._trainers.memory import Header, SnapshotMemory
from horovod.torch._trainers.overrides import Overrides
from horovod.torch._trainers.peers import PeerWatch, exit_now
from horovod.torch._trainers.recovery import Recovered, recover
from horovod.torch._trainers.state import RANKS, RUN, Pending, SnapshotState
from horovod.torch._trainers.state import own_values as stored_own_values

# The share of the time that goes into snapshots. The agreement at each step costs a little more.
_TIME_SHARE = 0.01
_FORK_SERVER_BYTES = 1 << 30
_NEW_RUN = "Start a new run, and take the weights from hvd.elastic.load_checkpoint."


class Trainer(Protocol):
    """What a run needs of its library's adapter."""

    def model(self) -> torch.nn.Module: ...

    def wrapped_model(self) -> object:
        """The model, or the DDP around it."""

    def shared_values(self) -> dict[str, Any]:
        """What is the same on all ranks: the "model", and the rest as "trainer"."""

    def own_values(self) -> Any: ...


def _say(text: str) -> None:
    if rank() == 0:
        print(f"roundel: {text}", file=sys.stderr)


def _report_unprotected(obstacle: str) -> None:
    _say(f"A restart takes the trainer back to its own last checkpoint, or to the top, because {obstacle}")
    ProtectedRun.refuse(current_runtime(), obstacle)


def version_obstacle(library: str, version: str, tested: Sequence[str]) -> str | None:
    """The adapters rely on private parts of the trainers, which a new minor release may change."""
    if ".".join(version.split(".")[:2]) in tested:
        return None
    return f"it is of {library} {version}, and Roundel protects only {', '.join(tested)}."


@contextlib.contextmanager
def protecting(library: str, ranks: int, obstacle: str | None) -> Iterator["Run | None"]:
    """A collective. `ranks` are those of the trainer. There is no run if it cannot be protected."""
    if _elastic_loop.is_running():
        yield None
        return
    if ranks != (job_size := int(os.environ["HOROVOD_SIZE"])):
        # Rank 0 may be alone here, so there must be no collective.
        print(
            f"roundel: The trainer has {ranks} of {job_size} ranks, so it is not protected.", file=sys.stderr
        )
        yield None
        return
    _basics.init()
    memory, attempt = SnapshotMemory(), int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    if memory.claim == attempt:
        obstacle = "it is not the command's first training, and only that is protected."
    if obstacle := next(filter(None, allgather_object(obstacle, "protection.obstacle")), None):
        _report_unprotected(obstacle)
        yield None
        return
    if local_rank() == 0:
        memory.claim = attempt
    with Overrides() as overrides:
        run = Run(library, memory, overrides)
        with run.failing_quickly():
            run.open()
            yield run


class Run:
    def __init__(self, library: str, memory: SnapshotMemory, overrides: Overrides) -> None:
        self.overrides, self.is_active = overrides, True
        self._library, self._memory, self._state = library, memory, SnapshotState(memory)
        self._native = ProtectedRun(current_runtime(), self._state, self._state)
        self._peers = PeerWatch(self._native)
        self._recovered: Recovered | None = None
        # What holds for the whole run, through all its restarts.
        self._facts: dict[str, Any] = {}
        self._step: int | None = None
        self._has_taken_step = self._wants_fork_server = False
        self._costs = deque[float](maxlen=5)
        self._next_snapshot_at = 0.0

    def open(self) -> None:
        self._recovered = recover(self._native, self._state, self._memory)
        if self._recovered is None:
            first = {"nominal_size": int(os.environ["ROUNDEL_NOMINAL_SIZE"]), "seed": torch.initial_seed()}
            self._facts = broadcast_object(first | {"library": self._library}, 0, "protection.facts")
            return
        self._native.report_snapshot()
        self._facts = dict(self._recovered.values[RUN])
        self.require_same("library", self._library, "The run was begun with another trainer.")
        if layout := self._facts.get("buckets"):
            buckets.begin_with(layout, self.overrides)

    @property
    def nominal_size(self) -> int:
        """The number of ranks that the script's batch size and accumulation are meant for."""
        return int(self._facts["nominal_size"])

    @property
    def seed(self) -> int:
        return int(self._facts["seed"])

    @property
    def snapshot(self) -> dict[str, Any] | None:
        """The one to go on from, until training has begun. Its tensors must not be changed or kept."""
        return None if self._recovered is None else self._recovered.values

    def is_later_than(self, step: int) -> bool:
        """Whether the snapshot wins over the script's own checkpoint of `step`. If not, it is dropped."""
        if self._recovered is not None and self._recovered.header.step < step:
            self._recovered = None
        return self._recovered is not None

    def require_same(self, name: str, value: object, complaint: str) -> None:
        """Fail unless `value` is what it was when the snapshot was taken."""
        if self._recovered is not None and self._facts.get(name) != value:
            raise RuntimeError(
                f"Roundel cannot resume from step {self._facts['step']}. {complaint} {_NEW_RUN}"
            )
        self._facts[name] = value

    def give_up(self, obstacle: str) -> None:
        """The trainer goes on unprotected. All ranks must call this."""
        if self._recovered is not None:
            raise RuntimeError(f"Roundel cannot resume the trainer, because {obstacle} {_NEW_RUN}")
        self._end(until_stored=True)
        _report_unprotected(obstacle)

    def check_memory(self, weights: Sequence[torch.Tensor], trained: Sequence[torch.Tensor]) -> None:
        """A collective. It gives up unless each worker has room for two snapshots with Adam's moments."""
        needed = 2 * (sum(each.nbytes for each in weights) + sum(8 * each.numel() for each in trained))
        room = self._memory.room()
        if min(allgather_object(room, "protection.room")) < needed and self._recovered is None:
            self.give_up(f"a worker lacks the {needed / 2**30:.1f} GiB of memory that its snapshots need.")
        elif local_rank() == 0 and room > needed + _FORK_SERVER_BYTES:
            self._wants_fork_server = True

    def require_size(self, sizes: list[int]) -> None:
        """Returns only if the job has one of these sizes. Otherwise it is restarted at one."""
        self._native.announce(sizes)
        if size() not in sizes:
            _say(f"The trainer's global batch cannot be kept on {size()} ranks, but only on {sizes}.")
            self._peers.end()
            self._exit_when_asked()

    def restore_own_values(self, trainer: Trainer) -> Any:
        """Sets this rank's generators and buffers, and gives its adapter's values."""
        assert self.snapshot is not None
        count = self.snapshot_size
        own = stored_own_values(self.snapshot, rank() % count)
        own_values.write(trainer.model(), own, rank() if rank() >= count else None)
        trained = set(self._facts["trained"])
        for name, parameter in trainer.model().named_parameters():
            parameter.requires_grad_(name in trained)
        return own["trainer"]

    @property
    def snapshot_size(self) -> int:
        """How many ranks took the snapshot."""
        assert self.snapshot is not None
        return len(self.snapshot[RANKS])

    def own_values_of(self, rank: int) -> Any:
        assert self.snapshot is not None
        return stored_own_values(self.snapshot, rank)["trainer"]

    def snapshot_soon(self) -> None:
        """The trainer has done what it should not do twice, such as saving a checkpoint of its own."""
        self._next_snapshot_at = 0.0

    def between_steps(self, trainer: Trainer, step: int) -> None:
        """A collective, for when `step` steps are done with all their logging. It may end the process."""
        if not self.is_active:
            return
        if self._step is None:
            self._start(trainer, step)
            return
        self._count(step)
        action = self._native.agree(time.monotonic() >= self._next_snapshot_at)
        if action == Next.STOP:
            self._peers.end()
        if action != Next.TRAIN:
            self._take_snapshot(trainer, step, is_final=False)
        if action == Next.STOP and self.is_active:
            self._native.save(until_stored=True)
            self._exit_when_asked()

    def finish(self, trainer: Trainer, step: int) -> None:
        """A collective, for when the last step is done. It returns once that is stored."""
        if not self.is_active:
            return
        if self._step is None:
            self._start(trainer, step)
        self._count(step)
        self._take_snapshot(trainer, step, is_final=True)
        self._end(until_stored=True)

    @contextlib.contextmanager
    def failing_quickly(self) -> Iterator[None]:
        """An error within is the script's own, unless a peer is gone."""
        try:
            yield
        except Exception:
            if self.is_active:
                self._peers.exit_if_peer_is_gone()
            raise
        finally:
            self._end(until_stored=False)

    def _start(self, trainer: Trainer, step: int) -> None:
        recovered, self._recovered = self._recovered, None
        milliseconds = recovered.header.training_milliseconds if recovered else 0
        if recovered is None and not self._prepare_snapshot(trainer, Header(step, False, 0, 0)):
            return
        self._step, self._state.is_started = step, True
        self._native.start(step, milliseconds, recovered.reached_step if recovered else step)
        if recovered is not None:
            _say(f"resumed from step {step}")
        if self._wants_fork_server:
            warm.start_server()

    def _count(self, step: int) -> None:
        assert self._step is not None
        for _ in range(step - self._step):
            current_runtime().count_update(self)
        self._has_taken_step |= step > self._step
        self._step = step
        if local_rank() == 0:
            self._memory.reached_step = step

    def _take_snapshot(self, trainer: Trainer, step: int, is_final: bool) -> None:
        if "buckets" not in self._facts and self._has_taken_step:
            self._facts["buckets"] = buckets.final_layout(trainer.wrapped_model())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        began = time.monotonic()
        if not self._prepare_snapshot(trainer, Header(step, is_final, self._native.training_time, 0)):
            return
        prepared = time.monotonic()
        if local_rank() == 0 and self._state.pending is not None:
            # Only the first snapshots allocate, so that is no part of their cost.
            self._memory.reserve(self._state.pending.header.length)
        reserved = time.monotonic()
        self._native.commit()
        now = time.monotonic()
        self._costs.append(prepared - began + now - reserved)
        # A process's first snapshot takes several times as long as the rest, so it sets no interval.
        interval = statistics.median_low(self._costs) / _TIME_SHARE if len(self._costs) > 1 else 0
        # Only rank 0 keeps the time, since a rank that writes nothing would ask too often.
        self._next_snapshot_at = now + interval if rank() == 0 else float("inf")

    def _prepare_snapshot(self, trainer: Trainer, header: Header) -> bool:
        """A collective. It gives up if the state cannot be pickled."""
        model = trainer.model()
        trained = [name for name, each in model.named_parameters() if each.requires_grad]
        facts = self._facts | {"step": header.step, "is_final": header.is_final, "trained": trained}
        own, shared = own_values.read(model) | {"trainer": trainer.own_values()}, trainer.shared_values()
        ranks = allgather_object(bytes(Encoded(own).to_bytes()), "protection.ranks")
        try:
            encoded = Encoded(shared | {RUN: facts, RANKS: ranks})
        except Exception as error:
            self.give_up(f"its state cannot be pickled: {error}")
            return False
        self._state.pending = Pending(header._replace(length=encoded.length), encoded)
        return True

    def _end(self, until_stored: bool) -> None:
        if self.is_active:
            self.is_active = False
            self._peers.end()
            try:
                self._native.save(until_stored=until_stored)
            finally:
                self._native.end()

    def _exit_when_asked(self) -> NoReturn:
        """To exit with 0 unasked would say that training is complete."""
        while not self._native.is_stop_requested():
            time.sleep(0.005)
        exit_now(0)
