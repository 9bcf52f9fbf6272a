"""The blockwise FP8 GEMM in plain Triton, for FP8 cards other than Hopper. It takes any strides."""

from galore_fp8.kernels.dispatch import free_multiprocessors
from galore_fp8.kernels.gemm.schedule import Problem, span_at, span_count, span_tiles, tile_at
from galore_fp8.kernels.language import ceil_div, tl, triton

TILE_M, TILE_N = 64, 128


def launch_portable(problem: Problem) -> None:
    a, b, out = problem.a, problem.b, problem.out
    M, N, _, spans, _ = problem.sizes
    most_tiles = spans * ceil_div(M, TILE_M) * ceil_div(N, TILE_N)
    fp8_gemm_portable[(min(most_tiles, 2 * free_multiprocessors(out.device)),)](
        *((x, *x.stride()) for x in (a.data, a.scale, b.data, b.scale, out)),
        problem.bounds, problem.owners, *problem.sizes,
        LAYOUT=problem.layout, B_BLOCK=b.block[0], ACCUMULATE=problem.accumulate, ZERO_REST=problem.zero_rest,
        TILE_M=TILE_M, TILE_N=TILE_N, num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _rows(stack, index, row):
    """Pointers to the start of rows `row` of one matrix in `stack`, a (pointer, 3 strides) tuple."""
    return stack[0] + tl.cast(index, tl.int64) * stack[1] + row.to(tl.int64) * stack[2]


@triton.jit(do_not_specialize=["M", "spans", "groups"])
def fp8_gemm_portable(
    a, a_scale, b, b_scale, out, bounds, owners, M, N, K, spans, groups,
    LAYOUT: tl.constexpr, B_BLOCK: tl.constexpr, ACCUMULATE: tl.constexpr, ZERO_REST: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    for span in range(span_count(spans, owners)):
        first, last, k_first, k_last, a_index, b_index, out_index = span_at(
            span, (M, N, K, spans, groups), bounds, owners, LAYOUT, ZERO_REST
        )
        origin, down, across = span_tiles(first, last, N, TILE_M, TILE_N)
        while tile < down * across:
            tile_row, tile_column = tile_at(tile, down, across, 16)
            row = origin + tile_row * TILE_M + tl.arange(0, TILE_M)
            column = tile_column * TILE_N + tl.arange(0, TILE_N)
            # Rows past the edge reread the last one; they are masked where the tile is stored.
            a_row, b_row = tl.minimum(row, M - 1), tl.minimum(column, N - 1)
            a_values, a_scales = _rows(a, a_index, a_row), _rows(a_scale, a_index, a_row)
            b_values, b_scales = _rows(b, b_index, b_row), _rows(b_scale, b_index, b_row // B_BLOCK)
            total = tl.zeros((TILE_M, TILE_N), tl.float32)
            for block in range(k_first, k_last):
                k = (block * 128 + tl.arange(0, 128)).to(tl.int64)
                left = tl.load(a_values[:, None] + k[None, :] * a[3], mask=k[None, :] < K, other=0.0)
                right = tl.load(b_values[None, :] + k[:, None] * b[3], mask=k[:, None] < K, other=0.0)
                left_scale = tl.load(a_scales + block * a_scale[3])
                right_scale = tl.load(b_scales + block * b_scale[3])
                total += tl.dot(left, right) * (left_scale[:, None] * right_scale[None, :])
            target = _rows(out, out_index, row)[:, None] + column.to(tl.int64)[None, :] * out[3]
            inside = ((row >= first) & (row < last))[:, None] & (column < N)[None, :]
            if ACCUMULATE:
                total += tl.load(target, mask=inside, other=0.0).to(tl.float32)
            tl.store(target, total, mask=inside)
            tile += tl.num_programs(0)
        tile -= down * across
