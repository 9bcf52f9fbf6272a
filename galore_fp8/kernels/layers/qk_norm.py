"""QK norm: an RMSNorm over each head of the queries or the keys, and then RoPE, in one pass.

Matrices here are [tokens, heads × head size], and may be ranges of a wider one's columns.
"""

from __future__ import annotations

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, multiprocessors, tier
from galore_fp8.kernels.language import ceil_div, next_power_of_2, tl, triton
from galore_fp8.kernels.layers.norm import sum_rows_kernel
from galore_fp8.kernels.layers.rope import PAIRS_PER_PROGRAM, Rotary, rotate

BACKWARD_PROGRAMS_PER_SM = 4


def norm_and_rotate(x: Tensor, weight: Tensor, eps: float, rotary: Rotary) -> Tensor:
    """`weight` is [head size]. x stays as it is, since backward cannot get it from the result."""
    out = x.new_empty(x.shape)
    if tier(x.device) < Tier.TRITON:
        return out.copy_(rotate((_normalized(x, len(weight), eps)[0] * weight).flatten(1), rotary))
    heads, tile = x.numel() // len(weight), _tile(x, weight)
    qk_norm_kernel[(ceil_div(heads, tile["COUNT"]),)](
        x, weight, *rotary, out, heads, x.stride(0), len(rotary.cos), eps, **tile
    )
    return out


def norm_and_rotate_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, rotary: Rotary, grad_x: Tensor
) -> Tensor:
    """Write the gradient of x to `grad_x`, and return that of `weight`."""
    grad_weight, size = torch.empty_like(weight), len(weight)
    if tier(x.device) < Tier.TRITON:
        normal, inverse_rms = _normalized(x, size, eps)
        grad = rotate(grad.float().contiguous(), Rotary(rotary.cos, -rotary.sin)).view_as(normal)
        scaled = grad * weight
        grad_x.copy_(((scaled - normal * (scaled * normal).mean(2, keepdim=True)) * inverse_rms).flatten(1))
        return grad_weight.copy_((grad * normal).sum((0, 1)))
    heads, tile = x.numel() // size, _tile(x, weight)
    programs = min(ceil_div(heads, tile["COUNT"]), BACKWARD_PROGRAMS_PER_SM * multiprocessors(x.device))
    weight_terms = x.new_empty(programs, size, dtype=torch.float32)
    qk_norm_backward_kernel[(programs,)](
        grad.contiguous(), x, weight, *rotary, grad_x, weight_terms,
        heads, x.stride(0), grad_x.stride(0), len(rotary.cos), eps, **tile,
    )  # fmt: skip
    sum_rows_kernel[(ceil_div(size, 32),)](weight_terms, grad_weight, programs, size, num_warps=8)
    return grad_weight


def _normalized(x: Tensor, size: int, eps: float) -> tuple[Tensor, Tensor]:
    heads = x.float().unflatten(1, (-1, size))
    inverse_rms = torch.rsqrt(heads.square().mean(2, keepdim=True) + eps)
    return heads * inverse_rms, inverse_rms


def _tile(x: Tensor, weight: Tensor) -> dict[str, int]:
    half = len(weight) // 2
    lanes = next_power_of_2(half)
    count = max(PAIRS_PER_PROGRAM // lanes, 1)
    return {"HEADS": x.shape[1] // len(weight), "HALF": half, "LANES": lanes, "COUNT": count}


@triton.jit
def _load_halves(first, inside, HALF: tl.constexpr):
    a, b = tl.load(first, mask=inside, other=0.0), tl.load(first + HALF, mask=inside, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _load_angles(cosines, sines, place, inside):
    cos, sin = (
        tl.load(cosines + place, mask=inside, other=0.0),
        tl.load(sines + place, mask=inside, other=0.0),
    )
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def qk_norm_kernel(
    x, weight, cosines, sines, out, heads, stride, length, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    index, lane = (tl.program_id(0) * COUNT + tl.arange(0, COUNT))[:, None], tl.arange(0, LANES)[None, :]
    row, column, inside = index // HEADS, index % HEADS * (2 * HALF) + lane, (index < heads) & (lane < HALF)
    a, b = _load_halves(x + row.to(tl.int64) * stride + column, inside, HALF)
    weight_a, weight_b = _load_halves(weight + lane, lane < HALF, HALF)
    cos, sin = _load_angles(cosines, sines, row % length * HALF + lane, inside)
    inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
    a, b = a * inverse * weight_a, b * inverse * weight_b
    first = out + index.to(tl.int64) * (2 * HALF) + lane
    tl.store(first, a * cos - b * sin, mask=inside)
    tl.store(first + HALF, b * cos + a * sin, mask=inside)


@triton.jit
def qk_norm_backward_kernel(
    grad, x, weight, cosines, sines, grad_x, weight_terms, heads, stride, grad_stride, length, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, LANES)[None, :]
    weight_a, weight_b = _load_halves(weight + lane, lane < HALF, HALF)
    terms_a, terms_b = tl.zeros((COUNT, LANES), tl.float32), tl.zeros((COUNT, LANES), tl.float32)
    for start in range(tl.program_id(0) * COUNT, heads, tl.num_programs(0) * COUNT):
        index = (start + tl.arange(0, COUNT))[:, None]
        row, column = index // HEADS, index % HEADS * (2 * HALF) + lane
        inside = (index < heads) & (lane < HALF)
        a, b = _load_halves(x + row.to(tl.int64) * stride + column, inside, HALF)
        turned_a, turned_b = _load_halves(grad + index.to(tl.int64) * (2 * HALF) + lane, inside, HALF)
        cos, sin = _load_angles(cosines, sines, row % length * HALF + lane, inside)
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        a, b = a * inverse, b * inverse
        grad_a, grad_b = turned_a * cos + turned_b * sin, turned_b * cos - turned_a * sin
        terms_a += grad_a * a
        terms_b += grad_b * b
        grad_a, grad_b = grad_a * weight_a, grad_b * weight_b
        along = (tl.sum(grad_a * a + grad_b * b, 1) / (2 * HALF))[:, None]
        first = grad_x + row.to(tl.int64) * grad_stride + column
        tl.store(first, (grad_a - a * along) * inverse, mask=inside)
        tl.store(first + HALF, (grad_b - b * along) * inverse, mask=inside)
    terms = weight_terms + tl.program_id(0) * (2 * HALF) + lane
    tl.store(terms, tl.sum(terms_a, 0)[None, :], mask=lane < HALF)
    tl.store(terms + HALF, tl.sum(terms_b, 0)[None, :], mask=lane < HALF)
