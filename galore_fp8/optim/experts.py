"""One stack of experts [E, out, in]: each has its own bases and moments, and all step in the same launches.

The stack is one parameter, so it has one step count and one turn to be refreshed. Under FSDP a rank has
whole experts, and needs no other rank to step them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.coded import CodedMatrix
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bases import BasisFinder, BasisRequest
from galore_fp8.optim.coded import DriftRun, scratch_parts
from galore_fp8.optim.galore import Matrix, MatrixBucket, is_idle
from galore_fp8.optim.options import Group
from galore_fp8.optim.rules.rule import Step, derive_seed

# Each expert rounds with noise of its own, whichever rank has it. Other parameters' streams lie below.
_STREAMS_PER_STACK = 2**14


class ExpertBucket(MatrixBucket):
    """It has one slot, and a span is a run of that slot's experts."""

    may_idle = True

    def __init__(self, group: Group, weights: dict[int, Weight]) -> None:
        super().__init__(group, weights)
        (self.stack,) = self.slots
        shard = self.stack.weight.shard
        first = (self.stack.index + 1) * _STREAMS_PER_STACK + (0 if shard is None else shard.start)
        self.streams = torch.arange(first, first + self.count, dtype=torch.int32, device=self.device)

    @property
    def count(self) -> int:
        return len(self.slots[0].param)

    @property
    def refresh_batch(self) -> int:
        return self.count

    def refresh(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        """An expert that had no tokens has shown no better bases, and keeps its own."""
        stack, group, projection = self.stack, self.group, self.projection
        if stack not in matrices or not stack.awaits_bases or (grads := stack.full_grad) is None:
            return
        seeds = [derive_seed(group["seed"], stack.steps, stack.index)]
        found = finder(
            BasisRequest([stack.weight], grads, seeds, projection.rank, projection.side, group["refresh"])
        )
        if stack.has_bases:
            idle = is_idle(grads)
            for new, old in found.pairs(stack.bases):
                torch.where(idle, old, new, out=new)
        stack.install(found)

    def step(self, gain: Tensor | None, finder: BasisFinder) -> None:
        stack = self.stack
        if stack.gradient is not None:
            self.refresh(self.slots, finder)
            stack.commit(gain)
            for span, step in self._runs(gain, self.chunk_length):
                self._update(span, self._projected(span), step)
            stack.steps += 1
            stack.plan(self.group["update_proj_gap"])
            self._select_stripe(slice(None), stack.steps)
        if self.grads is not None:
            self.grads.zero_()

    def _runs(self, gain: Tensor | None, longest: int) -> Iterator[tuple[slice, Step]]:
        team = self.team if self.stack.weight.shard is None else None
        for start in range(0, self.count, longest):
            span = slice(start, start + longest)
            yield span, Step(self.group, self.stack.steps + 1, gain, self.streams[span], team=team)

    def _projected(self, span: slice) -> Tensor:
        if self.grads is not None:
            return self.grads[span]
        grads = self._full_grads(span)
        with self._matmul_precision():
            out = grads.new_empty(len(grads), *self.projection.grad_shape)
            return self.projectors.select(span).project(grads, out)

    def _params(self, span: slice) -> Tensor:
        return self.stack.param[span]

    def _codes(self, span: slice) -> CodedMatrix:
        assert self.stack.weight.coded is not None
        return self.stack.weight.coded[span]

    def _full_grads(self, span: slice) -> Tensor:
        assert self.stack.full_grad is not None
        return self.stack.full_grad[span]

    def _carry(self, span: slice, grads: Tensor, step: Step) -> None:
        if self.stack.replaced is not None:
            self._rule().carry(span, self.stack.rotation(grads, step, span), step.gain)

    def _drift_runs(self, span: slice, step: Step) -> list[DriftRun]:
        if self.stack.refreshed:
            self._drift().restart(span, step.gain)
        bases, period = self.stack.bases.select(span), self._period(self.stack)
        return [DriftRun(part, bases.select(part), period) for part in scratch_parts(self._codes(span))]
