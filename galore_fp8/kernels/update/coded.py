"""The update of weights that are stored in 8 bits.

A code moves by ⌊x + u⌋, for a change of x codes and a uniform u. A block keeps its scale for as long as its
codes fit int8 and fill most of it: a new scale rounds all of them again, which adds far more noise than a
small update does.

From one update to the next, a weight's u turns by the golden ratio. Its values then cover [0, 1) evenly, and
where updates keep their sign for some steps, the errors cancel: half the variance of independent draws.
"""

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.fp8 import coded
from galore_fp8.kernels.fp8.coded import CodedMatrices, CodedMatrix, in_blocks
from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.rounding import (
    Seeds,
    checked_streams,
    noise_bits,
    noise_reference,
    seeds_of,
    step_key,
)
from galore_fp8.kernels.stacks import is_finite, member
from galore_fp8.kernels.update.normalize import TILE, tile_grid, tile_indices

_PEAK_CODE, _SMALLEST_SCALE = tl.constexpr(coded.PEAK_CODE), tl.constexpr(coded.SMALLEST_SCALE)
# Outside these, a block's largest code asks for a new scale.
_LOWEST, _HIGHEST = 104, 127
# The purposes of the noise: the change's, and a new scale's.
_MOVING, _RESCALING = 0, 3
# u is a multiple of 2⁻²³. In those units, the golden ratio's fraction, made odd so as to visit them all.
_TURN, _MANTISSA = 5184445, 2**23 - 1


@triton.jit
def _uniform(key, phase, streams, slot, index, purpose: tl.constexpr):
    """In [0, 1), and exact in fp32. An int-to-float conversion would take four times as long."""
    # The one bit that the sum may carry is set in 1.0 already.
    bits = (noise_bits(key, streams, slot, index, purpose) >> 9) + phase.to(tl.uint32)
    return (bits | 0x3F800000).to(tl.float32, bitcast=True) - 1


