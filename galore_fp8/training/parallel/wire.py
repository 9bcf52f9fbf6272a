"""The collectives that carry gradients, bases and weights, and the count of what they send."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

# Newer torch has renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Wire:
    """Collectives over all ranks. With `async_op` they return the work to wait for.

    Attributes:
        bytes_sent: What an average rank has sent, if the collectives run on a ring.
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.bytes_sent = 0

    def all_reduce(self, tensor: Tensor, async_op: bool = False) -> Any:
        self._count(2 * tensor.nbytes)
        return dist.all_reduce(tensor, async_op=async_op)

    def sum(self, tensor: Tensor) -> Tensor:
        self.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self._count(tensor.nbytes)
        dist.broadcast(tensor, source)

    def all_gather(self, whole: Tensor, part: Tensor, async_op: bool = False) -> Any:
        """The ranks' parts, one after the other along dimension 0."""
        self._count(whole.nbytes)
        return _all_gather(whole, part, async_op=async_op)

    def reduce_scatter(
        self, part: Tensor, whole: Tensor, op: Any = dist.ReduceOp.SUM, async_op: bool = False
    ) -> Any:
        """This rank's part, along dimension 0, of the sum of the ranks' wholes."""
        self._count(whole.nbytes)
        return _reduce_scatter(part, whole, op, async_op=async_op)

    def _count(self, size: int) -> None:
        self.bytes_sent += size * (self.ranks - 1) // self.ranks
