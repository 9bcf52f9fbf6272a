"""The blockwise FP8 GEMM: out = A Bᵀ, with the sum over each 128 elements of K scaled and added in fp32."""

import dataclasses
from collections.abc import Iterator
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, free_multiprocessors, opaque, tier
from galore_fp8.kernels.fp8.quantized import BLOCK, E4M3, ROW_BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.gemm.portable import launch_portable
from galore_fp8.kernels.gemm.schedule import Layout, Problem, Tiling, choose_tiling, first_launch_rows
from galore_fp8.kernels.language import ceil_div, round_up, tl, triton
from galore_fp8.kernels.relaunch import Launch, Memo

OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Planning a launch takes the host several times as long as making it, and a model repeats a few dense ones.
_planned = Memo()


def blockwise_gemm(
    a: Quantized,
    b: Quantized,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: bool = False,
) -> Tensor:
    """`a @ b.T` for quantized matrices of any size. The same inputs always give the same bits.

    Args:
        a: [M, K] in 1×128 blocks.
        b: [N, K] in 128×128 blocks (weights) or 1×128 blocks (the weight gradient).
        out: [M, N] in BF16, fp16 or fp32, with any strides. If None, a new one of `out_dtype`.
        accumulate: Add to `out` rather than overwrite it.
    """
    check_operands(a, b, dims=(2, 2))
    if accumulate and out is None:
        raise ValueError("accumulate=True needs an `out` to add to")
    out = checked_output(out, (a.shape[0], b.shape[0]), out_dtype, a)
    run_gemm("dense", a, b, out, accumulate=accumulate)
    return out


def check_operands(a: Quantized, b: Quantized, dims: tuple[int, int]) -> None:
    for name, q, dim in zip("ab", (a, b), dims, strict=True):
        if not isinstance(q, Quantized):
            raise ValueError(f"{name} must be a result of quantize(), not a {type(q).__name__}")
        if q.data.dim() != dim or q.data.dtype != E4M3:
            raise ValueError(f"{name} must be {dim}-D E4M3, not {q.data.dtype} {list(q.shape)}")
        blocks = (*q.shape[:-2], ceil_div(q.shape[-2], q.block[0]), ceil_div(q.shape[-1], BLOCK))
        if q.scale.shape != blocks or q.scale.dtype != torch.float32:
            found = f"{q.scale.dtype} {list(q.scale.shape)}"
            raise ValueError(f"{name} {list(q.shape)} needs fp32 scales {list(blocks)}, not {found}")
        if q.data.device != a.data.device or q.scale.device != a.data.device:
            raise ValueError(f"a is on {a.data.device}, but {name} on {q.data.device} and {q.scale.device}")
    if a.block != ROW_BLOCK:
        raise ValueError(f"a must be quantized in (1, 128) blocks, not {a.block}")
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a {list(a.shape)} and b {list(b.shape)} differ in K, their last dimension")


def checked_output(out: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, a: Quantized) -> Tensor:
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=a.data.device)
    if out.dtype not in OUTPUT_DTYPES:
        raise ValueError(f"the output must be BF16, fp16 or fp32, not {out.dtype}")
    if out.shape != shape or out.device != a.data.device:
        raise ValueError(
            f"out must be {list(shape)} on {a.data.device}, not {list(out.shape)} on {out.device}"
        )
    return out


def run_gemm(
    layout: Layout,
    a: Quantized,
    b: Quantized,
    out: Tensor,
    *,
    bounds: Tensor | None = None,
    owners: Tensor | None = None,
    accumulate: bool = False,
    zero_rest: bool = False,
    group_rows: int | None = None,
) -> None:
    """Run any layout of `schedule` on checked operands. `group_rows`, a typical group's, picks tiles."""
    rows = a.shape[-2] if group_rows is None else group_rows
    _gemm(
        out, a.data, a.scale, b.data, b.scale, bounds, owners, layout, b.block[0], accumulate, zero_rest, rows
    )


@opaque("blockwise_gemm", mutates=("out",))
def _gemm(
    out: Tensor,
    a_data: Tensor,
    a_scale: Tensor,
    b_data: Tensor,
    b_scale: Tensor,
    bounds: Tensor | None,
    owners: Tensor | None,
    layout: str,
    b_block: int,
    accumulate: bool,
    zero_rest: bool,
    group_rows: int,
) -> None:
    operands = (a_data, b_data, a_scale, b_scale, out)
    looks = [(x.shape, x.stride(), x.data_ptr() % 16) for x in operands]
    card = (out.device, tier(out.device), free_multiprocessors(out.device))
    key = (*card, out.dtype, layout, b_block, accumulate, group_rows, *looks)
    if (repeat := _planned.get(key)) is not None:
        repeat(*operands)
        return
    a = Quantized(a_data, a_scale, ROW_BLOCK).as_stack()
    b = Quantized(b_data, b_scale, ROW_BLOCK if b_block == 1 else SQUARE_BLOCK).as_stack()
    stack = out if out.dim() == 3 else out[None]
    bounds = None if bounds is None else bounds.contiguous()
    problem = Problem(cast(Layout, layout), a, b, stack, bounds, owners, accumulate, zero_rest)
    if (repeat := _solve(problem, group_rows)) is not None:
        _planned[key] = repeat


