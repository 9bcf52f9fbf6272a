"""Tile shapes and split-K for the blockwise GEMM, chosen by rule: nothing is timed at run time."""

import functools
from dataclasses import dataclass

from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.quantized import BLOCK


@dataclass(frozen=True)
class Tiling:
    """A tile of 64 × `slabs` rows and 128 × `panels` columns.

    Attributes:
        stages: Blocks of K in flight in shared memory.
        buffers: 8 KiB pieces of output that a warpgroup may have in flight.
        band: Tile rows that are walked together.
        cost: Microseconds for one block of K, with every SM busy.
    """

    slabs: int
    panels: int
    stages: int
    buffers: int
    band: int
    cost: float
    a_in_registers: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.slabs

    @property
    def columns(self) -> int:
        return BLOCK * self.panels


# Keyed by whether B has a scale for each row, which takes the shared memory of one output buffer.
TILINGS = {
    False: (Tiling(2, 2, 4, 2, 16, 0.90), Tiling(2, 1, 5, 2, 16, 0.54), Tiling(1, 1, 8, 2, 16, 0.38)),
    True: (Tiling(2, 2, 4, 1, 16, 1.05), Tiling(2, 1, 5, 2, 16, 0.60), Tiling(1, 1, 8, 2, 16, 0.45)),
}
TILE_OVERHEAD_BLOCKS = 2  # filling the pipeline and writing the tile, in blocks of K
REDUCTION_MICROSECONDS = 3.0
PARTIAL_BYTES_PER_MICROSECOND = 3e6


@functools.lru_cache(maxsize=4096)
def choose_tiling(
    rows: int, columns: int, depth: int, groups: int, row_scaled: bool, processors: int, may_split: bool
) -> tuple[Tiling, int]:
    """The tiling and the number of shares of K with the least estimated time. `rows` is one group's."""
    blocks = ceil_div(depth, BLOCK)

    def microseconds(choice: tuple[Tiling, int]) -> float:
        tiling, splits = choice
        tiles = groups * splits * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        time = ceil_div(tiles, processors) * (ceil_div(blocks, splits) + TILE_OVERHEAD_BLOCKS) * tiling.cost
        if splits > 1:
            time += REDUCTION_MICROSECONDS + 8 * splits * rows * columns / PARTIAL_BYTES_PER_MICROSECOND
        return time

    splits = [n for n in (1, 2, 3, 4, 6, 8, 12, 16, 32) if n == 1 or (may_split and 4 * n <= blocks)]
    return min(((tiling, n) for n in splits for tiling in TILINGS[row_scaled]), key=microseconds)
