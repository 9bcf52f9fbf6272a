"""Full-rank matrices whose gradients go straight into their momentum, so that none is ever stored.

What is in a momentum cannot be taken out again. So each is copied to the host before a step first adds to
it, and comes back from there if that step is skipped or discarded.
"""

import dataclasses
import functools
from collections import Counter

import torch
from torch import Tensor

from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.normalize import Scaled
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bases import BasisFinder
from galore_fp8.optim.galore import Matrix, MatrixBucket
from galore_fp8.optim.options import Group
from galore_fp8.optim.rules.orthogonal import OrthogonalMomentum
from galore_fp8.optim.rules.rule import Step, derive_seed


class MomentumBucket(MatrixBucket):
    """Each R is one number: zero, or NaN after a gradient that was not finite. Clipping sees only that."""

    grads: Tensor

    def __init__(self, group: Group, weights: dict[int, Weight]) -> None:
        super().__init__(group, weights)
        self.grads = self._zeros(1, 1)
        self._additions: Counter[Matrix] = Counter()
        self._on_host: dict[tuple[Matrix, str], Tensor] = {}

    def project_in_backward(self) -> None:
        super().project_in_backward()
        for matrix in self.slots:
            matrix.subspace.receive = functools.partial(self._add, matrix)

    def absorb(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        for matrix in matrices:
            if (grad := matrix.full_grad) is not None:
                self._add(matrix, grad)
                matrix.param.grad = matrix.held_grad = None
            matrix.subspace.grad = self.grads[matrix.position]

    def discard(self) -> None:
        for matrix in self._additions:
            for name, live in self._rule().tensors(matrix.position).items():
                live.copy_(self._on_host[matrix, name], non_blocking=True)
        self._additions.clear()
        super().discard()

    def step(self, gain: Tensor | None, finder: BasisFinder) -> None:
        if gain is not None and not gain.isfinite():  # The host waits for the device here.
            self.discard()
        for span, step in self._runs(gain, self.chunk_length):
            matrices = self.slots[span]
            nothing = self.grads.new_zeros(len(matrices), *self.projection.grad_shape)
            self._update(span, nothing, dataclasses.replace(step, advanced=True))
            for matrix in matrices:
                matrix.steps += 1
        self._additions.clear()
        self.grads.zero_()

    def footprint(self) -> Counter[str]:
        return Counter(moments=super().footprint()["moments"])

    def _find_direction(self, grads: Tensor, span: slice, step: Step) -> Scaled:
        direction = self._direction(grads, span, step)
        for matrix, own in zip(self.slots[span], direction.stack, strict=True):
            if matrix not in self._additions:  # It is idle, and its momentum does not even fade.
                own.zero_()
        return direction

    def _add(self, matrix: Matrix, grad: Tensor) -> None:
        rule, position, earlier = self._rule(), matrix.position, self._additions[matrix]
        assert isinstance(rule, OrthogonalMomentum)
        if not earlier:
            for name, live in rule.tensors(position).items():
                if (matrix, name) not in self._on_host:
                    self._on_host[matrix, name] = torch.empty_like(
                        live, device="cpu", pin_memory=live.is_cuda
                    )
                self._on_host[matrix, name].copy_(live, non_blocking=True)
        self._additions[matrix] += 1
        if self.team is not None:
            self.team.sum(grad)
        self.grads[position] += torch.linalg.vector_norm(grad, dtype=torch.float32) * 0
        span = slice(position, position + 1)
        seeds = Seeds(derive_seed(self.group["seed"], matrix.steps, earlier), self.streams[span])
        rule.advance(grad[None], span, beta=self.group["betas"][0], fades=not earlier, seeds=seeds)
