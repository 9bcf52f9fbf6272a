"""Nesterov momentum, orthogonalised as in Muon. It keeps no second moment."""

import torch
from torch import Tensor

from galore_fp8.kernels.update.normalize import rescale, unit_nesterov
from galore_fp8.ops.weight import Shard
from galore_fp8.optim.rules.rule import Rule, Step

# Muon's quintic: five rounds take singular values from about 0.002 and up to between 0.7 and 1.2.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# Each round on the Gram matrix alone multiplies its rounding errors by up to 12, so it is formed afresh
# between runs of rounds. In a small one the errors do not average out, and the runs are shorter.
_ROUNDS, _SMALL_ROUNDS, _SMALL_RANK = (3, 2), (2, 2, 1), 64


class OrthogonalMomentum(Rule):
    # Products with an r × r result fill a GPU only several at a time.
    chunk_elements = 3 * 2**25

    @staticmethod
    def workspace(rows: int, columns: int) -> int:
        """The momentum twice and six Gram matrices, in 16 bits."""
        return 2 * (2 * rows * columns + 6 * min(rows, columns) ** 2)

    def rate_factor(self, step: Step) -> float:
        # An orthonormal matrix has entries of RMS 1/√(its longer side).
        longer = max(self.momentum.shape[1:]) if step.shard is None else step.shard.whole[step.shard.dim]
        return step.group["orthogonal_rms"] * longer**0.5

    def direction(self, grad: Tensor, span: slice, step: Step) -> None:
        # At unit norm fp16's range is enough, and the Gram matrices need the three bits that BF16 lacks.
        dtype = torch.float16 if grad.is_cuda else torch.float32
        beta = step.group["betas"][0]
        unit = unit_nesterov(
            grad, self.momentum[span], dtype, beta=beta, gain=step.gain, join_norms=step.join_norms
        )
        rescale(orthogonalize(unit, step.shard), out=grad)


def orthogonalize(stack: Tensor, shard: Shard | None = None) -> Tensor:
    """Bring the singular values of matrices [n, a, b] of unit norm near 1. This overwrites `stack`.

    With a `shard`, they are slices along their longer side, and only the small Gram matrices are exchanged.
    """
    wide = stack.shape[1] < stack.shape[2] if shard is None else shard.dim == 1
    spare = torch.empty_like(stack)
    with torch.autocast(stack.device.type, enabled=False):
        for rounds in _SMALL_ROUNDS if stack.shape[1 if wide else 2] < _SMALL_RANK else _ROUNDS:
            gram = stack @ stack.mT if wide else stack.mT @ stack
            if shard is not None:
                gram = shard.sum(gram.float()).to(gram.dtype)
            factor = _newton_schulz_factor(gram, rounds)
            torch.bmm(*((factor.mT, stack) if wide else (stack, factor)), out=spare)
            stack, spare = spare, stack
    return stack


def _newton_schulz_factor(gram: Tensor, rounds: int) -> Tensor:
    """F such that X F is a tall X after `rounds` of X ← X p(XᵀX), from its Gram matrix XᵀX alone."""
    factor = polynomial = _polynomial(gram)
    for _ in range(rounds - 1):
        gram = polynomial.mT @ (gram @ polynomial)
        polynomial = _polynomial(gram)
        factor = factor @ polynomial
    return factor


def _polynomial(gram: Tensor) -> Tensor:
    polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    polynomial.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return polynomial


RULE = OrthogonalMomentum
