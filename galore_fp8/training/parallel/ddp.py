"""Data parallelism: every rank has the whole model, and gradients are summed where they lie.

torch's DistributedDataParallel does not fit. It copies gradients into buckets of the model's size, and it
learns of them from hooks that never fire for a gradient that backward projects or writes in place.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import sparing_multiprocessors
from galore_fp8.ops.weight import Role, Weight
from galore_fp8.optim.bases import Bases, BasisRequest, find_bases
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.training.parallel.strategy import Parallel, Wire


class DataParallel(Parallel):
    """During the last micro-batch, each layer's gradients leave as soon as its backward is over."""

    allows_graphs = False

    def connect(self, optimizer: GaLoreAdamW) -> None:
        super().connect(optimizer)
        optimizer.find_bases = SharedBases(self.wire, self.world.rank)
        for bucket in optimizer.matrix_buckets:
            # Below full rank, a replica finds a direction sooner than it could be sent.
            if bucket.slots[0].weight.shard is not None or bucket.projection.side == "none":
                bucket.team = DividedWork(self.wire, self.world.rank)
        self._replicated = [weight for weight in self.model.weights() if weight.shard is None]
        self._head = [weight for weight in self._replicated if weight.role is Role.HEAD]
        self._sending: dict[Weight, Any] = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        try:
            with super().step(), contextlib.ExitStack() as self._while_sending:
                yield
            self._finish()
        finally:
            self.model.after_layer_backward = None
            self._sending = {}

    def last_micro_batch(self) -> None:
        self.model.after_layer_backward = self._send_layer

    def _send_layer(self, index: int) -> None:
        self._while_sending.enter_context(sparing_multiprocessors(self.world.collective_sms))
        self._send([*self._head, *map(Weight.of, self.model.model.layers[index].parameters())])

    def _send(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            waits = weight.role is not Role.OTHER and weight not in self._sending
            if waits and (grad := self._gradient(weight)) is not None:
                self._sending[weight] = self.wire.all_reduce(grad, async_op=True)

    @torch.no_grad()
    def _finish(self) -> None:
        self._send(self._replicated)
        # The gradients of norms and biases are too small to be worth a collective each.
        small = (self._gradient(weight) for weight in self._replicated if weight.role is Role.OTHER)
        if vectors := [grad for grad in small if grad is not None]:
            summed = self.wire.sum(torch.cat(vectors))
            torch._foreach_copy_(vectors, summed.split([len(vector) for vector in vectors]))
        for work in self._sending.values():
            work.wait()

    def _gradient(self, weight: Weight) -> Tensor | None:
        return self.optimizer.gradient_of(weight.param) if weight.learns and weight.shard is None else None


class SharedBases:
    """A `BasisFinder` that deals the matrices out to the ranks in turn, and broadcasts what they find.

    Besides sharing the work, this keeps replicas identical even if their solvers round differently.
    """

    def __init__(self, wire: Wire, rank: int) -> None:
        self.wire, self.rank = wire, rank
        self._dealt = 0

    def __call__(self, request: BasisRequest) -> Bases:
        if isinstance(request.grads, Tensor):
            return self._for_experts(request, request.grads)
        count, first = len(request.weights), request.weights[0]
        owners = [(self._dealt + i) % self.wire.ranks for i in range(count)]
        self._dealt += count
        grads = {}
        for i, owner in enumerate(owners):
            shard = request.weights[i].shard
            grad = request.grads[i] if shard is None else shard.join(request.grads[i])
            if owner == self.rank:
                grads[i] = grad

        rows, columns = first.shape
        bases = Bases(
            None if request.side == "right" else first.param.new_empty(count, rows, request.rank),
            None if request.side == "left" else first.param.new_empty(count, request.rank, columns),
        )
        # One at a time, since a batched solver's rounding may depend on what else is in the batch.
        for i, grad in grads.items():
            single = dataclasses.replace(request, weights=[first], grads=[grad], seeds=[request.seeds[i]])
            for stack, found in bases.pairs(find_bases(single)):
                stack[i] = found[0]
        for i, owner in enumerate(owners):
            for basis in bases.select(i):
                if basis is not None:
                    self.wire.broadcast(basis, owner)
        return bases

    def _for_experts(self, request: BasisRequest, grads: Tensor) -> Bases:
        """Each rank takes a run of them. Under FSDP it has no others, and keeps the bases to itself."""
        if request.weights[0].shard is not None:
            return find_bases(request)
        count, rows, columns = grads.shape
        bases = Bases(
            None if request.side == "right" else grads.new_zeros(count, rows, request.rank),
            None if request.side == "left" else grads.new_zeros(count, request.rank, columns),
        )
        mine = slice(self.rank * count // self.wire.ranks, (self.rank + 1) * count // self.wire.ranks)
        if mine.start < mine.stop:
            for stack, found in bases.pairs(find_bases(dataclasses.replace(request, grads=grads[mine]))):
                stack[mine] = found
        return bases.map(self.wire.sum)


class DividedWork:
    """A `Team`: each rank takes a run of the matrices, and all gather the results."""

    def __init__(self, wire: Wire, rank: int) -> None:
        self.wire, self.rank, self.size = wire, rank, wire.ranks

    def sum(self, tensor: Tensor) -> Tensor:
        return self.wire.sum(tensor)

    def divide(self, function: Callable[[Tensor], Tensor], stack: Tensor, *, summed: bool = False) -> Tensor:
        count, missing = len(stack), -len(stack) % self.size
        stack = F.pad(stack, (0, 0, 0, 0, 0, missing)) if missing else stack
        mine = stack.chunk(self.size)[self.rank]
        if summed:
            total = torch.empty_like(mine, dtype=torch.float32)
            self.wire.reduce_scatter(total, stack.float())
            mine = total.to(stack.dtype)
        self.wire.all_gather(stack, function(mine).contiguous())
        return stack[:count]