@triton.jit(do_not_specialize=["key", "phase"])
def _coded_update_kernel(
    codes, scales, table, directions, applied, gain, streams, key, phase, rows, columns, step_size, keep,
    ALIGNED: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr, MOVING: tl.constexpr,
    RESCALING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A tile is one block wide. `table` has a row of distances for the codes, then one for the scales."""
    if gain is not None:  # noqa: SIM102 (only this test is made at compile time)
        if not is_finite(tl.load(gain)):
            return
    slot, row, column = tile_indices(ROWS, COLUMNS)
    index, inside = row * columns + column, (row < rows) & (column < columns)
    codes = member(codes, table, slot, ALIGNED) + index
    scales = (
        member(scales, table, tl.num_programs(2) + slot, False) + row * tl.num_programs(0) + tl.program_id(0)
    )
    scale = tl.maximum(tl.load(scales, row < rows, 1.0), _SMALLEST_SCALE, tl.PropagateNan.ALL)
    offsets, rate = slot * rows * columns + index, -step_size / scale

    dither = _uniform(key, phase, streams, slot, index, MOVING)
    moved = tl.floor(tl.load(directions + offsets, inside, 0).to(tl.float32) * rate + dither)
    if applied is not None:
        moved -= tl.floor(tl.load(applied + offsets, inside, 0).to(tl.float32) * rate + dither)
    moved += tl.load(codes, inside, 0).to(tl.float32)

    # The maximum would pass over a NaN.
    peak = tl.max(tl.where(moved == moved, tl.abs(moved), float("inf")), 1, keep_dims=True)
    fits = (peak >= LOWEST) & (peak <= HIGHEST)
    ratio = tl.where(fits, 1.0, tl.maximum(peak, 1.0) / _PEAK_CODE)
    rescaled = tl.floor(moved * (1 / ratio) + _uniform(key, phase, streams, slot, index, RESCALING))
    tl.debug_barrier()  # Several warps may read a block's scale; one overwrites it.
    tl.store(codes, tl.where(fits, moved, tl.where(rescaled == rescaled, rescaled, 0.0)).to(tl.int8), inside)
    tl.store(scales, scale * ratio * keep, row < rows)


@torch.no_grad()
def coded_update(
    weights: CodedMatrices,
    directions: Tensor,
    *,
    step_size: float,
    applied: Tensor | None = None,
    decay: float = 0.0,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
    turns: int = 0,
) -> None:
    """W ← (W − step_size · (N − applied))(1 − decay) for n weights, unless `gain` is not finite.

    Args:
        directions: N [n, M, N].
        applied: The N of the call before, which had the same `seeds` and `step_size`. Its rounding is taken
            back with it, so that a sequence of calls rounds only once.
        turns: How far u has turned from where `seeds` put it. Count it up while they stay the same.
    """
    device, shape = directions.device, (len(weights), *weights[0].shape)
    stacks.check_floats("each direction", [x for x in (directions, applied) if x is not None], shape, device)
    if not isinstance(weights, CodedMatrix) and any(
        (weight.shape, weight.device) != (shape[1:], device) for weight in weights
    ):
        raise ValueError(f"each weight must be {list(shape[1:])} on {device}")
    stacks.check_gain(gain, device)
    streams = checked_streams(seeds, len(weights), device)
    phase = 0 if seeds is None else turns * _TURN & _MANTISSA
    if tier(device) < Tier.TRITON:
        for slot in range(len(weights)):
            weight, before = weights[slot], None if applied is None else applied[slot]
            own = seeds_of(seeds, slot)
            _update_reference(weight, directions[slot], before, step_size, decay, gain, own, phase)
        return
    codes = weights.codes if isinstance(weights, CodedMatrix) else [weight.codes for weight in weights]
    scales = weights.scales if isinstance(weights, CodedMatrix) else [weight.scales for weight in weights]
    offsets = stacks.distances(codes)
    table = offsets + stacks.distances(scales)
    with on_device(device):
        _coded_update_kernel[tile_grid(directions)](
            weights[0].codes, weights[0].scales, stacks.device_table(table, device), directions.contiguous(),
            None if applied is None else applied.contiguous(), gain, streams, step_key(seeds), phase,
            *shape[1:], float(step_size), 1.0 - decay, stacks.all_aligned(offsets), _LOWEST, _HIGHEST,
            _MOVING, _RESCALING, *TILE, num_warps=8,
        )  # fmt: skip


def _update_reference(
    weight: CodedMatrix, direction: Tensor, applied: Tensor | None, step_size: float, decay: float,
    gain: Tensor | None, seeds: Seeds | None, phase: int,
) -> None:  # fmt: skip
    def uniform(purpose: int) -> Tensor:
        return in_blocks((noise_reference(direction, seeds, purpose) >> 9) + phase & _MANTISSA).mul_(2.0**-23)

    scale = weight.scales.clamp(min=coded.SMALLEST_SCALE)[..., None]
    rate, dither = -step_size / scale, uniform(_MOVING)
    moved = in_blocks(direction).mul_(rate).add_(dither).floor_()
    if applied is not None:
        moved -= in_blocks(applied).mul_(rate).add_(dither).floor_()
    moved += in_blocks(weight.codes)

    peak = moved.abs().amax(-1, keepdim=True)
    fits = (peak >= _LOWEST) & (peak <= _HIGHEST)
    ratio = torch.where(fits, 1.0, peak.clamp(min=1) / coded.PEAK_CODE)
    rescaled = (moved / ratio).add_(uniform(_RESCALING)).floor_().nan_to_num_(0)
    stacks.assign_unless_skipped(weight.codes, weight.unblocked(torch.where(fits, moved, rescaled)), gain)
    stacks.assign_unless_skipped(weight.scales, (scale * ratio * (1 - decay))[..., 0], gain)
