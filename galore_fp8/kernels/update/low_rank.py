"""The up-projection of GaLore: a product whose epilogue updates the weights, so it is never stored."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.product.kernel import IdentityBand, ScaledMatrices, launch_product
from galore_fp8.kernels.product.operands import fp32_product, projection_operands
from galore_fp8.kernels.product.tiles import update_tiles
from galore_fp8.kernels.rounding import Seeds, checked_streams, round_reference, seeds_of, step_key
from galore_fp8.kernels.stacks import Matrices, member


def _check(weights: Matrices, left: Tensor, right: Tensor, residual: ScaledMatrices | None) -> None:
    if left.dim() != 3 or right.dim() != 3 or len(left) != len(weights):
        raise ValueError(
            f"{len(weights)} weights need factors [{len(weights)}, M, r] and [{len(weights)}, r, N], "
            f"not {list(left.shape)} and {list(right.shape)}"
        )
    (count, M, rank), N = left.shape, right.shape[2]
    stacks.check_floats("left", [left], left.shape, left.device)
    stacks.check_floats("right", [right], (count, rank, N), left.device)
    stacks.check_floats("each weight", weights, (M, N), left.device)
    if residual is not None:
        stacks.check_floats("each residual", residual.matrices, (M, N), left.device)
        if len(residual.matrices) != count:
            raise ValueError(f"{count} weights cannot take {len(residual.matrices)} residuals")


def _in_whole_tiles(band: IdentityBand | None, weight: Tensor, depth: int) -> IdentityBand | None:
    """Any other band is simply multiplied."""
    if band is None or math.gcd(band.start, band.width, depth, weight.shape[band.dim]) % BLOCK:
        return None
    return band


@torch.no_grad()
def low_rank_update(
    weights: Matrices,
    left: Tensor,
    right: Tensor,
    *,
    step_size: float,
    decay: float = 0.0,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
    allow_tf32: bool = False,
    residual: ScaledMatrices | None = None,
    band: IdentityBand | None = None,
) -> None:
    """W ← (W − step_size · (left @ right + residual))(1 − decay) for n weights [M, N], in one launch.

    Args:
        left, right: [n, M, r] and [n, r, N], of any strides. Two of one 16-bit type are multiplied in it,
            several times as fast as any other pair, which is multiplied in fp32.
        gain: Nothing changes if it is not finite. It scales nothing here: Adam has already applied it.
        seeds: Round 16-bit weights stochastically.
        residual: What `residual_terms` returned.
        band: Where a factor ends in lines of the identity. It saves time, and changes no finite result.
    """
    if len(weights) == 0:
        return
    _check(weights, left, right, residual)
    device = left.device
    stacks.check_gain(gain, device)
    streams = checked_streams(seeds, len(weights), device)
    if weights[0].numel() == 0:
        return
    if tier(device) < Tier.TRITON:
        _update_reference(weights, left, right, step_size, decay, gain, seeds, residual)
        return
    with on_device(device), stacks.contiguous(weights) as targets:
        a, b = projection_operands(left, right.mT, allow_tf32)
        tiles = update_tiles(a, b, targets[0], residual is not None)
        launch_product(
            a, b, targets, tiles, alpha=-float(step_size), source=targets[0], keep=1.0 - decay,
            extra=residual, gain=gain, streams=streams, key=step_key(seeds),
            band=_in_whole_tiles(band, targets[0], left.shape[2]),
        )  # fmt: skip


def _update_reference(
    weights: Matrices, left: Tensor, right: Tensor, step_size: float, decay: float,
    gain: Tensor | None, seeds: Seeds | None, residual: ScaledMatrices | None,
) -> None:  # fmt: skip
    for slot, weight in enumerate(weights):
        update = fp32_product(left[slot], right[slot])
        if residual is not None:
            update += (
                residual.matrices[slot] * residual.column_scale[slot] * residual.row_scale[slot, :, None]
            )
        updated = (weight.float() - step_size * update) * (1 - decay)
        stacks.assign_unless_skipped(
            weight, round_reference(updated, weight.dtype, seeds_of(seeds, slot)), gain
        )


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


def _norms(matrices: Matrices, axis: int, weights: Tensor | None = None) -> Tensor:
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
    grads: Matrices,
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

    E is the part of a gradient that its subspace misses. For a projection on the right it is normalised
    column by column, then row by row; on the left the order is reversed. Both steps only scale lines, so the
    result is E and two vectors, which `low_rank_update` applies in its epilogue.

    `left` and `right` are the basis and R as they stand before clipping and Adam: the result does not
    depend on the gradient's scale. At full rank E is rounding error, which this would blow up. For gradients
    that are cut along the side that is not projected, `join_norms` turns a part's norms into the whole's.
    """
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    low_rank_update(grads, left, right, step_size=1.0, gain=gain, allow_tf32=allow_tf32)
    residuals = grads.contiguous() if isinstance(grads, Tensor) else [grad.contiguous() for grad in grads]
    projected = 1 if side == "right" else 0
    norms = _norms(residuals, 1 - projected)
    inner = inverse_norms(norms if join_norms is None else join_norms(norms))
    outer = inverse_norms(_norms(residuals, projected, inner))
    outer *= boost * math.sqrt(grads[0].shape[projected])
    return ScaledMatrices(residuals, *((outer, inner) if side == "right" else (inner, outer)))
