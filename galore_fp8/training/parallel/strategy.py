"""What the training loop needs of a strategy, and the collectives that the strategies count."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from galore_fp8.models import Decoder
from galore_fp8.ops.weight import keeping_operands
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.training.parallel.world import World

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

    def reduce_scatter(self, part: Tensor, whole: Tensor, async_op: bool = False) -> Any:
        """This rank's part, along dimension 0, of the sum of the ranks' wholes."""
        self._count(whole.nbytes)
        return _reduce_scatter(part, whole, async_op=async_op)

    def _count(self, size: int) -> None:
        self.bytes_sent += size * (self.ranks - 1) // self.ranks


class Parallel:
    """The strategy of a lone process. Build it on a model on the meta device, then `connect` its optimizer.

    Attributes:
        allows_graphs: Forward and backward may be captured in a CUDA graph.
    """

    optimizer: GaLoreAdamW
    allows_graphs = True

    def __init__(self, world: World, model: Decoder, reuse_weights: bool) -> None:
        self.world, self.model, self.wire = world, model, Wire(world.size)
        self._reused = model.weights() if reuse_weights else []

    @property
    def bytes_sent(self) -> int:
        return self.wire.bytes_sent

    def connect(self, optimizer: GaLoreAdamW) -> None:
        self.optimizer = optimizer

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wraps a step's micro-batches. After it, the optimizer's gradients are sums over the ranks."""
        with self._weights_at_rest():
            yield

    def last_micro_batch(self) -> None:
        """Say that the coming forward and backward complete the step's gradients."""

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Wraps forward passes with no backward. Every rank must run equally many."""
        with torch.no_grad(), self._weights_at_rest():
            yield

    def _weights_at_rest(self) -> contextlib.AbstractContextManager[None]:
        return keeping_operands(self._reused)
