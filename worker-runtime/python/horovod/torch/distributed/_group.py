"""The process groups, with the methods that PyTorch's Python and C++ call."""

# The base class has overloads for convenience, which `torch.distributed` does not use.
# mypy: disable-error-code="assignment, override"

import math
import sys
import traceback
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from horovod.common import _basics
from horovod.torch.distributed import _departure, _sets, _transfers, _watchdog
from horovod.torch.distributed._futures import Origin
from horovod.torch.distributed._sequence import Sequence
from horovod.torch.distributed._transfers import Delivery, Transfer
from horovod.torch.distributed._work import Coalesced, Work
from torch._C._distributed_c10d import ProcessGroup, ReduceOp
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

Tensor = torch.Tensor

BACKEND = "roundel"
MAX_COLLECTIVES_IN_FLIGHT = 128
# For each peer and tag. Two ranks may each send all their messages before they receive any.
MAX_MESSAGES_IN_FLIGHT = 65_536

_CAPABILITIES = SimpleNamespace(
    name=lambda: BACKEND, supports_coalescing=False, supports_splitting=False, supports_time_estimate=False
)


def _only(call: str, values: Any) -> Any:
    """PyTorch passes a list of one tensor, or of one list, from the days of several GPUs in a process."""
    if isinstance(values, Tensor):
        return values
    if len(values) != 1:
        raise ValueError(f"{call} takes one tensor from each rank, not {len(values)}.")
    return values[0]


def _op_of(options: Any) -> Any:
    return ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def _is_constructing_ddp() -> bool:
    constructor = DistributedDataParallel.__init__.__code__
    return any(frame.f_code is constructor for frame, _ in traceback.walk_stack(sys._getframe()))


