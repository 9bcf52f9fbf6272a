"""Nesterov momentum in the subspace, orthogonalised as in Muon. It keeps no second moment."""

from collections.abc import Callable

import torch
from torch import Tensor

from galore_fp8.kernels.stacks import assign_unless_skipped
from galore_fp8.optim.rules.rule import Storage
from galore_fp8.optim.shards import Shard
from galore_fp8.optim.step import Step

# Muon's quintic: five rounds take singular values from about 0.002 and up to between 0.7 and 1.2.
_ROUNDS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


class OrthogonalMomentum:
    chunk_elements = 2**24

    def __init__(self, shape: tuple[int, ...], storage: Storage, device: torch.device) -> None:
        # One BF16 moment is as small as Adam's two in 8 bits.
        dtype = storage if isinstance(storage, torch.dtype) else torch.bfloat16
        self.momentum = torch.zeros(shape, dtype=dtype, device=device)

    def tensors(self, index: int) -> dict[str, Tensor]:
        return {"exp_avg": self.momentum[index]}

    def rate_factor(self, step: Step) -> float:
        # An orthonormal matrix has entries of RMS 1/√(its longer side).
        longer = max(self.momentum.shape[1:]) if step.shard is None else step.shard.whole[step.shard.dim]
        return step.group["orthogonal_rms"] * longer**0.5

    def direction(self, grad: Tensor, span: slice, step: Step) -> None:
        momentum, weight = self.momentum[span], 1 - step.group["betas"][0]
        clipped = grad.float() if step.gain is None else grad.float().mul_(step.gain)
        advanced = momentum.float().lerp(clipped, weight)
        assign_unless_skipped(momentum, advanced, step.gain)
        grad.copy_(orthogonalize(advanced.lerp_(clipped, weight), step.shard))

    def carry(self, index: int, rotate: Callable[[Tensor, int], Tensor], gain: Tensor | None) -> None:
        momentum = self.momentum[index]
        assign_unless_skipped(momentum, rotate(momentum.float(), 1), gain)


def orthogonalize(stack: Tensor, shard: Shard | None = None) -> Tensor:
    """Bring the singular values of each matrix of fp32 [n, a, b] near 1, by Newton-Schulz iteration.

    With a `shard`, they are slices along their longer side, and only the small Gram matrices are exchanged.
    """
    wide = stack.shape[1] < stack.shape[2] if shard is None else shard.dim == 1
    tall = stack.mT if wide else stack
    norms = torch.linalg.matrix_norm(tall, keepdim=True)
    tall = tall / (norms if shard is None else shard.norm(norms)).clamp_(min=1e-20)
    if tall.is_cuda:
        tall = tall.bfloat16()
    for _ in range(_ROUNDS):
        gram = tall.mT @ tall if shard is None else shard.sum(tall.mT @ tall)
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        # On the diagonal the linear term costs r additions, not a copy of the whole stack.
        polynomial.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        tall = tall @ polynomial
    return tall.mT if wide else tall
