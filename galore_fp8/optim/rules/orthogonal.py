"""Nesterov momentum, orthogonalised as in Muon. It keeps no second moment."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.momentum import CodedMomentum, add_to_momentum, unit_nesterov
from galore_fp8.kernels.update.normalize import Scaled
from galore_fp8.kernels.update.symmetric import polynomial, symmetric_product
from galore_fp8.ops.weight import Shard
from galore_fp8.optim.rules.rule import Rotation, Rule, Runs, StackShape, Step, Storage, Team

# A round on the Gram matrix alone multiplies its rounding errors by p(0)², so runs are short.
# Muon's five quintics take singular values from about 0.002 and up to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.775, 2.0315)
QUINTICS: Runs = ((_QUINTIC, _QUINTIC), (_QUINTIC, _QUINTIC), (_QUINTIC,))
# So do three rounds of degree nine, for three quarters of the arithmetic. Each lifts the least value as far
# as it can, keeps those above 0.1 above 0.2, and allows for 1 to 2% of rounding beyond its range.
NONICS: Runs = (
    ((7.161, -63.227, 201.066, -250.234, 105.947),),
    ((7.091, -61.385, 191.401, -233.558, 96.957), (7.097, -46.664, 131.812, -152.928, 61.574)),
)


class OrthogonalMomentum(Rule):
    """A line is a row of a tall matrix, or a column of a wide one. In 8 bits each has one scale."""

    # Products with an r × r result fill a GPU only several at a time.
    chunk_elements = 3 * 2**25
    runs = QUINTICS
    coded: CodedMomentum | None = None

    def __init__(self, shape: StackShape, storage: Storage, device: torch.device) -> None:
        self.shape, self.across = shape, 1 if shape.is_wide else 2
        if storage == "8bit":
            codes = torch.zeros(shape, dtype=torch.int8, device=device)
            self.coded = CodedMomentum(codes, self.zero_for_each_line(device), self.across)
        else:
            super().__init__(shape, storage, device)

    def zero_for_each_line(self, device: torch.device) -> Tensor:
        lines = [1 if dim == self.across else size for dim, size in enumerate(self.shape)]
        return torch.zeros(lines, dtype=torch.float32, device=device)

    def tensors(self, index: int | slice) -> dict[str, Tensor]:
        return super().tensors(index) if self.coded is None else self.coded[index].tensors()

    def carry(self, index: int | slice, rotate: Rotation, gain: Tensor | None) -> None:
        if self.coded is None:
            super().carry(index, rotate, gain)
        else:
            self.coded[index].store(rotate(self.coded[index].to_float(), 1), None, gain)

    @staticmethod
    def workspace(rows: int, columns: int) -> int:
        """The momentum twice and six Gram matrices, in 16 bits."""
        return 2 * (2 * rows * columns + 6 * min(rows, columns) ** 2)

    def rate_factor(self, step: Step) -> float:
        return orthogonal_rate(self.shape, step)

    def direction(self, grad: Tensor, span: slice, step: Step) -> Scaled:
        return Scaled(self.orthogonalized(grad, span, step))

    def advance(self, grad: Tensor, span: slice, *, beta: float, fades: bool, seeds: Seeds) -> None:
        """Take one part of a step's gradient, ahead of a `direction` whose step is `advanced`."""
        add_to_momentum(grad, (self.coded or self.momentum)[span], beta=beta, fades=fades, seeds=seeds)

    def orthogonalized(self, grad: Tensor, span: slice, step: Step) -> Tensor:
        unit = unit_nesterov(
            grad,
            (self.coded or self.momentum)[span],
            working_dtype(grad),
            beta=1.0 if step.advanced else step.group["betas"][0],
            gain=step.gain,
            seeds=step.seeds,
            join_norms=step.join_norms,
        )
        return orthogonalize(unit, self.runs, step.shard, step.team)


def orthogonal_rate(shape: Sequence[int], step: Step) -> float:
    """An orthonormal matrix has entries of RMS 1/√(its longer side)."""
    longer = max(shape[1:]) if step.shard is None else step.shard.whole[step.shard.dim]
    return step.group["orthogonal_rms"] * longer**0.5


def working_dtype(grad: Tensor) -> torch.dtype:
    """At unit norm fp16's range is enough, and the Gram matrices need the three bits that BF16 lacks."""
    return torch.float16 if grad.is_cuda else torch.float32


def orthogonalize(stack: Tensor, runs: Runs, shard: Shard | None = None, team: Team | None = None) -> Tensor:
    """Bring the singular values of matrices [n, a, b] of unit norm near 1. This overwrites `stack`.

    With a `shard`, they are slices along their longer side, and only matrices of the shorter side's square
    are exchanged.
    """
    if shard is None and team is not None:
        return team.divide(functools.partial(orthogonalize, runs=runs), stack)
    wide = stack.shape[1] < stack.shape[2] if shard is None else shard.dim == 1
    spare = torch.empty_like(stack)
    with torch.autocast(stack.device.type, enabled=False):
        for rounds in runs:
            gram = symmetric_product(*((stack, stack.mT) if wide else (stack.mT, stack)))
            find_factor = functools.partial(_newton_schulz_factor, rounds=rounds)
            factor = find_factor(gram) if team is None else team.divide(find_factor, gram, summed=True)
            torch.bmm(*((factor.mT, stack) if wide else (stack, factor)), out=spare)
            stack, spare = spare, stack
    return stack


def newton_schulz_flops(rows: int, columns: int, runs: Runs) -> int:
    """Of `orthogonalize`, where a symmetric product costs half."""
    rank, length = sorted((rows, columns))
    squares = sum(3 * (len(rounds) - 1) + sum(len(each) // 2 for each in rounds) for rounds in runs)
    return rank**2 * (3 * len(runs) * length + squares * rank)


def _newton_schulz_factor(gram: Tensor, rounds: Sequence[Sequence[float]]) -> Tensor:
    """F such that X F is a tall X after `rounds` of X ← X p(XᵀX), from its Gram matrix XᵀX alone.

    All of these are polynomials of one symmetric matrix, so their products are symmetric too.
    """
    factor = latest = polynomial(gram, rounds[0])
    for coefficients in rounds[1:]:
        gram = symmetric_product(latest.mT, symmetric_product(gram, latest))
        latest = polynomial(gram, coefficients)
        factor = symmetric_product(factor, latest)
    return factor


RULE = OrthogonalMomentum
