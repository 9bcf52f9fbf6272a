"""Tile shapes for the plain products, chosen by rule: no call ever autotunes."""

from typing import NamedTuple


class Tiles(NamedTuple):
    """How one product is cut up.

    Attributes:
        rows, columns, depth: A tile's extent along M, N and K.
        slices: The strips of columns in which the epilogue writes a tile.
        splits: The parts of K that separate programs sum.
        tma: Load the operands through tensor descriptors.
        resident: Programs on each SM that loop over the tiles; 0 starts a program for every tile.
        group: Rows of tiles that run together.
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


def update_tiles(count: int, M: int, N: int, K: int, width: int, three_pass: bool, hopper: bool) -> Tiles:
    return Tiles(128, 64, 128 // width, 4, 2 if three_pass else 3, slices=2)
