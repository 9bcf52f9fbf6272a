"""RMSProp with one number of state for each row: for an embedding or a head, one for each token."""

import math
from collections import Counter

import torch
from torch import Tensor

from galore_fp8.kernels.stacks import assign_unless_skipped
from galore_fp8.kernels.update.full_rank import full_rank_update
from galore_fp8.kernels.update.normalize import line_norms
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bucket import Bucket, Slot
from galore_fp8.optim.options import Group


class LeanBucket(Bucket[Slot]):
    """Matrices of any shapes, one at a time."""

    def __init__(self, group: Group, weights: dict[int, Weight]) -> None:
        super().__init__(group, [Slot(weight, index, i) for i, (index, weight) in enumerate(weights.items())])
        self.squares = [slot.param.new_zeros(len(slot.param), 1, dtype=torch.float32) for slot in self.slots]

    def step(self, gain: Tensor | None) -> None:
        beta, factor = self.group["betas"][1], 1.0 if gain is None else gain
        for span, step in self._runs(gain, 1):
            (slot,), (stored,) = self.slots[span], self.squares[span]
            assert slot.gradient is not None
            grad = slot.gradient.contiguous()[None]
            present = line_norms(grad, 2).mul_(factor).square_().div_(grad.shape[2])
            squares = stored.mT.lerp(present, 1 - beta)
            assign_unless_skipped(stored, squares.mT, gain)
            scales = (factor / squares.sqrt_().add_(self.group["eps"])).contiguous()
            correction = math.sqrt(1 - beta**step.count) if self.group["correct_bias"] else 1.0
            full_rank_update(
                [slot.param], grad, scales, step_size=step.rate * correction, decay=step.decay, gain=gain,
                seeds=step.seeds,
            )  # fmt: skip
            slot.steps += 1

    def tensors(self, slot: Slot) -> dict[str, Tensor]:
        return {"row_squares": self.squares[slot.position]} if slot.steps else {}

    def reset(self, slot: Slot, steps: int, started: bool) -> None:
        slot.steps = steps
        if not steps:
            self.squares[slot.position].zero_()

    def footprint(self) -> Counter[str]:
        gradients = sum(slot.param.nbytes for slot in self.slots)
        return Counter(gradients=gradients, moments=sum(squares.nbytes for squares in self.squares))
