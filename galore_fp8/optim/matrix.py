"""One low-rank weight: its bases, when they are refreshed, and how a refresh is kept or undone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from galore_fp8.ops.subspace import Subspace
from galore_fp8.optim.bases import Bases
from galore_fp8.optim.bucket import Slot
from galore_fp8.optim.step import Step


@dataclass(eq=False)
class Matrix(Slot):
    """A refresh writes the new bases in place at once, and keeps the old until the step is known to be good.

    Attributes:
        bases: Views into the bucket's stacks: P [out, r] and Q [r, in].
        subspace: What backward sees, if it projects.
        offset: The matrix is refreshed after offset, offset + gap, ... steps.
        due: The coming step refreshes it.
        refreshed: It has done so already.
        replaced: What that refresh overwrote, if there was anything.
        held_grad: The full gradient so far, where it is kept out of sight of the trainer.
    """

    bases: Bases = Bases(None, None)  # noqa: RUF009
    subspace: Subspace | None = None
    offset: int = 0
    has_bases: bool = False
    due: bool = True
    refreshed: bool = False
    replaced: Bases | None = None
    held_grad: Tensor | None = None

    @property
    def full_grad(self) -> Tensor | None:
        return self.param.grad if self.held_grad is None else self.held_grad

    def hold_grad(self) -> None:
        grad, self.param.grad = self.param.grad, None
        if grad is not None:
            self.held_grad = grad if self.held_grad is None else self.held_grad.add_(grad)

    def drop_grad(self) -> None:
        self.param.grad = self.held_grad = None

    def plan(self, gap: int) -> None:
        """Start a step: settle whether it refreshes this matrix."""
        self.due = not self.has_bases or (self.steps > 0 and (self.steps - self.offset) % gap == 0)
        self.refreshed, self.replaced = False, None
        if self.subspace is not None:
            self.subspace.refresh_due = self.due

    def install(self, bases: Bases) -> None:
        if self.has_bases:
            self.replaced = self.bases.map(Tensor.clone)
        for live, new in self.bases.pairs(bases):
            live.copy_(new)
        self.has_bases = self.refreshed = True

    def commit(self, gain: Tensor | None) -> None:
        """Keep the new bases unless the step is skipped."""
        if self.replaced is not None and gain is not None:
            for live, old in self.bases.pairs(self.replaced):
                torch.where(gain.isfinite(), live, old, out=live)

    def undo_refresh(self) -> None:
        if self.replaced is not None:
            for live, old in self.bases.pairs(self.replaced):
                live.copy_(old)
        elif self.refreshed:
            self.has_bases = False
        self.refreshed, self.replaced = False, None

    def rotation(self, grad: Tensor, step: Step) -> Callable[[Tensor, int], Tensor]:
        """What moves a moment of order 1 or 2 into the new bases, given the low-rank `grad` in them.

        Directions that the old bases did not hold have no history. Their second moment starts from
        `grad`'s, since from zero Adam would overshoot there for hundreds of steps.
        """
        assert self.replaced is not None
        new, old = self.bases.map(Tensor.float), self.replaced.map(Tensor.float)
        clipped = grad.float() if step.gain is None else grad.float() * step.gain
        along = 0 if new.left is None else 1 if new.right is None else (0, 1)
        fresh = clipped.square().mean(along, keepdim=True) * (1 - step.group["betas"][1] ** self.steps)
        if step.shard is not None:
            fresh = step.shard.sum(fresh * (step.shard.length / step.shard.whole[step.shard.dim]))

        def rotate(moment: Tensor, order: int) -> Tensor:
            known = moment.new_ones(())
            if new.left is not None and old.left is not None:
                overlap = (new.left.mT @ old.left) ** order
                moment, known = overlap @ moment, known * overlap.sum(1, keepdim=True)
            if new.right is not None and old.right is not None:
                overlap = (old.right @ new.right.mT) ** order
                moment, known = moment @ overlap, known * overlap.sum(0, keepdim=True)
            return moment if order == 1 else moment.add_((1 - known).clamp(min=0) * fresh)

        return rotate


def stagger(matrices: list[Matrix], cohorts: int | None, gap: int) -> None:
    """Deal consecutive matrices into cohorts, whose refreshes are spread evenly over the gap."""
    count = min(cohorts or 1, len(matrices))
    for position, matrix in enumerate(matrices):
        matrix.offset = position * count // len(matrices) * gap // count
