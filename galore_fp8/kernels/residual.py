"""The part of a gradient that its subspace misses, made into an update that needs no state.

For a projection on the right, E = G − R Q is normalised column by column, then row by row, to entries of
RMS 1. On the left the order is reversed. Both steps only scale rows and columns, so the result is E and
two vectors, which `low_rank_update` applies in its epilogue.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.low_rank_update import low_rank_update
from galore_fp8.kernels.product import ScaledMatrices
from galore_fp8.kernels.stacks import member

_SMALLEST_NORM = 1e-12


@triton.jit
def _norms_kernel(
    first, table, weights, norms, lines, length, line_stride, stride,
    ALIGNED: tl.constexpr, LINES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The norms of LINES rows or columns of one matrix, whose entries are first multiplied by `weights`."""
    slot = tl.program_id(1)
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)
    starts = member(first, table, slot, ALIGNED) + line[:, None].to(tl.int64) * line_stride
    squares = tl.zeros((LINES, STEP), tl.float32)
    for start in range(0, length, STEP):
        along = start + tl.arange(0, STEP)[None, :]
        inside = (line[:, None] < lines) & (along < length)
        values = tl.load(starts + along.to(tl.int64) * stride, inside, 0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + slot * length + along, along < length, 0)
        squares += values * values
    tl.store(norms + slot * lines + line, tl.sqrt(tl.sum(squares, 1)), line < lines)


def _norms(matrices: Sequence[Tensor], axis: int, weights: Tensor | None = None) -> Tensor:
    """The norms along `axis` of n matrices, whose entries along it are weighted by [n, length]."""
    first = matrices[0]
    lines, length = first.shape[1 - axis], first.shape[axis]
    norms = first.new_empty((len(matrices), lines), dtype=torch.float32)
    if tier(first.device) < Tier.TRITON:
        for slot, matrix in enumerate(matrices):
            weighted = matrix.float() if weights is None else matrix * weights[slot].unsqueeze(1 - axis)
            norms[slot] = torch.linalg.vector_norm(weighted, dim=axis)
    else:
        offsets = stacks.distances(matrices)
        per_program, step = (8, 512) if axis == 1 else (64, 64)
        with on_device(first.device):
            _norms_kernel[ceil_div(lines, per_program), len(matrices)](
                first, stacks.device_table(offsets, first.device), weights, norms, lines, length,
                first.stride(1 - axis), first.stride(axis), stacks.all_aligned(offsets), per_program, step,
            )  # fmt: skip
    return norms


def inverse_norms(norms: Tensor) -> Tensor:
    return norms.clamp_(min=_SMALLEST_NORM).reciprocal_()


@torch.no_grad()
def residual_terms(
    grads: Sequence[Tensor],
    left: Tensor,
    right: Tensor,
    *,
    side: Literal["left", "right"],
    boost: float,
    gain: Tensor | None = None,
    allow_tf32: bool = False,
    join_norms: Callable[[Tensor], Tensor] | None = None,
) -> ScaledMatrices:
    """Overwrite n gradients [M, N] with E = G − left @ right, and return E normalised to RMS `boost`.

    `left` and `right` are the basis and R as they stand before clipping and Adam: the result does not
    depend on the gradient's scale. At full rank E is rounding error, which this would blow up. For gradients
    that are cut along the side that is not projected, `join_norms` turns a part's norms into the whole's.
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    low_rank_update(grads, left, right, step_size=1.0, gain=gain, allow_tf32=allow_tf32)
    residuals = [grad.contiguous() for grad in grads]
    projected = 1 if side == "right" else 0
    norms = _norms(residuals, 1 - projected)
    inner = inverse_norms(norms if join_norms is None else join_norms(norms))
    outer = inverse_norms(_norms(residuals, projected, inner)).mul_(
        boost * math.sqrt(grads[0].shape[projected])
    )
    return (
        ScaledMatrices(residuals, outer, inner)
        if side == "right"
        else ScaledMatrices(residuals, inner, outer)
    )
