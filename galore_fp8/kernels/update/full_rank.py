"""The update of a rule that runs without a projection: one pass over n weights and their directions."""

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.rounding import Seeds, checked_streams, round_reference, round_to, seeds_of, step_key
from galore_fp8.kernels.stacks import Matrices, is_finite, member
from galore_fp8.kernels.update.normalize import (
    TILE,
    check_scaled,
    scaled_reference,
    scaled_tile,
    tile_grid,
    tile_indices,
)


@triton.jit(do_not_specialize=["key"])
def _full_rank_kernel(
    first, table, directions, row_scale, column_scale, gain, streams, key, rows, columns, batch_stride,
    stride, step_size, keep, ALIGNED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    if gain is not None:  # noqa: SIM102 (only this test is made at compile time)
        if not is_finite(tl.load(gain)):
            return
    slot, row, column = tile_indices(ROWS, COLUMNS)
    index, inside = row * columns + column, (row < rows) & (column < columns)
    weights = member(first, table, slot, ALIGNED) + index
    direction = scaled_tile(
        directions, row_scale, column_scale, slot, row, column, rows, columns, batch_stride, stride
    )
    weight = (tl.load(weights, inside).to(tl.float32) - step_size * direction) * keep
    tl.store(weights, round_to(weight, weights.dtype.element_ty, key, streams, slot, index, 0), inside)


@torch.no_grad()
def full_rank_update(
    weights: Matrices,
    directions: Tensor,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    *,
    step_size: float,
    decay: float = 0.0,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
) -> None:
    """W ← (W − step_size · N)(1 − decay) for n weights and their `Scaled` N, unless `gain` is not finite."""
    device = directions.device
    check_scaled(directions, row_scale, column_scale)
    stacks.check_floats("each weight", weights, directions.shape[1:], device)
    stacks.check_gain(gain, device)
    streams = checked_streams(seeds, len(weights), device)
    if tier(device) < Tier.TRITON:
        scaled = scaled_reference(directions, row_scale, column_scale)
        for slot, (weight, direction) in enumerate(zip(weights, scaled, strict=True)):
            updated = (weight.float() - step_size * direction) * (1 - decay)
            stacks.assign_unless_skipped(
                weight, round_reference(updated, weight.dtype, seeds_of(seeds, slot)), gain
            )
        return
    with on_device(device), stacks.contiguous(weights) as targets:
        offsets = stacks.distances(targets)
        _full_rank_kernel[tile_grid(directions)](
            targets[0], stacks.device_table(offsets, device), directions, row_scale, column_scale, gain,
            streams, step_key(seeds), *directions.shape[1:], *directions.stride()[:2], float(step_size),
            1.0 - decay, stacks.all_aligned(offsets), *TILE,
        )  # fmt: skip
