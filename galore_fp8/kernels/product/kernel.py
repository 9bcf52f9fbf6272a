"""The tiled product behind `matmul` and the GaLore projections: one main loop and one epilogue.

    out = (source + alpha · (A Bᵀ + extra ∘ row_scale ∘ column_scale)) · keep

Every term but A Bᵀ is optional, and `out` may be `source`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import free_multiprocessors
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.product.operands import AlignedOperand, truncate_to_tf32
from galore_fp8.kernels.product.tiles import Tiles
from galore_fp8.kernels.rounding import round_to
from galore_fp8.kernels.stacks import is_finite, member


class ScaledMatrices(NamedTuple):
    """n matrices [M, N], each times its row of `row_scale` [n, M] and of `column_scale` [n, N], in fp32."""

    matrices: stacks.Matrices
    row_scale: Tensor
    column_scale: Tensor


class IdentityBand(NamedTuple):
    """A promise: the last `width` along K of A (`dim` 0) or B (`dim` 1) are lines of the identity.

    They pick the result's lines along `dim` from `start` on, wrapping around. A tile then skips all of them
    but its own. `start`, `width`, K and the number of those lines are multiples of 128.
    """

    dim: int
    start: int
    width: int


@triton.jit
def _load_tile(
    operand, stride, batch, row, k, rows, K,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, K_MAJOR: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """[ROWS, DEPTH] of an operand, zero outside it. A pointer has its batch added already."""
    if TMA:
        if K_MAJOR:
            tile = operand.load([batch, row, k]).reshape(ROWS, DEPTH)
        else:
            tile = operand.load([batch, k, row]).reshape(DEPTH, ROWS).T
    else:
        down, along = row + tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
        # The contiguous axis is masked at its padded length, which keeps the loads 16 bytes wide.
        if K_MAJOR:
            inside = (down < rows) & (along < tl.cdiv(K, 16) * 16 - k)
            tile = tl.load(operand + k + (down.to(tl.int64) * stride + along), inside, 0.0)
        else:
            inside = (down < tl.cdiv(rows, 16) * 16) & (along < K - k)
            start = operand + tl.cast(k, tl.int64) * stride
            tile = tl.load(start + (along.to(tl.int64) * stride + down), inside, 0.0)
    return tile


@triton.jit
def _widen(tile, dtype: tl.constexpr):
    if tile.dtype != dtype:
        if tile.dtype.is_fp8():
            tile = tile.to(tl.float16)  # The one conversion that every card has.
        tile = tile.to(dtype)
    return tile


@triton.jit
def tile_product(
    a, b, b_low, a_stride, b_stride, batch, row, column, M, N, K, k_start, k_steps,
    A_K_MAJOR: tl.constexpr, B_K_MAJOR: tl.constexpr, PRECISION: tl.constexpr, ACCUMULATOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    gap_start=None, gap=None,
):  # fmt: skip
    """The tile of A Bᵀ at (row, column), over `k_steps` blocks from `k_start`, stepping over any gap in K.

    Of two operand types, the narrower is widened to the other. With `b_low` this is fp32 in three TF32
    products: all of (a_high + a_low)(b_high + b_low) but the two low parts' own.
    """
    total = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    for step in range(k_steps):
        k = k_start + step * BLOCK_K
        if gap is not None:
            k += tl.where(k < gap_start, 0, gap)
        left = _load_tile(a, a_stride, batch, row, k, M, K, BLOCK_M, BLOCK_K, A_K_MAJOR, TMA)
        right = _load_tile(b, b_stride, batch, column, k, N, K, BLOCK_N, BLOCK_K, B_K_MAJOR, TMA)
        if left.dtype.primitive_bitwidth < right.dtype.primitive_bitwidth:
            left = _widen(left, right.dtype)
        elif left.dtype.primitive_bitwidth > right.dtype.primitive_bitwidth:
            right = _widen(right, left.dtype)
        if b_low is None:
            total = tl.dot(left, right.T, total, input_precision=PRECISION, out_dtype=ACCUMULATOR)
        else:
            right_low = _load_tile(b_low, b_stride, batch, column, k, N, K, BLOCK_N, BLOCK_K, B_K_MAJOR, TMA)
            left_high = truncate_to_tf32(left)
            partial = tl.dot(left - left_high, right.T, input_precision="tf32")
            partial = tl.dot(left_high, right_low.T, partial, input_precision="tf32")
            # The tensor cores' adder truncates, so a long sum is kept outside them.
            total += tl.dot(left_high, right.T, partial, input_precision="tf32")
    return total


@triton.jit
def _tile_origin(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr):
    """Tiles go down GROUP rows before they go across, so that those in flight share operands in L2."""
    per_group = GROUP * tl.cdiv(N, BLOCK_N)
    top, place = tile // per_group * GROUP, tile % per_group
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, GROUP)
    return (top + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.jit
def _prefetch(
    matrix, row, column, M, N, row_stride, column_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Start a tile on its way to L2, which takes no registers, so that a later load waits less for it."""
    STEP: tl.constexpr = 512 // matrix.dtype.element_ty.primitive_bitwidth
    place = tl.arange(0, ROWS * COLUMNS // STEP) * STEP
    rows, columns = tl.minimum(row + place // COLUMNS, M - 1), tl.minimum(column + place % COLUMNS, N - 1)
    lines = matrix + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit
def _write(
    total, out_map, out, source, extra, row_scale, column_scale, streams, key, batch, row, column,
    M, N, row_stride, column_stride, alpha, keep, SLICES: tl.constexpr,
):  # fmt: skip
    """The epilogue, in SLICES strips of columns: a whole tile of every term would not fit in registers."""
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    if SLICES > 1:
        halves = total.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            _write(
                halves[half], out_map, out, source, extra, row_scale, column_scale, streams, key, batch,
                row, column + half * (WIDTH // 2), M, N, row_stride, column_stride, alpha, keep, SLICES // 2,
            )  # fmt: skip
    else:
        rows, columns = row + tl.arange(0, HEIGHT)[:, None], column + tl.arange(0, WIDTH)[None, :]
        inside = (rows < M) & (columns < N)
        offsets = rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
        if extra is not None:
            down = tl.load(row_scale + batch * M + rows, rows < M)
            across = tl.load(column_scale + batch * N + columns, columns < N)
            total += tl.load(extra + offsets, inside).to(tl.float32) * across * down
        if out.dtype.element_ty != tl.int32:
            total = total.to(tl.float32)
        total *= alpha
        if source is not None:
            if out_map is not None:
                total += out_map.load([row, column]).to(total.dtype)
            else:
                total += tl.load(source + offsets, inside).to(total.dtype)
        if keep is not None:
            total *= keep
        index = rows.to(tl.uint32) * N + columns.to(tl.uint32)
        result = round_to(total, out.dtype.element_ty, key, streams, batch, index, 0)
        if out_map is not None:
            out_map.store([row, column], result)
        else:
            tl.store(out + offsets, result, inside)


@triton.jit(do_not_specialize=["key", "count", "band_start", "band_width"])
def _product_kernel(
    a, b, b_low, out_map, out, source, extra, row_scale, column_scale, table, gain, streams, key, count,
    M, N, K, a_stride, a_batch_stride, b_stride, b_batch_stride, row_stride, column_stride, alpha, keep,
    band_start, band_width, BAND_DIM: tl.constexpr,
    A_K_MAJOR: tl.constexpr, B_K_MAJOR: tl.constexpr, PRECISION: tl.constexpr, ACCUMULATOR: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr,
    GROUP: tl.constexpr, SLICES: tl.constexpr, SPLITS: tl.constexpr, PERSISTENT: tl.constexpr,
    ALIGNED: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Axis 0 covers the tiles of `count` products, axis 1 the parts of a split K.

    `table` has a row of distances for `out` and `source`, then one for `extra`.
    """
    if gain is not None:  # noqa: SIM102 (only the outer test is made at compile time)
        if not is_finite(tl.load(gain)):
            return
    k_steps = tl.cdiv(K, BLOCK_K * SPLITS)
    k_start = 0
    if SPLITS > 1:
        k_start = tl.program_id(1) * k_steps * BLOCK_K
        out += tl.program_id(1).to(tl.int64) * M * N
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    rounds = tl.cdiv(count * tiles - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1
    for turn in tl.range(rounds, flatten=PERSISTENT):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        batch = tile // tiles
        row, column = _tile_origin(tile % tiles, M, N, BLOCK_M, BLOCK_N, GROUP)
        if PREFETCH:
            place = member(source, table, batch, ALIGNED)
            _prefetch(place, row, column, M, N, row_stride, column_stride, BLOCK_M, BLOCK_N)
            if extra is not None:
                other = member(extra, table, count + batch, ALIGNED)
                _prefetch(other, row, column, M, N, row_stride, column_stride, BLOCK_M, BLOCK_N)
        steps, gap_start, gap = k_steps, None, None
        if BAND_DIM is not None:
            LINES: tl.constexpr = BLOCK_N if BAND_DIM else BLOCK_M
            line, lines = (column, N) if BAND_DIM else (row, M)
            gap_start, gap = K - band_width, (line + lines - band_start) % lines
            steps = (gap_start + tl.where(gap < band_width, LINES, 0)) // BLOCK_K
        total = tile_product(
            a if TMA else a + batch.to(tl.int64) * a_batch_stride,
            b if TMA else b + batch.to(tl.int64) * b_batch_stride,
            b_low if TMA or b_low is None else b_low + batch.to(tl.int64) * b_batch_stride,
            a_stride, b_stride, batch, row, column, M, N, K, k_start, steps,
            A_K_MAJOR, B_K_MAJOR, PRECISION, ACCUMULATOR, BLOCK_M, BLOCK_N, BLOCK_K, TMA, gap_start, gap,
        )  # fmt: skip
        _write(
            total, out_map, member(out, table, batch, ALIGNED),
            None if source is None else member(source, table, batch, ALIGNED),
            None if extra is None else member(extra, table, count + batch, ALIGNED),
            row_scale, column_scale, streams, key, batch, row, column, M, N,
            row_stride, column_stride, alpha, keep, SLICES,
        )  # fmt: skip


def _descriptor(data: Tensor, layout: AlignedOperand, rows: int, depth: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    shape, block = list(data.shape[-2:]), [rows, depth]
    if not layout.k_major:
        shape, block = shape[::-1], block[::-1]
    count = data.shape[0] if data.dim() == 3 else 1
    batch_stride = layout.batch_stride if count > 1 else shape[0] * layout.stride
    return TensorDescriptor(data, [count, *shape], [batch_stride, layout.stride, 1], [1, *block])


def _out_descriptor(out: Tensor, tiles: Tiles) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    block = [tiles.rows, tiles.columns // tiles.slices]
    return TensorDescriptor(out, list(out.shape), list(out.stride()), block) if tiles.tma_out else None


def loop_arguments(a: AlignedOperand, b: AlignedOperand, tiles: Tiles) -> tuple[Any, Any, Any]:
    """`a`, `b` and `b_low` as `tile_product` takes them: TMA descriptors or tensors."""
    if not tiles.tma:
        return a.data, b.data, b.low
    low = None if b.low is None else _descriptor(b.low, b, tiles.columns, tiles.depth)
    left = _descriptor(a.data, a, tiles.rows, tiles.depth)
    return left, _descriptor(b.data, b, tiles.columns, tiles.depth), low


def launch_product(
    a: AlignedOperand,
    b: AlignedOperand,
    outs: stacks.Matrices,
    tiles: Tiles,
    *,
    precision: str = "tf32",
    accumulator: torch.dtype = torch.float32,
    alpha: float = 1,
    source: Tensor | None = None,
    keep: float | None = None,
    extra: ScaledMatrices | None = None,
    gain: Tensor | None = None,
    streams: Tensor | None = None,
    key: int = 0,
    band: IdentityBand | None = None,
) -> None:
    """Write the n products of a [n, M, K] and b [n, N, K] to `outs`; n = 1 may be left out.

    `outs`, `source` and `extra` have the same strides. `source` is `outs[0]` when there are several, and
    stands for each in turn. A split K writes its parts to one contiguous out [splits, M, N].
    """
    out, count = outs[0], len(outs)
    M, N = out.shape[-2:]
    assert not tiles.tma_out or (count == 1 and (source is None or source is out))
    assert band is None or tiles.splits == 1
    band_dim, band_start, band_width = band or (None, 0, 0)
    table, aligned = None, True
    if count > 1:
        offsets = stacks.distances(outs) + (stacks.distances(extra.matrices) if extra else [])
        table, aligned = stacks.device_table(offsets, out.device), stacks.all_aligned(offsets)
    programs = count * ceil_div(M, tiles.rows) * ceil_div(N, tiles.columns)
    if tiles.resident:
        programs = min(programs, tiles.resident * free_multiprocessors(out.device))
    terms = (extra.matrices[0], extra.row_scale, extra.column_scale) if extra else (None, None, None)
    sums = {torch.float32: tl.float32, torch.float16: tl.float16, torch.int32: tl.int32}[accumulator]
    _product_kernel[programs, tiles.splits](
        *loop_arguments(a, b, tiles), _out_descriptor(out, tiles), out, source, *terms,
        table, gain, streams, key,
        count, M, N, a.data.shape[-1], a.stride, a.batch_stride, b.stride, b.batch_stride,
        *out.stride()[-2:], alpha, keep, band_start, band_width, band_dim,
        a.k_major, b.k_major, precision, sums,
        tiles.rows, tiles.columns, tiles.depth, tiles.tma, tiles.group, tiles.slices, tiles.splits,
        tiles.resident > 0, aligned, tiles.prefetch, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