class Group(ProcessGroup):
    """Some ranks of the job, or all, whichever they are at the time.

    Args:
        ranks: In ascending order, or None for all.
        label: What the names of its calls begin with. It tells groups of the same ranks apart.
        timeout: How long a wait may take.
    """

    def __init__(self, ranks: tuple[int, ...] | None, label: str, timeout: timedelta) -> None:
        members = range(_basics.size()) if ranks is None else ranks
        position = members.index(_basics.rank()), len(members)
        super().__init__(*position)  # type: ignore[call-arg, arg-type]
        self._ranks, self._label, self._position = ranks, label, position
        self._name = self._description = ""
        self._engine = _basics.current_engine()
        self._collectives: Sequence | None = None
        self._messages: dict[tuple[int, int, int], Sequence] = {}
        self._coalesced: list[Work] | None = None
        self.set_timeout(timeout)

    def follow_membership(self) -> None:
        """A group of only some ranks stays behind, because their numbers may now be those of others."""
        self._collectives, self._messages, self._coalesced = None, {}, None
        if self._ranks is None:
            self._engine, self._position = _basics.current_engine(), (_basics.rank(), _basics.size())
            distributed_c10d._world.pg_group_ranks[self] = {rank: rank for rank in range(self.size())}

    # What PyTorch asks of a group. C++ looks for the names in camel case.

    def rank(self) -> int:
        return self._position[0]

    def size(self) -> int:
        return self._position[1]

    getRank, getSize = rank, size

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch sets up a group that has devices, it attaches a recorder that needs a C++ back end.
        is_set_up = self in distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_set_up else []

    def _get_backend(self, device: torch.device) -> Any:
        return _CAPABILITIES

    def set_timeout(self, timeout: timedelta) -> None:
        # In an elastic job a timeout would end the healthy ranks, and keep the one that hangs.
        self._seconds = math.inf if _basics.is_elastic() else timeout.total_seconds()

    def abort(self) -> None:
        _basics.shutdown()

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Coalesced:
        works, self._coalesced = self._coalesced or [], None
        return Coalesced(works)

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    # From calls to the engine.

    def _in_job(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise ValueError(f"There is no rank {rank} in a group of {self.size()}.")
        return rank if self._ranks is None else self._ranks[rank]

    def _open(self, call: str, ranks: tuple[int, ...], prefix: str, capacity: int) -> Sequence:
        if self._engine is not _basics.current_engine():
            raise RuntimeError(
                f"{call} was called on a group of ranks {list(ranks)} from before the job's ranks changed. "
                "Make such a group inside the function that hvd.elastic.run wraps."
            )
        if not self._engine.is_admitted():
            raise RuntimeError(
                f"{call} was called before hvd.elastic.run, where a worker that joins the job is alone. "
                "Call it inside the function that hvd.elastic.run wraps, or put its result into the state."
            )
        process_set_id = _watchdog.limited(lambda: _sets.require(ranks), call, self._seconds)
        return Sequence(self._engine, process_set_id, f"{self._label}.{prefix}", capacity)

    def _is_alone(self) -> bool:
        """Whether the process has come to join, and has not been admitted."""
        return self._collectives is None and not _basics.current_engine().is_admitted()

    def _sequence(self, call: str) -> Sequence:
        if self._collectives is None:
            ranks = self._ranks or tuple(range(self.size()))
            opened = self._open(call, ranks, "call", MAX_COLLECTIVES_IN_FLIGHT)
            # Another thread may have opened one meanwhile.
            self._collectives = self._collectives or opened
        return self._collectives

    def _submit(self, transfer: Transfer, options: Any, sequence: Sequence | None = None) -> Any:
        # This refuses a forked child, and a process that has shut down.
        _basics.current_engine()
        sequence = sequence or self._sequence(transfer.call)
        timeout = getattr(options, "timeout", None)
        # PyTorch's options have a negative timeout unless one was set.
        seconds = timeout.total_seconds() if timeout is not None and timeout.days >= 0 else self._seconds
        if not getattr(options, "asyncOp", True):
            return sequence.run(transfer, seconds)
        work = sequence.start(transfer, seconds)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _skip(self, transfer: Transfer) -> Any:
        return Work(transfer, Origin(self, ""))

    def _sizes(self, call: str, tensors: list[Tensor]) -> list[int]:
        if len(tensors) != self.size():
            raise ValueError(f"{call} needs a tensor for each of {self.size()} ranks, not {len(tensors)}.")
        return [each.numel() for each in tensors]

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The elements of each rank's part, if those have `rows` rows, or equally many."""
        total = len(tensor) if tensor.dim() else 1
        parts = rows or [total // self.size()] * self.size()
        if len(parts) != self.size() or sum(parts) != total or min(parts) < 0:
            how = f"into {list(rows)}" if rows else "evenly"
            raise ValueError(f"all_to_all_single cannot split {total} rows {how} for {self.size()} ranks.")
        return [each * math.prod(tensor.shape[1:]) for each in parts]

    def _at(self, root: int, elements: int) -> list[int]:
        self._in_job(root)
        return [elements * (rank == root) for rank in range(self.size())]

    # The collectives.

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:
        tensor = _only("all_reduce", tensors)
        return self._submit(
            _transfers.all_reduce("all_reduce", [tensor], _op_of(op if opts is None else opts)), opts
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        return self._submit(_transfers.all_reduce("all_reduce_coalesced", [*tensors], _op_of(opts)), opts)

    def reduce(self, tensors: Any, opts: Any) -> Any:
        is_root = self._in_job(opts.rootRank) == _basics.rank()
        return self._submit(_transfers.reduce(_only("reduce", tensors), _op_of(opts), is_root), opts)

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Any:
        root = opts if isinstance(opts, int) else getattr(opts, "rootRank", root)
        tensor = _only("broadcast", tensors)
        transfer = _transfers.broadcast("broadcast", tensor, self._in_job(root), root == self.rank())
        # A worker that joins gets its weights with the state.
        if self._is_alone() and _is_constructing_ddp():
            return self._skip(transfer)
        return self._submit(transfer, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        source = _only("all_gather", inputs)
        targets = outputs if source is inputs else _only("all_gather", outputs)
        delivery = Delivery(source, targets, self._sizes("all_gather", targets))
        transfer = _transfers.all_gather("all_gather", [delivery])
        # The state compares the models of a worker that joins.
        if self._is_alone() and _is_constructing_ddp():
            for target in targets:
                target.copy_(source)
            return self._skip(transfer)
        return self._submit(transfer, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        call = "all_gather_coalesced"
        deliveries = [
            Delivery(source, [*targets], self._sizes(call, [*targets]))
            for source, targets in zip(inputs, zip(*outputs, strict=True), strict=True)
        ]
        return self._submit(_transfers.all_gather(call, deliveries), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        deliveries = [
            Delivery(source, [target], [source.numel()] * self.size())
            for source, target in zip(inputs, outputs, strict=True)
        ]
        return self._submit(_transfers.all_gather("all_gather_single", deliveries), opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        call = "reduce_scatter"
        output = _only(call, outputs)
        pieces = inputs if output is outputs else _only(call, inputs)
        self._sizes(call, pieces)
        transfer = _transfers.reduce_scatter(call, [output], [pieces], _op_of(opts), *self._position)
        return self._submit(transfer, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        call, pieces = "reduce_scatter_single", [[each] for each in inputs]
        return self._submit(
            _transfers.reduce_scatter(call, outputs, pieces, _op_of(opts), *self._position), opts
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        call = "all_to_all"
        sent, received = self._sizes(call, inputs), self._sizes(call, outputs)
        return self._submit(_transfers.all_to_all(call, inputs, sent, outputs, received), opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Any:
        sent, received = self._split(input, input_rows), self._split(output, output_rows)
        return self._submit(
            _transfers.all_to_all("all_to_all_single", [input], sent, [output], received), opts
        )

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        targets = _only("gather", outputs) if opts.rootRank == self.rank() else []
        sizes = self._sizes("gather", targets) if opts.rootRank == self.rank() else [0] * self.size()
        return self._gather(_only("gather", inputs), targets, sizes, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        is_root = opts.rootRank == self.rank()
        return self._gather(input, [output] * is_root, [input.numel() * is_root] * self.size(), opts)

    def _gather(self, source: Tensor, targets: list[Tensor], sizes: list[int], opts: Any) -> Any:
        sent = self._at(opts.rootRank, source.numel())
        return self._submit(_transfers.all_to_all("gather", [source], sent, targets, sizes), opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        target = _only("scatter", outputs)
        if opts.rootRank == self.rank():
            pieces = _only("scatter", inputs)
            sent = self._sizes("scatter", pieces)
        else:
            pieces, sent = [target.new_empty(0)], [0] * self.size()
        received = self._at(opts.rootRank, target.numel())
        return self._submit(_transfers.all_to_all("scatter", pieces, sent, [target], received), opts)

    # The older names, which some callers still use.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Any:
        transfer = _transfers.barrier()
        # The others passed this barrier before they began to train.
        if self._is_alone():
            return self._skip(transfer)
        earlier = self._sequence(transfer.call).in_flight()

        def finish(outcome: object) -> None:
            for work in earlier:
                work.settle()

        transfer.finish = finish
        return self._submit(transfer, opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return self._message("send", tensors, self.rank(), peer, tag)

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return self._message("recv", tensors, peer, self.rank(), tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        raise NotImplementedError(f'The back end "{BACKEND}" cannot receive from any rank. Give recv a src.')

    def _message(self, call: str, tensors: Any, sender: int, receiver: int, tag: int) -> Any:
        """A broadcast in the set of the two ranks."""
        if sender == receiver:
            raise ValueError(f"{call} needs another rank than this one.")
        route = root, other, _ = self._in_job(sender), self._in_job(receiver), tag
        transfer = _transfers.broadcast(call, _only(call, tensors), root, sender == self.rank())
        transfer.is_message = True
        if route not in self._messages:
            pair, prefix = (min(root, other), max(root, other)), f"{root}to{other}.tag{tag}.message"
            self._messages.setdefault(route, self._open(call, pair, prefix, MAX_MESSAGES_IN_FLIGHT))
        return self._submit(transfer, None, self._messages[route])


class World(Group):
    """The default group. PyTorch leaves the making of all others to it."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__(None, "world", timeout)
        # How many groups of the same ranks have been made in this membership. PyTorch's own numbers will not
        # do, since a worker that joins has made fewer groups than the others.
        self._made: Counter[tuple[int, ...] | None] = Counter()
        self._kind = "group"

    def follow_membership(self) -> None:
        super().follow_membership()
        self._made.clear()
        # Groups from before `elastic.run` live on beside those that the training function makes again.
        self._kind = "later-group"

    def new_group(
        self, ranks: list[int], timeout: timedelta, group_name: str, group_desc: str | None, **ignored: object
    ) -> Group | None:
        if not ranks or ranks != sorted(ranks):
            raise ValueError(f"A group needs one or more ranks, in ascending order, not {ranks}.")
        members = None if len(ranks) == self.size() else tuple(ranks)
        if members is not None and not self._is_alone():
            _watchdog.limited(lambda: _sets.require(members), "new_group", self._seconds)
        if self.rank() not in ranks:
            return None
        self._made[members] += 1
        group = Group(members, f"{self._kind}{self._made[members]}", timeout)
        group.setGroupName(group_name)
        group.setGroupDesc(group_desc or "undefined")
        return group

    def shutdown(self) -> None:
        _departure.announce()
