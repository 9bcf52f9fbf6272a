"""A matrix in the forms that the next GEMMs read, and the kernel tail that writes them.

Hopper's FP8 tensor cores want both operands contiguous along the summed dimension. An activation X
[tokens, features] is therefore needed twice: by rows for the forward GEMM, and transposed, with blocks
along the tokens, for the weight gradient. Every kernel that produces a GEMM's input ends in `emit`,
which writes whichever forms are wanted while the tile is still in registers.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8 import quantized
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK, Quantized, quantize_reference
from galore_fp8.kernels.language import tl, triton

E4M3_MAX = tl.constexpr(quantized.E4M3_MAX)
SMALLEST_SCALE = tl.constexpr(quantized.SMALLEST_SCALE)

Operand = Tensor | Quantized  # what a GEMM reads, in either precision

# Launch options. A transposed form needs all 128 rows of a block in one program.
THIN_TILE = {"ROWS": 16, "num_warps": 4}
SQUARE_TILE = {"ROWS": 128, "num_warps": 8, "maxnreg": 128}


class Form(enum.Flag):
    NONE = 0
    PLAIN = enum.auto()  # unquantized
    ROWS = enum.auto()  # FP8
    COLUMNS = enum.auto()  # FP8 of the transpose
    SQUARE = enum.auto()  # with COLUMNS: those in 128×128 blocks, which a GEMM's second operand reads faster


@dataclass(frozen=True, eq=False)
class Forms:
    """X [M, K] as `plain` [M, K], `rows` [M, K] and `columns` [K, M]; each may be absent."""

    plain: Tensor | None = None
    rows: Quantized | None = None
    columns: Quantized | None = None

    @staticmethod
    def empty(shape: Sequence[int], wanted: Form, like: Tensor, block: tuple[int, int] = ROW_BLOCK) -> Forms:
        transposed = (*shape[:-2], shape[-1], shape[-2])
        column_block = SQUARE_BLOCK if Form.SQUARE in wanted else block
        return Forms(
            like.new_empty(shape) if Form.PLAIN in wanted else None,
            Quantized.empty(shape, block, like.device) if Form.ROWS in wanted else None,
            Quantized.empty(transposed, column_block, like.device) if Form.COLUMNS in wanted else None,
        )

    @property
    def is_fp8(self) -> bool:
        return self.rows is not None or self.columns is not None

    def by_rows(self) -> Operand:
        """X for a GEMM that sums over its columns."""
        assert self.rows is not None or self.plain is not None
        return self.rows or cast(Tensor, self.plain)

    def by_columns(self) -> Operand:
        """Xᵀ, for a GEMM that sums over the rows of X."""
        assert self.columns is not None or self.plain is not None
        return self.columns or cast(Tensor, self.plain).mT

    def narrow(self, dim: int, start: int, length: int) -> Forms:
        """The forms of `X.narrow(dim, start, length)`, as views."""
        return Forms(
            None if self.plain is None else self.plain.narrow(dim, start, length),
            self.rows and self.rows.narrow(dim, start, length),
            self.columns and self.columns.narrow(1 - dim, start, length),
        )

    def takes_kernel(self, device: torch.device) -> bool:
        return tier(device) >= (Tier.FP8 if self.is_fp8 else Tier.TRITON)

    def takes_hopper_kernel(self, source: Tensor) -> bool:
        """Whether `hopper.write_both_forms` can write the FP8 forms of values computed from `source`.

        It rounds otherwise than `emit`, so it is used even where a plain form then needs a second launch.
        """
        has_both = self.rows is not None and self.columns is not None
        return has_both and source.dtype == torch.bfloat16 and tier(source.device) == Tier.HOPPER

    def fill_reference(self, x: Tensor, power_of_two: bool = False) -> None:
        """What `emit` does, in plain torch."""
        if self.plain is not None:
            self.plain.copy_(x)
        if self.rows is not None:
            quantize_reference(x, self.rows, power_of_two)
        if self.columns is not None:
            quantize_reference(x.mT, self.columns, power_of_two)

    def sinks(self) -> tuple[Any, Any, Any]:
        """The three kernel arguments that `emit` takes."""
        plain = None if self.plain is None else (self.plain, self.plain.stride(0), *self.plain.shape)
        return plain, _sink(self.rows), _sink(self.columns)


def _sink(q: Quantized | None) -> tuple[Any, ...] | None:
    """A kernel tells square blocks by the tuple's length, which it knows at compile time."""
    if q is None:
        return None
    batch_stride, down, across = (0, *q.scale.stride())[-3:]
    values = (q.data, q.scale, q.data.shape[-2], q.data.stride(-2))
    return (*values, across, batch_stride) if q.block == ROW_BLOCK else (*values, down, batch_stride, 0)


@triton.jit
def tile_rows(ROWS: tl.constexpr):
    """The matrix row of each row of a tile.

    Triton deals a tile's rows out to threads in turn. In a square tile this order gives each thread eight
    adjacent rows instead, so that the transposed form moves in words rather than in bytes.
    """
    index = tl.arange(0, ROWS)
    return index % 16 * 8 + index // 16 if ROWS == 128 else index


@triton.jit
def tile_columns(block):
    """The columns of a block, eight to a thread. Left alone, Triton gives 16, and twice the column scales."""
    return tl.max_contiguous(block * 128 + tl.arange(0, 128), 8)


