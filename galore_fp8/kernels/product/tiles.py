"""Tile shapes for the plain products, chosen by rule: no call ever autotunes."""

from typing import NamedTuple

from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, multiprocessors, tier
from galore_fp8.kernels.language import ceil_div, next_power_of_2
from galore_fp8.kernels.product.operands import AlignedOperand


class Tiles(NamedTuple):
    """How one product is cut up.

    Attributes:
        rows, columns, depth: A tile's extent along M, N and K.
        slices: The strips of columns in which the epilogue writes a tile.
        splits: The parts of K that separate programs sum.
        tma: Load the operands through tensor descriptors.
        resident: Programs on each SM that loop over the tiles; 0 starts a program for every tile.
        group: Rows of tiles that run together.
        tma_out: The epilogue reads and writes its one matrix through a descriptor.
        prefetch: Before the main loop, start what the epilogue will read on its way to L2.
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
    prefetch: bool = False


def _depth(a: AlignedOperand, b: AlignedOperand) -> int:
    """128 bytes of K: one line of shared memory's widest swizzle."""
    return 128 // max(a.data.element_size(), b.data.element_size())


def _portable(a: AlignedOperand, b: AlignedOperand) -> Tiles:
    """Fits the 99 KiB of shared memory that consumer cards have, and Ampere's registers."""
    if b.low is not None and not _is_hopper(a):
        return Tiles(64, 64, 16, 4, 3, slices=2)
    return Tiles(64, 64, _depth(a, b), 4, 3)


def _is_hopper(a: AlignedOperand) -> bool:
    return tier(a.data.device) == Tier.HOPPER


def _has_aligned_rows(matrix: Tensor) -> bool:
    stride, step = matrix.stride()
    return step == 1 and (matrix.data_ptr() | stride | matrix.shape[1]) % 16 == 0


def update_tiles(a: AlignedOperand, b: AlignedOperand, weight: Tensor, residual: bool = False) -> Tiles:
    """For an up-projection, whose epilogue reads and writes the whole weight.

    That is half of its time or more, so the tiles are small enough for two or more programs to share an SM:
    one multiplies while another waits for memory.
    """
    depth, rank = _depth(a, b), a.data.shape[-1]
    if not _is_hopper(a):
        return _portable(a, b) if b.low is not None else Tiles(128, 128, depth, 8, 3, slices=4)
    if b.low is not None:
        return Tiles(128, 64, depth, 8, 3, slices=2, prefetch=True)
    aligned, alone = _has_aligned_rows(weight), a.data.dim() == 2
    if a.data.element_size() == 4:
        if alone and aligned and rank <= 128:
            return Tiles(64, 128, depth, 4, 3, tma=True, tma_out=True)
        return Tiles(128, 128, depth, 8, 3, slices=4)
    # At a low rank the operands stay in L2 anyway, and a wide weight is read faster row by row.
    group = 1 if rank <= 128 and weight.shape[1] > weight.shape[0] else 8
    tiles = Tiles(128, 128, depth, 8, 3, tma=alone or rank > 128, group=group, prefetch=True)
    if not aligned:
        return tiles._replace(slices=8)
    if residual or weight.element_size() == 4:
        return tiles._replace(slices=4)
    return tiles._replace(tma_out=True) if alone else tiles._replace(slices=2)


def down_tiles(a: AlignedOperand, b: AlignedOperand) -> Tiles:
    """For a down-projection: a long K, and often too few tiles to fill the GPU unless K is split."""
    (M, K), rank, depth = a.data.shape, b.data.shape[0], _depth(a, b)
    room = multiprocessors(a.data.device)
    tiles = _portable(a, b)
    if _is_hopper(a):
        # In turn: fp32 as three products, whose adds need several programs an SM to hide behind; a
        # gradient that is transposed in registers; tiles small enough to need no split; larger ones.
        if b.low is not None and rank > 128 and a.k_major:
            shape, room = (128, 64, depth, 8, 3), 2 * room
        elif b.low is not None or (a.data.element_size() == 4 and not a.k_major):
            shape, room = (64, 64, depth, 4, 3), 3 * room
        elif ceil_div(M, 64) * ceil_div(rank, 64) <= room:
            shape = (64, 64, 2 * depth, 4, 5)
        elif ceil_div(M, 128) * ceil_div(rank, 256) < 2 * room:
            shape = (128, 128, depth, 8, 5)
        else:
            shape = (128, 256, depth, 8, 4)
        columns = min(shape[1], max(32, next_power_of_2(rank)))
        tiles = Tiles(*shape, tma=True)._replace(columns=columns, slices=columns // 32)
    programs = ceil_div(M, tiles.rows) * ceil_div(rank, tiles.columns)
    return tiles._replace(splits=max(1, min(room // programs, K // 512, 8)))


def matmul_tiles(a: AlignedOperand, b: AlignedOperand, precision: str) -> Tiles:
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
