"""Adam in one pass over many tensors: m ← β₁m + (1−β₁)g, v ← β₂v + (1−β₂)g², N = m/(√v + eps).

N comes from the fp32 moments, before they are rounded for storage. Bias correction belongs in the step
size. `gain` is an fp32 scalar on the device that multiplies g; if it is not finite, nothing is written.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.rounding import (
    Seeds,
    checked_streams,
    noise_bits,
    round_reference,
    round_to,
    seeds_of,
    step_key,
)
from galore_fp8.kernels.stacks import is_finite, member
from galore_fp8.kernels.update.moments import MOMENT_BLOCK, Moments, decode, encode

_BLOCKS_PER_PROGRAM = 4


@triton.jit
def advance(grad, first, second, rate1, rate2, eps):
    """The new m, v and N in fp32. The rates are 1 − β, taken on the host: fp32 would lose their digits."""
    first = first * (1 - rate1) + grad * rate1
    second = second * (1 - rate2) + grad * rate2 * grad
    return first, second, first / (tl.sqrt(second) + eps)


def advance_reference(
    grad: Tensor, first: Tensor, second: Tensor, betas: tuple[float, float], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    first = first * betas[0] + grad * (1 - betas[0])
    second = second * betas[1] + grad * (1 - betas[1]) * grad
    return first, second, first / (second.sqrt() + eps)


@triton.jit(do_not_specialize=["key"])
def _adam_kernel(
    targets, grads, firsts, seconds, scales, headers, table, gain, streams, key,
    size, rate1, rate2, eps, step_size, keep,
    APPLY: tl.constexpr, ALIGNED: tl.constexpr, BLOCKS: tl.constexpr, MOMENT_BLOCK: tl.constexpr,
):  # fmt: skip
    """Axis 0 covers a tensor's matrices of `size` elements, axis 1 the tensors.

    With APPLY the targets are parameters, one stream each; otherwise they take N, one stream a matrix.
    `table` has a row for each of the six tensor arguments, after a row of the tensors' places in `streams`.
    """
    factor = 1.0
    if gain is not None:
        factor = tl.load(gain)
        if not is_finite(factor):
            return
    tensor, tensors = tl.program_id(1), tl.num_programs(1)
    programs = tl.cdiv(size, BLOCKS * MOMENT_BLOCK)
    matrix = (tl.program_id(0) // programs).to(tl.int64)
    block = (tl.program_id(0) % programs).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    index = block * MOMENT_BLOCK + tl.arange(0, MOMENT_BLOCK)[None, :]
    inside = index < size
    offsets = matrix * size + index
    slot = matrix
    if APPLY:
        slot, index = tl.load(table + tensor), offsets

    targets = member(targets, table, tensors + tensor, ALIGNED) + offsets
    grads = member(grads, table, 2 * tensors + tensor, ALIGNED) + offsets
    firsts = member(firsts, table, 3 * tensors + tensor, ALIGNED) + offsets
    seconds = member(seconds, table, 4 * tensors + tensor, ALIGNED) + offsets
    grad = tl.load(grads, inside, 0).to(tl.float32) * factor
    first, second = tl.load(firsts, inside, 0), tl.load(seconds, inside, 0)
    if APPLY:
        weight = tl.load(targets, inside, 0).to(tl.float32)

    if scales is None:
        first, second, result = advance(grad, first.to(tl.float32), second.to(tl.float32), rate1, rate2, eps)
        first = round_to(first, firsts.dtype.element_ty, key, streams, slot, index, 1)
        second = round_to(second, seconds.dtype.element_ty, key, streams, slot, index, 2)
    else:
        used = block * MOMENT_BLOCK < size
        block += matrix * tl.cdiv(size, MOMENT_BLOCK)
        scales = member(scales, table, 5 * tensors + tensor, False) + block
        headers = member(headers, table, 6 * tensors + tensor, False) + block
        first, second = decode(first, second, tl.load(scales, used, 0), tl.load(headers, used, 0))
        first, second, result = advance(grad, first, second, rate1, rate2, eps)
        first, second, scale, header = encode(
            first, second, noise_bits(key, streams, slot, index, 1), noise_bits(key, streams, slot, index, 2)
        )
        tl.debug_barrier()  # Several warps may read a block's scale and header; one overwrites them.
        tl.store(scales, scale, used)
        tl.store(headers, header, used)
    tl.store(firsts, first, inside)
    tl.store(seconds, second, inside)
    if APPLY:
        weight = (weight - step_size * result) * keep
        result = round_to(weight, targets.dtype.element_ty, key, streams, slot, index, 0)
    tl.store(targets, result, inside)


def _launch(
    target: Tensor, grad: Tensor, moments: Moments, table: Sequence[Sequence[int]] | None,
    betas: tuple[float, float], eps: float, gain: Tensor | None, streams: Tensor | None, key: int,
    step_size: float = 0.0, decay: float = 0.0,
) -> None:  # fmt: skip
    size = grad.numel() // moments.matrices
    programs = moments.matrices * ceil_div(size, _BLOCKS_PER_PROGRAM * MOMENT_BLOCK)
    entries = stacks.device_table([entry for row in table for entry in row], grad.device) if table else None
    with on_device(grad.device):
        _adam_kernel[programs, len(table[0]) if table else 1](
            target, grad, moments.first, moments.second, moments.scales, moments.headers, entries, gain,
            streams, key, size, 1.0 - betas[0], 1.0 - betas[1], float(eps), float(step_size), 1.0 - decay,
            APPLY=table is not None, ALIGNED=table is None or all(map(stacks.all_aligned, table[1:5])),
            BLOCKS=_BLOCKS_PER_PROGRAM, MOMENT_BLOCK=MOMENT_BLOCK,
        )  # fmt: skip


def _direction_reference(
    grad: Tensor, moments: Moments, betas: tuple[float, float], eps: float,
    gain: Tensor | None, seeds: Seeds | None,
) -> Tensor:  # fmt: skip
    clipped = grad.float() if gain is None else grad.float() * gain.reshape(())
    first, second, direction = advance_reference(clipped, *moments.to_float(), betas, eps)
    moments.store(first, second, seeds=seeds, gain=gain)
    return direction


def _check(target: Tensor, name: str, grad: Tensor, moments: Moments, device: torch.device) -> None:
    stacks.check_floats(name, [target], moments.first.shape, device)
    stacks.check_floats("grad", [grad], moments.first.shape, device)
    if any(part.device != device or not part.is_contiguous() for part in moments.tensors().values()):
        raise ValueError(f"the moments must be contiguous and on {device}")


@torch.no_grad()
def adam_direction(
    grad: Tensor,
    moments: Moments,
    out: Tensor,
    *,
    betas: tuple[float, float],
    eps: float,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
) -> None:
    """Advance `moments` by the stack `grad` [n, a, b] and write N to `out`, which may be `grad` itself."""
    _check(out, "out", grad, moments, grad.device)
    stacks.check_gain(gain, grad.device)
    streams = checked_streams(seeds, moments.matrices, grad.device)
    if grad.numel() == 0:
        return
    if tier(grad.device) < Tier.TRITON:
        stacks.assign_unless_skipped(out, _direction_reference(grad, moments, betas, eps, gain, seeds), gain)
        return
    with stacks.contiguous([out]) as (target,):
        _launch(target, grad.contiguous(), moments, None, betas, eps, gain, streams, step_key(seeds))


@torch.no_grad()
def adamw_update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    moments: Sequence[Moments],
    *,
    step_size: float,
    decay: float,
    betas: tuple[float, float],
    eps: float,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
) -> None:
    """p ← (p − step_size · N)(1 − decay) for parameters on one device; one launch a shape and dtype."""
    if not params:
        return
    device = params[0].device
    stacks.check_gain(gain, device)
    streams = checked_streams(seeds, len(params), device)
    alike = defaultdict(list)
    for slot, (param, grad, state) in enumerate(zip(params, grads, moments, strict=True)):
        _check(param, "param", grad, state, device)
        if param.numel():
            alike[param.shape, param.dtype, grad.dtype, state.first.dtype].append(slot)

    if tier(device) < Tier.TRITON:
        for slot in (slot for slots in alike.values() for slot in slots):
            param, own_seeds = params[slot], seeds_of(seeds, slot)
            direction = _direction_reference(grads[slot], moments[slot], betas, eps, gain, own_seeds)
            updated = (param.float() - step_size * direction) * (1 - decay)
            stacks.assign_unless_skipped(param, round_reference(updated, param.dtype, own_seeds), gain)
        return
    for slots in alike.values():
        with stacks.contiguous([params[slot] for slot in slots]) as targets:
            dense_grads = [grads[slot].contiguous() for slot in slots]
            state_parts = zip(*(moments[slot].tensors().values() for slot in slots), strict=True)
            table = [slots, *map(stacks.distances, (targets, dense_grads, *state_parts))]
            _launch(
                targets[0], dense_grads[0], moments[slots[0]], table, betas, eps, gain, streams,
                step_key(seeds), step_size, decay,
            )  # fmt: skip