@triton.jit
def store_transposed(scaled, sink, batch, row_block, column_block):
    """Write the transpose of a scaled fp32 tile [128, 128] whose rows are in the order of `tile_rows`."""
    # The cast packs neighbouring registers. Splitting and joining makes those neighbours in the output, so
    # no single bytes need moving afterwards, which ptxas 12.8 can miscompile.
    even, odd = tl.split(tl.permute(tl.reshape(scaled, (4, 2, 16, 128)), (3, 2, 0, 1)))
    scaled = tl.reshape(tl.join(even, odd), (128, 128))
    store_values(
        scaled, sink, batch, column_block * 128 + tl.arange(0, 128), tile_columns(row_block), sink[2]
    )


@triton.jit
def reciprocal(x):
    """Of a positive normal x, to 2⁻²²: two instructions, where `1 / x` takes seven."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def inf_to_nan(values):
    """E4M3 has no Inf, and the cast would saturate it. As a NaN it survives, and stays out of `max`."""
    return tl.fma(values, 0.0, values)


@triton.jit
def block_scale(amax, POWER_OF_TWO: tl.constexpr):
    """amax / 448 and its reciprocal. A Newton step rounds each as IEEE division does, without its branch."""
    amax = tl.maximum(amax, SMALLEST_SCALE * E4M3_MAX)
    scale = amax * (1 / E4M3_MAX)
    scale = tl.fma(tl.fma(scale, -E4M3_MAX, amax), 1 / E4M3_MAX, scale)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    inverse = reciprocal(scale)
    return scale, tl.fma(tl.fma(-scale, inverse, 1.0), inverse, inverse)


@triton.jit
def store_values(scaled, sink, batch, row, column, limit):
    """Write `scaled` [R, 128] as E4M3. A sink's rows hold whole blocks, so only `row` has a limit."""
    data, height, stride = sink[0], sink[2], sink[3]
    start = data + (row.to(tl.int64) + batch * height) * stride
    tl.store(start[:, None] + column[None, :], scaled.to(tl.float8e4nv), mask=(row < limit)[:, None])


@triton.jit
def store_scales(scale, sink, batch, row, block, limit):
    _, scales, _, _, stride, batch_stride = sink
    tl.store(scales + batch * batch_stride + block * stride + row, scale, mask=row < limit)


@triton.jit
def store_square_scale(scale, sink, batch, row_block, column_block):
    scales, stride, batch_stride = sink[1], sink[4], sink[5]
    tl.store(scales + batch * batch_stride + row_block * stride + column_block, scale)


@triton.jit
def store_rows(tile, sink, batch, row, block, limit, POWER_OF_TWO: tl.constexpr):
    """Quantize `tile` [R, 128] with one scale a row."""
    scale, inverse = block_scale(tl.max(tl.abs(tile), 1), POWER_OF_TWO)
    store_values(tile * inverse[:, None], sink, batch, row, tile_columns(block), limit)
    store_scales(scale, sink, batch, row, block, limit)


@triton.jit
def store_columns(tile, sink, batch, row_block, column_block, POWER_OF_TWO: tl.constexpr):
    """Quantize `tile` [128, 128] with one scale a column, or one in all, and write its transpose."""
    if len(sink) > 6:
        scale, inverse = block_scale(tl.max(tl.max(tl.abs(tile), 0), 0), POWER_OF_TWO)
        store_transposed(tile * inverse, sink, batch, row_block, column_block)
        store_square_scale(scale, sink, batch, column_block, row_block)
    else:
        scale, inverse = block_scale(tl.max(tl.abs(tile), 0), POWER_OF_TWO)
        store_transposed(tile * inverse[None, :], sink, batch, row_block, column_block)
        store_scales(scale, sink, batch, column_block * 128 + tl.arange(0, 128), row_block, sink[2])


@triton.jit
def store_squares(tile, rows, columns, batch, row, row_block, column_block, POWER_OF_TWO: tl.constexpr):
    """Quantize `tile` [128, 128] with one scale, for either sink or both."""
    scale, inverse = block_scale(tl.max(tl.max(tl.abs(tile), 1), 0), POWER_OF_TWO)
    tile *= inverse
    if rows is not None:
        store_values(tile, rows, batch, row, tile_columns(column_block), rows[2])
        store_square_scale(scale, rows, batch, row_block, column_block)
    if columns is not None:
        store_transposed(tile, columns, batch, row_block, column_block)
        store_square_scale(scale, columns, batch, column_block, row_block)


@triton.jit
def emit(tile, row_block, column_block, plain, rows, columns):
    """Write an fp32 tile [R, 128], zero outside the matrix, to each sink. `columns` needs R = 128.

    An Inf makes its blocks' scales NaN, so it shows in every product that reads it.
    """
    row = row_block * tile.shape[0] + tile_rows(tile.shape[0])
    if plain is not None:
        target, stride, height, width = plain
        column = tile_columns(column_block)
        inside = (row < height)[:, None] & (column < width)[None, :]
        tl.store(target + row.to(tl.int64)[:, None] * stride + column[None, :], tile, mask=inside)
    if rows is not None:
        store_rows(tile, rows, 0, row, column_block, rows[2], False)
    if columns is not None:
        store_columns(tile, columns, 0, row_block, column_block, False)


@triton.jit
def load_raw(source, stride, row, column, height, width):
    """Rows `row` and columns `column` of a row-major matrix, zero outside it. `width` may be None."""
    inside = (row < height)[:, None]
    if width is not None:
        inside &= (column < width)[None, :]
    return tl.load(source + row.to(tl.int64)[:, None] * stride + column[None, :], mask=inside, other=0.0)


@triton.jit
def load_tile(source, stride, row, column, height, width):
    return load_raw(source, stride, row, column, height, width).to(tl.float32)
