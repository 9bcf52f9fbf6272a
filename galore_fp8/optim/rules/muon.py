"""Muon with normalised rows (NorMuon): orthogonalised momentum in which every neuron moves equally far."""

import torch
from torch import Tensor

from galore_fp8.kernels.stacks import assign_unless_skipped
from galore_fp8.kernels.update.normalize import Scaled, line_norms
from galore_fp8.optim.rules.orthogonal import NONICS, OrthogonalMomentum
from galore_fp8.optim.rules.rule import StackShape, Step, Storage

# A line of an orthogonalised matrix has a squared norm near 1. One that is far below this has no signal.
_SMALLEST_SQUARE = 1e-10


class Muon(OrthogonalMomentum):
    """Each line has one second moment."""

    runs = NONICS

    def __init__(self, shape: StackShape, storage: Storage, device: torch.device) -> None:
        super().__init__(shape, storage, device)
        self.squares = self.zero_for_each_line(device)

    def tensors(self, index: int | slice) -> dict[str, Tensor]:
        return super().tensors(index) | {"line_squares": self.squares[index]}

    def direction(self, grad: Tensor, span: slice, step: Step) -> Scaled:
        orthogonal = self.orthogonalized(grad, span, step)
        present = line_norms(orthogonal, self.across).square_().unsqueeze(self.across)
        squares = self.squares[span].lerp(present, 1 - step.group["betas"][1])
        assign_unless_skipped(self.squares[span], squares, step.gain)

        # The matrix keeps its norm, so the rate means what it does without this.
        weights = squares.clamp_(min=_SMALLEST_SQUARE).reciprocal_()
        totals = torch.stack([present, present * weights]).sum((2, 3), keepdim=True)
        before, after = totals if step.shard is None else step.shard.sum(totals)
        scales = weights.mul_(before / after.clamp_(min=_SMALLEST_SQUARE)).sqrt_().squeeze(self.across)
        return Scaled(orthogonal, None, scales) if self.across == 1 else Scaled(orthogonal, scales)


RULE = Muon
