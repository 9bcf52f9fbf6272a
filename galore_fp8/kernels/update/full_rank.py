"""The update of a rule that runs without a projection: one pass over n weights and their directions."""

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.rounding import Seeds, checked_streams, round_reference, round_to, seeds_of, step_key
from galore_fp8.kernels.stacks import Matrices, is_finite, member

_ELEMENTS_PER_PROGRAM = 2048


@triton.jit(do_not_specialize=["key"])
def _full_rank_kernel(
    first, table, directions, gain, streams, key, size, step_size, keep,
    ALIGNED: tl.constexpr, ELEMENTS: tl.constexpr,
):  # fmt: skip
    if gain is not None:  # noqa: SIM102 (only this test is made at compile time)
        if not is_finite(tl.load(gain)):
            return
    slot = tl.program_id(1)
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    weights, inside = member(first, table, slot, ALIGNED) + index, index < size
    direction = tl.load(directions + slot.to(tl.int64) * size + index, inside).to(tl.float32)
    weight = (tl.load(weights, inside).to(tl.float32) - step_size * direction) * keep
    tl.store(weights, round_to(weight, weights.dtype.element_ty, key, streams, slot, index, 0), inside)


@torch.no_grad()
def full_rank_update(
    weights: Matrices,
    directions: Tensor,
    *,
    step_size: float,
    decay: float = 0.0,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
) -> None:
    """W ← (W − step_size · N)(1 − decay) for n weights and their stacked N, unless `gain` is not finite."""
    device = directions.device
    stacks.check_floats("each weight", weights, directions.shape[1:], device)
    stacks.check_gain(gain, device)
    streams = checked_streams(seeds, len(weights), device)
    if tier(device) < Tier.TRITON:
        for slot, (weight, direction) in enumerate(zip(weights, directions, strict=True)):
            updated = (weight.float() - step_size * direction.float()) * (1 - decay)
            stacks.assign_unless_skipped(
                weight, round_reference(updated, weight.dtype, seeds_of(seeds, slot)), gain
            )
        return
    with on_device(device), stacks.contiguous(weights) as targets:
        offsets, size = stacks.distances(targets), targets[0].numel()
        _full_rank_kernel[ceil_div(size, _ELEMENTS_PER_PROGRAM), len(targets)](
            targets[0], stacks.device_table(offsets, device), directions.contiguous(), gain, streams,
            step_key(seeds), size, float(step_size), 1.0 - decay, stacks.all_aligned(offsets),
            _ELEMENTS_PER_PROGRAM,
        )  # fmt: skip
