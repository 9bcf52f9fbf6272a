"""Muon with normalised rows (NorMuon): orthogonalised momentum in which every neuron moves equally far."""

import torch
from torch import Tensor

from galore_fp8.kernels.stacks import assign_unless_skipped
from galore_fp8.kernels.update.momentum import CodedMomentum
from galore_fp8.kernels.update.normalize import line_norms, rescale
from galore_fp8.optim.rules.orthogonal import OrthogonalMomentum, orthogonal_rate
from galore_fp8.optim.rules.rule import Rotation, StackShape, Step, Storage

# A line of an orthogonalised matrix has a squared norm near 1. One that is far below this has no signal.
_SMALLEST_SQUARE = 1e-10


class Muon(OrthogonalMomentum):
    """A line is a row of a tall matrix, or a column of a wide one. Each has one second moment."""

    def __init__(self, shape: StackShape, storage: Storage, device: torch.device) -> None:
        self.across = 1 if shape.is_wide else 2
        lines = [1 if dim == self.across else size for dim, size in enumerate(shape)]
        self.squares = torch.zeros(lines, dtype=torch.float32, device=device)
        self.coded = None
        if storage == "8bit":
            codes = torch.zeros(shape, dtype=torch.int8, device=device)
            self.coded = CodedMomentum(codes, torch.zeros_like(self.squares), self.across)
        else:
            super().__init__(shape, storage, device)

    def tensors(self, index: int) -> dict[str, Tensor]:
        momentum = super().tensors(index) if self.coded is None else self.coded[index].tensors()
        return momentum | {"line_squares": self.squares[index]}

    def rate_factor(self, step: Step) -> float:
        return orthogonal_rate((self.momentum if self.coded is None else self.coded.codes).shape, step)

    def direction(self, grad: Tensor, span: slice, step: Step) -> None:
        orthogonal = self.orthogonalized(grad, (self.coded or self.momentum)[span], step)
        present = line_norms(orthogonal, self.across).square_().unsqueeze(self.across)
        squares = self.squares[span].lerp(present, 1 - step.group["betas"][1])
        assign_unless_skipped(self.squares[span], squares, step.gain)

        # The matrix keeps its norm, so the rate means what it does without this.
        weights = squares.clamp_(min=_SMALLEST_SQUARE).reciprocal_()
        totals = torch.stack([present, present * weights]).sum((2, 3), keepdim=True)
        before, after = totals if step.shard is None else step.shard.sum(totals)
        scales = weights.mul_(before / after.clamp_(min=_SMALLEST_SQUARE)).sqrt_().squeeze(self.across)
        rescale(orthogonal, grad, *((None, scales) if self.across == 1 else (scales, None)))

    def carry(self, index: int, rotate: Rotation, gain: Tensor | None) -> None:
        if self.coded is None:
            super().carry(index, rotate, gain)
        else:
            self.coded[index].store(rotate(self.coded[index].to_float(), 1), None, gain)


RULE = Muon
