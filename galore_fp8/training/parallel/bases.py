"""New bases for all ranks, each computed by one of them."""

import dataclasses

import torch
from torch import Tensor

from galore_fp8.optim.bases import Bases, BasisRequest, find_bases
from galore_fp8.optim.shards import shard_of, whole_shape
from galore_fp8.training.parallel.wire import Wire


class SharedBases:
    """A `BasisFinder` that deals the matrices out to the ranks in turn, and broadcasts what they find.

    Besides sharing the work, this keeps replicas identical even if their solvers round differently.
    """

    def __init__(self, wire: Wire, rank: int) -> None:
        self.wire, self.rank = wire, rank
        self._dealt = 0

    def __call__(self, request: BasisRequest) -> Bases:
        count, first = len(request.weights), request.weights[0]
        owners = [(self._dealt + i) % self.wire.ranks for i in range(count)]
        self._dealt += count
        grads = {}
        for i, owner in enumerate(owners):
            grad = self._whole(request.weights[i], request.grads[i])
            if owner == self.rank:
                grads[i] = grad

        rows, columns = whole_shape(first)
        bases = Bases(
            None if request.side == "right" else first.new_empty(count, rows, request.rank),
            None if request.side == "left" else first.new_empty(count, request.rank, columns),
        )
        # One at a time, since a batched solver's rounding may depend on what else is in the batch.
        for i, grad in grads.items():
            single = dataclasses.replace(request, weights=[grad], grads=[grad], seeds=[request.seeds[i]])
            for stack, found in bases.pairs(find_bases(single)):
                stack[i] = found[0]
        for i, owner in enumerate(owners):
            for basis in bases.select(i):
                if basis is not None:
                    self.wire.broadcast(basis, owner)
        return bases

    def _whole(self, weight: Tensor, grad: Tensor) -> Tensor:
        shard = shard_of(weight)
        if shard is None:
            return grad
        parts = grad.new_empty(self.wire.ranks * grad.shape[0], grad.shape[1])
        self.wire.all_gather(parts, grad.contiguous())
        return parts if shard.dim == 0 else torch.cat(parts.chunk(self.wire.ranks), dim=1)
