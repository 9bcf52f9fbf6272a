"""Data parallelism: every rank has the whole model, and gradients are averaged where they lie.

torch's DistributedDataParallel does not fit. It copies gradients into buckets of the model's size, and it
learns of them from hooks that never fire for a gradient that backward projects or writes in place.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from galore_fp8.ops.subspace import subspace_of
from galore_fp8.optim import GaLoreAdamW
from galore_fp8.training.parallel.base import Parallel
from galore_fp8.training.parallel.bases import SharedBases


class DataParallel(Parallel):
    """During the last micro-batch, each layer's gradients leave as soon as its backward is over."""

    allows_graphs = False

    def connect(self, optimizer: GaLoreAdamW) -> None:
        super().connect(optimizer)
        optimizer.find_bases = SharedBases(self.wire, self.world.rank)
        self._trained = {param for group in optimizer.param_groups for param in group["params"]}
        self._sending: dict[Tensor, tuple[Tensor, Any]] = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        try:
            with super().step():
                yield
            self._finish()
        finally:
            self.model.after_layer_backward = None
            self._sending = {}

    def last_micro_batch(self) -> None:
        self.model.after_layer_backward = self._send_layer

    def _send_layer(self, index: int) -> None:
        head = self.model.lm_head.weight
        if head is not self.model.model.embed_tokens.weight:
            self._send([head])
        self._send(self.model.model.layers[index].parameters())

    def _send(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param.dim() > 1 and param not in self._sending and (grad := self._gradient(param)) is not None:
                self._sending[param] = grad, self.wire.all_reduce(grad, async_op=True)

    @torch.no_grad()
    def _finish(self) -> None:
        params = list(self.model.parameters())
        self._send(params)
        # The norms' gradients are too small to be worth a collective each.
        vectors = [
            grad for param in params if param.dim() == 1 and (grad := self._gradient(param)) is not None
        ]
        if vectors:
            summed = self.wire.sum(torch.cat(vectors))
            torch._foreach_copy_(vectors, summed.split([len(vector) for vector in vectors]))
        for _, work in self._sending.values():
            work.wait()
        torch._foreach_div_([grad for grad, _ in self._sending.values()] + vectors, self.world.size)

    def _gradient(self, param: Tensor) -> Tensor | None:
        subspace = subspace_of(param)
        if param not in self._trained or (subspace is not None and subspace.paused):
            return None
        return self.optimizer.gradient_of(param)
