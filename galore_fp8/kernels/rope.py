"""Rotary position embeddings: each head's halves (a, b) become (a·cos − b·sin, b·cos + a·sin).

Matrices here are [tokens, heads × head size], of whole sequences one after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.forms import Form, Forms, emit, load_tile, tile_columns, tile_rows
from galore_fp8.kernels.language import ceil_div, next_power_of_2, round_up, tl, triton
from galore_fp8.kernels.quantized import BLOCK

PAIRS_PER_PROGRAM = 1024
# (rows of a tile, warps) in backward. A transposed form needs 128 rows.
THIN_TILE = (16, 4)
SQUARE_TILE = (BLOCK, 8)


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


def rope_backward(grads: Sequence[Tensor], rotary: Rotary, wanted: Form) -> Forms:
    """The gradients of q, k and v, the first two rotated back, side by side and each padded to 128 columns."""
    grad_q, grad_k, grad_v = (grad.contiguous() for grad in grads)
    height, (length, half) = len(grad_q), rotary.cos.shape
    out = Forms.empty((height, sum(round_up(grad.shape[1], BLOCK) for grad in grads)), wanted, grad_q)
    if out.takes_kernel(grad_q.device):
        rows, warps = SQUARE_TILE if out.columns else THIN_TILE
        blocks = sum(ceil_div(grad.shape[1], BLOCK) for grad in grads)
        rope_backward_kernel[(ceil_div(height, rows) * blocks,)](
            grad_q, grad_k, grad_v, *rotary, *out.sinks(), height, grad_q.shape[1], grad_k.shape[1], length,
            HALF=half, ROWS=rows, num_warps=warps,
        )  # fmt: skip
    else:
        inverse = Rotary(rotary.cos, -rotary.sin)
        parts = rotate(grad_q.float(), inverse), rotate(grad_k.float(), inverse), grad_v.float()
        out.fill_reference(torch.cat([F.pad(part, (0, -part.shape[1] % BLOCK)) for part in parts], 1))
    return out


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
def rope_backward_kernel(
    grad_q, grad_k, grad_v, cosines, sines, plain, rows, columns, height, q_width, k_width, length,
    HALF: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    k_block = tl.cdiv(q_width, 128)
    v_block = k_block + tl.cdiv(k_width, 128)
    blocks = 2 * v_block - k_block
    row_block, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    source, width, own_block = grad_q, q_width, block
    if block >= v_block:
        source, width, own_block = grad_v, k_width, block - v_block
    elif block >= k_block:
        source, width, own_block = grad_k, k_width, block - k_block
    row, column = row_block * ROWS + tile_rows(ROWS), tile_columns(own_block)
    tile = load_tile(source, width, row, column, height, width)
    if block < v_block:
        RUN: tl.constexpr = min(HALF & -HALF, 8)  # this many columns stay adjacent in both of the next two
        partner = column // (2 * HALF) * (2 * HALF) + (column + HALF) % (2 * HALF)
        partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
        lane = tl.max_contiguous(tl.multiple_of(column % HALF, RUN), RUN)
        other = load_tile(source, width, row, partner, height, width)
        angle = (row % length * HALF)[:, None] + lane[None, :]
        cos, sin = tl.load(cosines + angle).to(tl.float32), tl.load(sines + angle).to(tl.float32)
        tile = tile * cos + other * tl.where((column % (2 * HALF) < HALF)[None, :], sin, -sin)
    emit(tile, row_block, block, plain, rows, columns)
