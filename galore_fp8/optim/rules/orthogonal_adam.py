"""Adam's direction, orthogonalised. In a basis of the gradient, it joins SOAP's whitening to Muon's."""

import torch
from torch import Tensor

from galore_fp8.kernels.update.normalize import Scaled, line_norms, rescale
from galore_fp8.optim.rules.adam import Adam
from galore_fp8.optim.rules.orthogonal import (
    NONICS,
    OrthogonalMomentum,
    orthogonal_rate,
    orthogonalize,
    working_dtype,
)
from galore_fp8.optim.rules.rule import Step


class OrthogonalAdam(Adam):
    chunk_elements = OrthogonalMomentum.chunk_elements
    runs = NONICS
    workspace = staticmethod(OrthogonalMomentum.workspace)

    def rate_factor(self, step: Step) -> float:
        return orthogonal_rate(self.moments.first.shape, step)

    def direction(self, grad: Tensor, span: slice, step: Step) -> Scaled:
        super().direction(grad, span, step)
        norms = torch.linalg.vector_norm(line_norms(grad, 2), dim=1, keepdim=True)
        inverse = (norms if step.shard is None else step.shard.norm(norms)).clamp_(min=1e-15).reciprocal_()
        unit = torch.empty(grad.shape, dtype=working_dtype(grad), device=grad.device)
        rescale(grad, unit, inverse.expand(grad.shape[:2]).contiguous())
        return Scaled(orthogonalize(unit, self.runs, step.shard, step.team))


RULE = OrthogonalAdam
