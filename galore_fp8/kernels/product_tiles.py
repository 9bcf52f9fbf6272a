"""Tile shapes for the plain products, chosen by rule: no call ever autotunes."""

from typing import NamedTuple

from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, multiprocessors, tier
from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.operands import Operand


class Tiles(NamedTuple):
    """How one product is cut up.

    Attributes:
        rows, columns, depth: A tile's extent along M, N and K.
        slices: The strips of columns in which the epilogue writes a tile.
        splits: The parts of K that separate programs sum.
        tma: Load the operands through tensor descriptors.
        resident: Programs on each SM that loop over the tiles; 0 starts a program for every tile.
        group: Rows of tiles that run together.
        tma_out: Where its layout allows, the epilogue reaches `out` through a descriptor.
        ahead: Before the main loop, "load" the tile of `source` (in one slice) or "prefetch" it to L2.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    slices: int = 1
    splits: int = 1
    tma: bool = False
    resident: int = 0
    group: int = 8
    tma_out: bool = False
    ahead: str = ""


def _depth(a: Operand, b: Operand) -> int:
    """128 bytes of K: one line of shared memory's widest swizzle."""
    return 128 // max(a.data.element_size(), b.data.element_size())


def _portable(a: Operand, b: Operand) -> Tiles:
    """Fits the 99 KiB of shared memory that consumer cards have, and Ampere's registers."""
    if b.low is not None and not _is_hopper(a):
        return Tiles(64, 64, 16, 4, 3, slices=2)
    return Tiles(64, 64, _depth(a, b), 4, 3)


def _is_hopper(a: Operand) -> bool:
    return tier(a.data.device) == Tier.HOPPER


def update_tiles(a: Operand, b: Operand, weight: Tensor) -> Tiles:
    """For an up-projection, whose epilogue reads and writes the whole weight."""
    depth = _depth(a, b)
    if not _is_hopper(a):
        return _portable(a, b) if b.low is not None else Tiles(128, 128, depth, 8, 3, slices=4)
    if b.low is not None:
        return Tiles(128, 64, depth, 8, 3, slices=2)
    return Tiles(128, 128, depth, 8, 3, slices=4)


def down_tiles(a: Operand, b: Operand) -> Tiles:
    """For a down-projection: a long K, and often too few tiles to fill the GPU unless K is split."""
    (M, K), rank = a.data.shape, b.data.shape[0]
    tiles = _portable(a, b)
    if _is_hopper(a):
        columns = 32 if rank <= 32 else 64 if rank <= 64 else 128
        tiles = Tiles(128, columns, tiles.depth, 8, 4, slices=columns // 32)
    programs = ceil_div(M, tiles.rows) * ceil_div(rank, tiles.columns)
    return tiles._replace(splits=max(1, min(multiprocessors(a.data.device) // programs, K // 512, 8)))


def matmul_tiles(a: Operand, b: Operand, precision: str) -> Tiles:
    """For a product by itself."""
    M, N, depth = a.data.shape[0], b.data.shape[0], _depth(a, b)
    if precision == "ieee":
        return Tiles(64, 64, 16, 4, 3)
    large = ceil_div(M, 128) * ceil_div(N, 128) >= multiprocessors(a.data.device) and min(M, N) > 64
    if not large or (b.low is not None and not _is_hopper(a)):
        return _portable(a, b)
    if b.low is not None or not _is_hopper(a) or a.data.dtype != b.data.dtype:
        return Tiles(128, 128, depth, 8, 3, slices=4)
    return Tiles(128, 256, depth, 8, 3, slices=4, tma=True, resident=1)
