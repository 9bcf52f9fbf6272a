"""How a blockwise GEMM divides into spans and tiles. The Hopper and the portable kernel both walk this.

A span is a range of A's rows, multiplied with one matrix of B over a range of K. Every layout is a list
of spans, which the kernel reads from device memory, so group sizes never visit the host:

| Layout  | Span s                                                         | Output   |
|---------|----------------------------------------------------------------|----------|
| dense   | all rows, the s-th equal share of K                            | `out[s]` |
| offsets | rows `bounds[s-1]:bounds[s]` with `B[s-1]` or `B[owners[s-1]]` | `out`    |
| masked  | the first `bounds[s]` rows of `A[s]` with `B[s]`               | `out[s]` |
| depth   | all rows, 128-blocks `bounds[s]:bounds[s+1]` of K              | `out[s]` |

Under `offsets` the first and last span are the rows before and after all groups. Launches, tiles and
shares of K are chosen by rule: nothing is timed at run time.
"""

import functools
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK, Quantized
from galore_fp8.kernels.language import ceil_div, tl, triton

Layout = Literal["dense", "offsets", "masked", "depth"]


@dataclass(frozen=True, eq=False)
class Problem:
    """One launch. All three matrices are stacks, of one matrix where the layout has no groups.

    Attributes:
        a: [*, M, K], in 1×128 blocks.
        b: [*, N, K].
        out: [*, M, N].
        bounds: Integers whose meaning the layout gives.
        owners: The matrix of B for each range of `bounds`, or −1; then the number of ranges in use.
        zero_rest: Under `offsets`, write zeros to rows that no group owns, rather than leave them.
    """

    layout: Layout
    a: Quantized
    b: Quantized
    out: Tensor
    bounds: Tensor | None = None
    owners: Tensor | None = None
    accumulate: bool = False
    zero_rest: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """M, N, K, the number of spans, and the number of matrices in B."""
        (_, M, K), (groups, N, _), spans = self.a.shape, self.b.shape, self.out.shape[0]
        if self.layout == "offsets" and self.bounds is not None:
            spans = self.bounds.shape[0] + 1
        return M, N, K, spans, groups


@triton.jit
def span_count(spans, owners):
    if owners is not None:
        spans = tl.minimum(spans, tl.load(owners + spans - 2).to(tl.int32) + 2)
    return spans


@triton.jit
def span_at(span, sizes, bounds, owners, LAYOUT: tl.constexpr, ZERO_REST: tl.constexpr):
    """Returns its rows `first:last`, its blocks of K `k_first:k_last`, and its matrices of A, B and out.

    Bounds are clamped, so wrong ones give wrong rows and never an access outside a tensor.
    """
    M, _, K, spans, groups = sizes
    first, last, k_first, k_last = 0, M, 0, (K + 127) // 128
    a_index, b_index, out_index = 0, 0, span
    if LAYOUT == "dense":
        k_first, k_last = k_last * span // spans, k_last * (span + 1) // spans
    elif LAYOUT == "depth":
        k_first, k_last = _bound(bounds, span, k_last), _bound(bounds, span + 1, k_last)
    elif LAYOUT == "masked":
        last = _bound(bounds, span, M)
        a_index, b_index = span, span
    else:
        first = tl.where(span > 0, _bound(bounds, tl.maximum(span - 1, 0), M), 0)
        last = tl.where(span < spans - 1, _bound(bounds, tl.minimum(span, spans - 2), M), M)
        b_index, out_index = span - 1, 0
        if owners is not None:
            b_index = tl.load(owners + tl.maximum(b_index, 0)).to(tl.int32)
        owned = (span > 0) & (span < spans - 1) & (b_index >= 0) & (b_index < groups)
        b_index, k_last = tl.where(owned, b_index, 0), tl.where(owned, k_last, 0)
        if not ZERO_REST:
            last = tl.where(owned, last, first)
    return first, last, k_first, k_last, a_index, b_index, out_index


@triton.jit
def _bound(bounds, index, limit):
    return tl.minimum(tl.maximum(tl.load(bounds + index), 0), limit).to(tl.int32)


