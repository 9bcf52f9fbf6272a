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

from galore_fp8.kernels import quantized
from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.quantized import ROW_BLOCK, Quantized, quantize_reference

E4M3_MAX = tl.constexpr(quantized.E4M3_MAX)
SMALLEST_SCALE = tl.constexpr(quantized.SMALLEST_SCALE)

Operand = Tensor | Quantized  # what a GEMM reads, in either precision


class Form(enum.Flag):
    NONE = 0
    PLAIN = enum.auto()  # unquantized
    ROWS = enum.auto()  # FP8
    COLUMNS = enum.auto()  # FP8 of the transpose


@dataclass(frozen=True, eq=False)
class Forms:
    """X [M, K] as `plain` [M, K], `rows` [M, K] and `columns` [K, M]; each may be absent."""

    plain: Tensor | None = None
    rows: Quantized | None = None
    columns: Quantized | None = None

    @staticmethod
    def empty(shape: Sequence[int], wanted: Form, like: Tensor, block: tuple[int, int] = ROW_BLOCK) -> Forms:
        transposed = (*shape[:-2], shape[-1], shape[-2])
        return Forms(
            like.new_empty(shape) if Form.PLAIN in wanted else None,
            Quantized.empty(shape, block, like.device) if Form.ROWS in wanted else None,
            Quantized.empty(transposed, block, like.device) if Form.COLUMNS in wanted else None,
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


def _sink(q: Quantized | None) -> tuple[Tensor, Tensor, int, int, int, int] | None:
    if q is None:
        return None
    scale_stride = q.scale.stride(-1 if q.block == ROW_BLOCK else -2)
    scale_batch_stride = q.scale.stride(-3) if q.scale.dim() > 2 else 0
    return q.data, q.scale, q.shape[-2], q.data.stride(-2), scale_stride, scale_batch_stride


@triton.jit
def infinity_to_nan(tile):
    """E4M3 has no Inf, and the cast would saturate it. A NaN survives the cast and stays out of `max`."""
    return tile * 0.0 + tile


@triton.jit
def block_scale(amax, POWER_OF_TWO: tl.constexpr):
    """amax / 448 and its reciprocal. A Newton step rounds each as IEEE division does, without its branch."""
    amax = tl.maximum(amax, SMALLEST_SCALE * E4M3_MAX)
    scale = amax * (1 / E4M3_MAX)
    scale = tl.fma(tl.fma(scale, -E4M3_MAX, amax), 1 / E4M3_MAX, scale)
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    inverse = 1.0 / scale
    return scale, tl.fma(tl.fma(-scale, inverse, 1.0), inverse, inverse)


@triton.jit
def store_values(values, sink, batch, row, block, limit):
    """Write E4M3 `values` [R, 128] to rows `row` and block column `block`. Rows hold whole blocks."""
    data, _, height, stride, _, _ = sink
    offset = (row.to(tl.int64) + batch * height)[:, None] * stride + (block * 128 + tl.arange(0, 128))[
        None, :
    ]
    tl.store(data + offset, values, mask=(row < limit)[:, None])


@triton.jit
def store_rows(tile, sink, batch, row, block, limit, POWER_OF_TWO: tl.constexpr):
    """Quantize `tile` [R, 128] with one scale a row."""
    scale, inverse = block_scale(tl.max(tl.abs(tile), 1), POWER_OF_TWO)
    values = (tile * inverse[:, None]).to(tl.float8e4nv)
    store_values(values, sink, batch, row, block, limit)
    _, scales, _, _, stride, batch_stride = sink
    tl.store(scales + batch * batch_stride + block * stride + row, scale, mask=row < limit)


@triton.jit
def emit(tile, row_block, column_block, plain, rows, columns):
    """Write an fp32 tile [R, 128], zero outside the matrix, to each sink. `columns` needs R = 128."""
    row = row_block * tile.shape[0] + tl.arange(0, tile.shape[0])
    column = column_block * 128 + tl.arange(0, 128)
    if plain is not None:
        target, stride, height, width = plain
        inside = (row < height)[:, None] & (column < width)[None, :]
        tl.store(target + row.to(tl.int64)[:, None] * stride + column[None, :], tile, mask=inside)
    tile = infinity_to_nan(tile)
    if rows is not None:
        store_rows(tile, rows, 0, row, column_block, rows[2], False)
    if columns is not None:
        store_rows(tl.trans(tile), columns, 0, column, row_block, columns[2], False)


@triton.jit
def load_tile(source, stride, row, column, height, width):
    """Rows `row` and columns `column` of a row-major matrix in fp32, zero outside it."""
    inside = (row < height)[:, None]
    if width is not None:
        inside &= (column < width)[None, :]
    pointers = source + row.to(tl.int64)[:, None] * stride + column[None, :]
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
