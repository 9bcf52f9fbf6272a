"""The experts' GEMMs in 16 or 32 bits, for groups that begin and end on multiples of 128.

torch's own grouped product waits for the device, except in BF16 on a few cards.
"""

from itertools import pairwise

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div, next_power_of_2, tl, triton


def grouped_product(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """`a @ b.T` for each of G groups and a [M, K]. Operands have any strides, and `out` contiguous rows.

    With b [G, N, K], the G + 1 `offsets` divide the rows of `out` [M, N], and the rows after them are zero.
    With b [N, K], they divide K, and `out` is [G, M, N].
    """
    assert a.dtype == b.dtype and out.stride(-1) == 1
    if tier(out.device) < Tier.TRITON:
        _reference(a, b, offsets, out, accumulate)
        return
    (M, K), N, groups = a.shape, b.shape[-2], len(offsets) - 1
    columns, depth = (64, 16) if a.itemsize == 4 else (128, 64)
    grouped_product_kernel[ceil_div(M, BLOCK) * ceil_div(N, columns), groups if b.dim() == 2 else 1](
        a, b, out, offsets, M, N, K, groups, *a.stride(), *(0, *b.stride())[-3:], *(0, *out.stride())[-3:-1],
        b.dim() == 2, accumulate, next_power_of_2(groups), columns, depth, num_warps=8, num_stages=3,
    )  # fmt: skip


def _reference(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor, accumulate: bool) -> None:
    if not accumulate:
        out.zero_()
    with torch.autocast(out.device.type, enabled=False):
        for group, (first, last) in enumerate(pairwise(offsets.tolist())):
            if b.dim() == 2:
                out[group] += a[:, first:last].float() @ b[:, first:last].float().T
            else:
                out[first:last] += a[first:last].float() @ b[group].float().T


@triton.jit
def grouped_product_kernel(
    a, b, out, offsets, M, N, K, groups, a_down, a_across, b_between, b_down, b_across, out_between, out_down,
    DIVIDES_K: tl.constexpr, ACCUMULATE: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, COLUMNS)
    top = tl.program_id(0) // across * 128
    row = (top + tl.arange(0, 128)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    if DIVIDES_K:
        group = tl.program_id(1)
        first, last = tl.load(offsets + group), tl.load(offsets + group + 1)
    else:
        ends = tl.load(offsets + 1 + tl.arange(0, GROUPS), tl.arange(0, GROUPS) < groups, M)
        group = tl.sum((ends <= top).to(tl.int32))
        first, last = 0, tl.where(group < groups, K, 0)
    a, b = a + row * a_down, b + group.to(tl.int64) * b_between + column * b_down
    total = tl.zeros((128, COLUMNS), tl.float32)
    for step in range(first // DEPTH, tl.cdiv(last, DEPTH)):
        k = (step * DEPTH + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(a + k[None, :] * a_across, (row < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * b_across, (k[:, None] < K) & (column < N), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    out += group.to(tl.int64) * out_between + row * out_down + column
    if ACCUMULATE:
        total += tl.load(out, (row < M) & (column < N), 0.0).to(tl.float32)
    tl.store(out, total, (row < M) & (column < N))