@triton.jit
def span_tiles(first, last, N, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    """Returns the row where the span's tiles begin, and how many lie down and across it.

    That row is a multiple of 4, since TMA reads the rows' scales from a 16-byte boundary.
    """
    origin = first // 4 * 4
    down = tl.where(last > first, (last - origin + TILE_M - 1) // TILE_M, 0)
    return origin, down, (N + TILE_N - 1) // TILE_N


@triton.jit
def tile_at(tile, down, across, BAND: tl.constexpr):
    """Walk bands of `BAND` tile rows column by column, so that tiles in flight share operands in L2."""
    band_first = tile // (BAND * across) * BAND
    band_rows = tl.minimum(down - band_first, BAND)
    within = tile - band_first * across
    return band_first + within % band_rows, within // band_rows


@dataclass(frozen=True)
class Tiling:
    """A tile: `warpgroups` one above the other, each with `down` × `across` panels of 64 × 128.

    Attributes:
        stages: Blocks of K in flight in shared memory.
        buffers: 8 KiB pieces of output that a warpgroup may have in flight.
        band: Tile rows that are walked together.
        cost: Microseconds for one block of K, with every SM busy.
        takes_turns: The warpgroups start their products in strict alternation. Left alone they can fall
            into step, and then both promote while the tensor cores idle.
    """

    warpgroups: int
    down: int
    across: int
    stages: int
    buffers: int
    band: int
    cost: float
    takes_turns: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.down

    @property
    def columns(self) -> int:
        return BLOCK * self.across


# Keyed by whether B has a scale for each row. Reading those costs shared memory's bandwidth, so there a
# warpgroup's two panels lie one above the other, and share them.
TILINGS = {
    False: (
        Tiling(2, 1, 2, stages=4, buffers=2, band=16, cost=0.85, takes_turns=True),
        Tiling(2, 1, 1, stages=5, buffers=2, band=16, cost=0.45, takes_turns=True),
        Tiling(1, 1, 1, stages=8, buffers=2, band=16, cost=0.32),
    ),
    True: (
        Tiling(2, 2, 1, stages=4, buffers=1, band=8, cost=1.08),
        Tiling(2, 1, 1, stages=5, buffers=2, band=16, cost=0.57),
        Tiling(1, 1, 1, stages=8, buffers=2, band=16, cost=0.38),
    ),
}
TILE_OVERHEAD_BLOCKS = 1  # filling the pipeline and writing the tile, in blocks of K
LAUNCH_MICROSECONDS = 3.0
PARTIAL_BYTES_PER_MICROSECOND = 3e6
# A last wave that leaves SMs idle is not all lost, since the busy ones get their power.
SECOND_LAUNCH_SAVING = 0.025


@functools.lru_cache(maxsize=4096)
def choose_tiling(
    rows: int, columns: int, depth: int, groups: int, row_scaled: bool, processors: int, may_split: bool
) -> tuple[Tiling, int]:
    """The tiling and the number of shares of K with the least estimated time. `rows` is one group's."""
    blocks = ceil_div(depth, BLOCK)
    splits = [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32) if n == 1 or (may_split and 4 * n <= blocks)]
    choices = [(tiling, n) for n in splits for tiling in TILINGS[row_scaled]]
    return min(choices, key=lambda choice: _microseconds(rows, columns, depth, groups, processors, *choice))


@functools.lru_cache(maxsize=4096)
def first_launch_rows(rows: int, columns: int, depth: int, row_scaled: bool, processors: int) -> int:
    """Of a dense GEMM: all its rows, or those that fill whole waves, if the rest then go faster alone."""

    def best(height: int) -> float:
        choice = choose_tiling(height, columns, depth, 1, row_scaled, processors, True)
        return _microseconds(height, columns, depth, 1, processors, *choice)

    largest = TILINGS[row_scaled][0]
    across = ceil_div(columns, largest.columns)
    waves = ceil_div(rows, largest.rows) * across // processors
    first = waves * processors // across * largest.rows
    if not 0 < first < rows:
        return rows
    apart = best(first) + best(rows - first) + LAUNCH_MICROSECONDS
    return first if apart < (1 - SECOND_LAUNCH_SAVING) * best(rows) else rows


def _microseconds(
    rows: int, columns: int, depth: int, groups: int, processors: int, tiling: Tiling, splits: int
) -> float:
    tiles = groups * splits * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    blocks = ceil_div(ceil_div(depth, BLOCK), splits) + TILE_OVERHEAD_BLOCKS
    time = ceil_div(tiles, processors) * blocks * tiling.cost
    if splits > 1:
        time += LAUNCH_MICROSECONDS + 8 * splits * rows * columns / PARTIAL_BYTES_PER_MICROSECOND
    return time
