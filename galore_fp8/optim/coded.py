"""Applies a rule's direction to weights that are stored in 8 bits.

Rounding a change u at random to a spacing s adds a variance of about |u|·s, so a fine-tune's many tiny
steps would drown in it. But between two refreshes all steps lie in one subspace, where their sum is as small
as a momentum. From that `Drift` and a dither that stays the same, each step can take back the rounding of the
one before. The weights are then always one rounding away from where they were at the refresh plus that sum.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.coded import CodedMatrices, CodedMatrix, decode
from galore_fp8.kernels.product.kernel import ScaledMatrices
from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.coded import coded_update
from galore_fp8.optim.bases import Bases
from galore_fp8.optim.rules.rule import Step, derive_seed

# The suffix is the format's version: a state saved in another one fails to load by name.
DRIFT_CODES, DRIFT_SCALES = "drift_codes_v1", "drift_scales_v1"
# How much of the updates exists at full size at a time, unless one matrix is larger. Experts are so many
# that in small parts the GPU would wait for the host.
_SCRATCH_ELEMENTS, _SCRATCH_OF_A_STACK = 2**24, 2**27


def update_codes(
    weights: CodedMatrices,
    directions: Tensor,
    projectors: Bases,
    residual: ScaledMatrices | None,
    step_size: float,
    decay: float,
    step: Step,
) -> None:
    """W ← (W − step_size · (P N Q + residual))(1 − decay), rounded afresh."""
    for part in scratch_parts(weights):
        changes = _full_size(directions[part], projectors.select(part))
        if residual is not None:
            for change, matrix, down, across in zip(changes, *(term[part] for term in residual), strict=True):
                change.addcmul_(matrix * down[:, None], across)
        coded_update(
            weights[part], changes, step_size=step_size, decay=decay, gain=step.gain,
            seeds=_lasting_seeds(step, part), turns=step.count,
        )  # fmt: skip
        del changes  # before the next are made


class DriftRun(NamedTuple):
    """Some of a span's matrices, with their bases and a number that changes when those do."""

    part: slice
    bases: Bases
    period: int


class Drift:
    """For each of n matrices, the sum [a, b] of its updates since its last refresh, in 8 bits."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.sums = CodedMatrix.zeros(shape, device)

    def tensors(self, index: int | slice) -> dict[str, Tensor]:
        return {DRIFT_CODES: self.sums.codes[index], DRIFT_SCALES: self.sums.scales[index]}

    def restart(self, index: int | slice, gain: Tensor | None) -> None:
        """The weight stays as it is, and keeps its last rounding for good."""
        for stored in self.tensors(index).values():
            stored.mul_(0 if gain is None else ~gain.isfinite())

    def advance(
        self,
        span: slice,
        weights: CodedMatrices,
        directions: Tensor,
        runs: Sequence[DriftRun],
        step_size: float,
        step: Step,
    ) -> None:
        """W ← (W − step_size · P N Q)(1 − decay) for the matrices `span`."""
        sums, seeds = self.sums[span], step.seeds
        before = decode(sums, directions.dtype)
        coded_update(sums, directions, step_size=-step_size, gain=step.gain, seeds=seeds)
        after = decode(sums, directions.dtype)
        # Always in the same runs: the same product must come out again at the next step, to the bit.
        for part, bases, period in runs:
            coded_update(
                weights[part], _full_size(after[part], bases), applied=_full_size(before[part], bases),
                step_size=1.0, decay=step.decay, gain=step.gain, seeds=_lasting_seeds(step, part, period, 0),
            )  # fmt: skip


def _lasting_seeds(step: Step, part: slice, *period: int) -> Seeds | None:
    """The same for a whole run, or for a `period` of it."""
    return step.seeds and Seeds(derive_seed(step.group["seed"], *period), step.seeds.streams[part])


def scratch_length(elements: int, is_stack: bool) -> int:
    """How many matrices of so many `elements` are updated together."""
    return max(1, (_SCRATCH_OF_A_STACK if is_stack else _SCRATCH_ELEMENTS) // elements)


def scratch_parts(weights: CodedMatrices) -> Iterator[slice]:
    length = scratch_length(weights[0].shape.numel(), isinstance(weights, CodedMatrix))
    return (slice(start, start + length) for start in range(0, len(weights), length))


def _full_size(directions: Tensor, bases: Bases) -> Tensor:
    is_projected = any(basis is not None for basis in bases)
    return torch.matmul(*bases.factors(directions)) if is_projected else directions
