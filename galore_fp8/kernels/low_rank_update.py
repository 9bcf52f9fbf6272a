"""The up-projection of GaLore: a product whose epilogue updates the weights, so it is never stored."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.operands import fp32_product, projection_operands
from galore_fp8.kernels.product import IdentityBand, ScaledMatrices, launch_product
from galore_fp8.kernels.product_tiles import update_tiles
from galore_fp8.kernels.quantized import BLOCK
from galore_fp8.kernels.rounding import Seeds, checked_streams, round_reference, seeds_of, step_key


def _check(weights: Sequence[Tensor], left: Tensor, right: Tensor, residual: ScaledMatrices | None) -> None:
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
    weights: Sequence[Tensor],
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
        seeds: Round BF16 weights stochastically.
        residual: What `residual_terms` returned.
        band: Where a factor ends in lines of the identity. It saves time, and changes no finite result.
    """
    if not weights:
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
    weights: Sequence[Tensor], left: Tensor, right: Tensor, step_size: float, decay: float,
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
