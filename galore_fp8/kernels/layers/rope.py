"""Rotary position embeddings: each head's halves (a, b) become (a·cos − b·sin, b·cos + a·sin).

Matrices here are [tokens, heads × head size], of whole sequences one after another.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, free_multiprocessors, tier
from galore_fp8.kernels.fp8.forms import (
    SQUARE_TILE,
    THIN_TILE,
    Form,
    Forms,
    Operand,
    emit,
    load_raw,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.fp8.quantized import BLOCK, Quantized
from galore_fp8.kernels.gemm.schedule import Tiling, choose_tiling
from galore_fp8.kernels.language import ceil_div, next_power_of_2, round_up, tl, triton

PAIRS_PER_PROGRAM = 1024


class Rotary(NamedTuple):
    """Each [sequence length, head size / 2]."""

    cos: Tensor
    sin: Tensor


def rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """The reference, which autograd can differentiate."""
    length, half = rotary.cos.shape
    cos, sin = (table[:, None].to(torch.promote_types(x.dtype, torch.float32)) for table in rotary)
    a, b = x.reshape(-1, length, x.shape[1] // (2 * half), 2 * half).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype).view(x.shape)


def rope_in_place(q: Tensor, k: Tensor, rotary: Rotary) -> None:
    """Rotate `q` and `k`, which are ranges of columns of one matrix."""
    if tier(q.device) < Tier.TRITON:
        q.copy_(rotate(q, rotary))
        k.copy_(rotate(k, rotary))
        return
    length, half = rotary.cos.shape
    q_heads, heads = q.shape[1] // (2 * half), (q.shape[1] + k.shape[1]) // (2 * half)
    lanes = next_power_of_2(half)
    heads_per_program = max(PAIRS_PER_PROGRAM // lanes, 1)
    rope_kernel[(ceil_div(len(q) * heads, heads_per_program),)](
        q, k.storage_offset() - q.storage_offset(), *rotary, len(q), q.stride(0), length,
        Q_HEADS=q_heads, HEADS=heads, HALF=half, LANES=lanes, COUNT=heads_per_program,
    )  # fmt: skip


def ends_product(x: Operand, N: int, rotary: Rotary) -> bool:
    """Whether `rope_of_product` takes x and N rows of weights: where the GEMM alone would not split K."""
    if not (isinstance(x, Quantized) and tier(x.data.device) == Tier.HOPPER and len(x.data)):
        return False
    return rotary.cos.shape[1] in (32, 64) and _tiling(x, N)[1] == 1


def rope_of_product(x: Quantized, weights: Quantized, rotary: Rotary, columns: int) -> Tensor:
    """The BF16 product `x @ weights.T` with its first `columns` rotated. They and N are whole blocks."""
    from galore_fp8.kernels.gemm.hopper_launch import launch_rotated  # Gluon has no stand-in to import

    out = x.data.new_empty(x.shape[0], weights.shape[0], dtype=torch.bfloat16)
    launch_rotated(x, weights, out, rotary, columns, _tiling(x, weights.shape[0])[0])
    return out


def _tiling(x: Quantized, N: int) -> tuple[Tiling, int]:
    return choose_tiling(x.shape[0], N, x.shape[1], 1, False, free_multiprocessors(x.data.device), True)


def rope_backward(grads: Sequence[Tensor], rotary: Rotary, wanted: Form) -> Forms:
    """The gradients of q, k and v side by side, each padded to whole blocks, the first two rotated back."""
    grad_q, grad_k, grad_v = (grad.contiguous() for grad in grads)
    height, width = grad_q.shape[0], sum(round_up(grad.shape[1], BLOCK) for grad in grads)
    out = Forms.empty((height, width), wanted, grad_q)
    length, half = rotary.cos.shape
    # How many columns stay adjacent in a head's other half and in the tables.
    run = tl.constexpr(math.gcd(half, 16))
    sizes = (height, grad_q.shape[1], grad_k.shape[1], length)
    inputs = (grad_q, grad_k, grad_v, *rotary, *sizes, tl.constexpr(half), run)
    if out.takes_hopper_kernel(grad_q):
        from galore_fp8.kernels.fp8.hopper import write_both_forms  # Gluon has no stand-in to import

        write_both_forms(_load_for_backward, _rope_backward, inputs, [out], registers=80)
        if out.plain is not None:
            _launch_backward(inputs, Forms(out.plain), height, width)
    elif out.takes_kernel(grad_q.device):
        _launch_backward(inputs, out, height, width)
    else:
        inverse = Rotary(rotary.cos, -rotary.sin)
        parts = rotate(grad_q.float(), inverse), rotate(grad_k.float(), inverse), grad_v.float()
        out.fill_reference(torch.cat([F.pad(part, (0, -part.shape[1] % BLOCK)) for part in parts], 1))
    return out


def _launch_backward(inputs: tuple[Any, ...], out: Forms, height: int, width: int) -> None:
    tile, blocks = SQUARE_TILE if out.columns else THIN_TILE, width // BLOCK
    rope_backward_kernel[(ceil_div(height, tile["ROWS"]) * blocks,)](inputs, *out.sinks(), blocks, **tile)


@triton.jit
def rope_kernel(
    q, k_start, cosines, sines, height, stride, length,
    Q_HEADS: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, LANES: tl.constexpr, COUNT: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    row, head, lane = (index // HEADS)[:, None], (index % HEADS)[:, None], tl.arange(0, LANES)[None, :]
    start = head * 2 * HALF + (head >= Q_HEADS) * (k_start - Q_HEADS * 2 * HALF)
    first = q + row.to(tl.int64) * stride + start + lane
    inside = (row < height) & (lane < HALF)
    a, b = tl.load(first, mask=inside).to(tl.float32), tl.load(first + HALF, mask=inside).to(tl.float32)
    cos = tl.load(cosines + row % length * HALF + lane, mask=inside).to(tl.float32)
    sin = tl.load(sines + row % length * HALF + lane, mask=inside).to(tl.float32)
    tl.store(first, a * cos - b * sin, mask=inside)
    tl.store(first + HALF, b * cos + a * sin, mask=inside)


@triton.jit
def _load_for_backward(inputs, row, block, column):
    """Returns the values, those of each head's other half, cos and sin, and the sign that sin takes."""
    grad_q, grad_k, grad_v, cosines, sines, height, q_width, k_width, length = inputs[:9]
    HALF: tl.constexpr = inputs[9]
    RUN: tl.constexpr = inputs[10]
    k_block = (q_width + 127) // 128
    v_block = k_block + (k_width + 127) // 128
    source, width, first_block = grad_q, q_width, 0
    if block >= v_block:
        source, width, first_block = grad_v, k_width, v_block
    elif block >= k_block:
        source, width, first_block = grad_k, k_width, k_block
    column -= first_block * 128
    partner = column // (2 * HALF) * (2 * HALF) + (column + HALF) % (2 * HALF)
    partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
    lane = tl.max_contiguous(tl.multiple_of(column % HALF, RUN), RUN)
    angle = (row % length * HALF)[:, None] + lane[None, :]
    turns = block < v_block
    return (
        load_raw(source, width, row, column, height, width),
        load_raw(source, width, row, partner, tl.where(turns, height, 0), width),
        tl.load(cosines + angle, mask=turns, other=1.0),
        tl.load(sines + angle, mask=turns, other=0.0),
        tl.where(column % (2 * HALF) < HALF, 1.0, -1.0),
    )


@triton.jit
def _rope_backward(own, other, cos, sin, sign):
    return (
        own.to(tl.float32) * cos.to(tl.float32) + other.to(tl.float32) * sin.to(tl.float32) * sign[None, :],
    )


@triton.jit
def rope_backward_kernel(inputs, plain, rows, columns, blocks, ROWS: tl.constexpr):
    row_block, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    loaded = _load_for_backward(inputs, row_block * ROWS + tile_rows(ROWS), block, tile_columns(block))
    emit(_rope_backward(*loaded)[0], row_block, block, plain, rows, columns)
