"""How a blockwise GEMM is cut into launches, tiles and shares of K. By rule: nothing is timed at run time."""

import functools
from dataclasses import dataclass

from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.quantized import BLOCK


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
SECOND_LAUNCH_GAIN = 0.025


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
    return first if apart < (1 - SECOND_LAUNCH_GAIN) * best(rows) else rows


def _microseconds(
    rows: int, columns: int, depth: int, groups: int, processors: int, tiling: Tiling, splits: int
) -> float:
    tiles = groups * splits * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
    blocks = ceil_div(ceil_div(depth, BLOCK), splits) + TILE_OVERHEAD_BLOCKS
    time = ceil_div(tiles, processors) * blocks * tiling.cost
    if splits > 1:
        time += LAUNCH_MICROSECONDS + 8 * splits * rows * columns / PARTIAL_BYTES_PER_MICROSECOND
    return time
