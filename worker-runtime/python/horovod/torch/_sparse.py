"""The allreduce of a sparse tensor. The ranks' entries are gathered, not added up."""

import torch
from horovod.common._calls import InFlight, Request
from horovod.common._reduce_ops import Average, Sum
from horovod.torch._calls import calls


def start_allreduce(tensor: torch.Tensor, request: Request, op: int) -> InFlight[torch.Tensor]:
    if op not in (Average, Sum):
        raise NotImplementedError("Sparse tensors can be averaged or summed. Pass sparse_as_dense=True.")
    entries = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach().to_sparse(1)

    def assemble(gathered: tuple[torch.Tensor, ...]) -> torch.Tensor:
        indices, values = gathered
        if op == Average:
            ranks, rounding = len(request.process_set.ranks), None if values.is_floating_point() else "trunc"
            values = values.div(ranks, rounding_mode=rounding)
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)

    return calls.allgather([entries.indices().T, entries.values()], request).then(assemble).start()