def _solve(problem: Problem, group_rows: int) -> Launch | None:
    """This and the functions below return what `launch_hopper` does, where one such launch was all."""
    a, b, out = problem.a, problem.b, problem.out
    if out.numel() == 0:
        return None
    if tier(out.device) < Tier.FP8 or b.data.numel() == 0:
        gemm_reference(problem)
        return None
    M, N, K, _, _ = problem.sizes
    row_scaled, processors = b.block == ROW_BLOCK, free_multiprocessors(out.device)
    first = first_launch_rows(M, N, K, row_scaled, processors) if problem.layout == "dense" else M
    if first == M:
        return _run(problem, group_rows)
    for rows in (slice(0, first), slice(first, M)):
        part = Quantized(a.data[:, rows], a.scale[:, rows], ROW_BLOCK)
        _run(dataclasses.replace(problem, a=part, out=out[:, rows]), rows.stop - rows.start)
    return None


def _run(problem: Problem, group_rows: int) -> Launch | None:
    out, layout = problem.out, problem.layout
    M, N, K, _, matrices = problem.sizes
    groups = max(out.shape[0], matrices)
    depth = K // groups if layout == "depth" else K
    row_scaled, processors = problem.b.block == ROW_BLOCK, free_multiprocessors(out.device)
    tiling, splits = choose_tiling(
        max(group_rows, 1), N, depth, groups, row_scaled, processors, layout == "dense"
    )
    if splits == 1:
        return _launch(problem, tiling)
    # Too few tiles for the card: each share of K writes its own fp32 matrix, and they are summed in order.
    partials = out.new_empty((splits, round_up(M, BLOCK), round_up(N, 16)), dtype=torch.float32)[:, :M, :N]
    _launch(dataclasses.replace(problem, out=partials, accumulate=False), tiling)
    fp8_gemm_sum_shares[(ceil_div(M, 8), ceil_div(N, BLOCK))](
        partials, out, M, N, splits, *partials.stride()[:2], *out.stride()[1:], ACCUMULATE=problem.accumulate
    )
    return None


def _launch(problem: Problem, tiling: Tiling) -> Launch | None:
    if tier(problem.out.device) < Tier.HOPPER:
        launch_portable(problem)
        return None
    from galore_fp8.kernels.gemm.hopper_launch import launch_hopper  # Gluon has no stand-in to import

    return launch_hopper(problem, tiling)


@triton.jit(do_not_specialize=["M", "splits"])
def fp8_gemm_sum_shares(
    partials, out, M, N, splits, share_stride, partial_stride, row_stride, column_stride,
    ACCUMULATE: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * 8 + tl.arange(0, 8)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * 128 + tl.arange(0, 128)).to(tl.int64)[None, :]
    inside = (row < M) & (column < N)
    source, target = partials + row * partial_stride + column, out + row * row_stride + column * column_stride
    total = tl.zeros((8, 128), tl.float32)
    if ACCUMULATE:
        total = tl.load(target, mask=inside, other=0.0).to(tl.float32)
    for _ in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(source, mask=inside, other=0.0)
        source += share_stride
    tl.store(target, total, mask=inside)


def gemm_reference(problem: Problem) -> None:
    """fp32 products of the dequantized operands, in every layout."""
    if problem.out.is_meta:
        return
    with torch.autocast(problem.out.device.type, enabled=False):
        if problem.zero_rest:
            problem.out.zero_()
        for target, left, right in _products(problem):
            product = left @ right.T
            target.copy_(product.add_(target) if problem.accumulate else product)


def _products(problem: Problem) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    a, b, out = dequantize(problem.a), dequantize(problem.b), problem.out
    if problem.bounds is None:
        yield out[0], a[0], b[0]
        return
    bounds = problem.bounds.clamp(min=0).tolist()
    if problem.layout == "masked":
        for group, count in enumerate(bounds):
            yield out[group, :count], a[group, :count], b[group]
    elif problem.layout == "depth":
        for group, (first, last) in enumerate(pairwise(bounds)):
            depth = slice(first * BLOCK, last * BLOCK)
            yield out[group], a[0, :, depth], b[0, :, depth]
    else:
        owners = range(len(b)) if problem.owners is None else problem.owners[:-1].tolist()
        for group, (first, last) in zip(owners, pairwise(bounds), strict=True):
            if first < last and 0 <= group < len(b):
                yield out[0, first:last], a[0, first:last], b[group]
