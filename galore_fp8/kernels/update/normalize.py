"""Norms and scaling of the rows and columns of a stack [n, a, b], which may be a slice of a wider one.

torch would copy such a slice to fp32, and broadcasts over it one element at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton

TILE = (32, 128)


class Scaled(NamedTuple):
    """A `stack` [n, a, b] that is yet to be multiplied by `row_scale` [n, a] and `column_scale` [n, b].

    The scales are contiguous and in fp32.
    """

    stack: Tensor
    row_scale: Tensor | None = None
    column_scale: Tensor | None = None


def tile_grid(stack: Tensor) -> tuple[int, int, int]:
    """A program for each tile: across, down, and along the stack."""
    count, rows, columns = stack.shape
    return ceil_div(columns, TILE[1]), ceil_div(rows, TILE[0]), count


def check_stack(name: str, stack: Tensor, like: Tensor) -> None:
    stacks.check_floats(name, [stack], like.shape, like.device)
    if stack.dim() != 3 or (stack.shape[2] > 1 and stack.stride(2) != 1):
        raise ValueError(f"{name} must be [n, a, b] with contiguous rows, not of strides {stack.stride()}")


@triton.jit
def tile_indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's matrix, rows [ROWS, 1] and columns [1, COLUMNS] in a `tile_grid`."""
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.program_id(2).to(tl.int64), row, column


@triton.jit
def scaled_tile(source, row_scale, column_scale, matrix, row, column, rows, columns, batch_stride, stride):
    inside = (row < rows) & (column < columns)
    tile = tl.load(source + matrix * batch_stride + row * stride + column, inside, 0).to(tl.float32)
    if row_scale is not None:
        tile *= tl.load(row_scale + matrix * rows + row, row < rows, 0)
    if column_scale is not None:
        tile *= tl.load(column_scale + matrix * columns + column, column < columns, 0)
    return tile


@triton.jit
def _line_squares_kernel(
    source, row_scale, column_scale, sums, rows, columns, batch_stride, stride,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each tile writes its own part of `sums` [n, tiles along DIM, lines]: atomics would add in any order."""
    matrix, row, column = tile_indices(ROWS, COLUMNS)
    tile = scaled_tile(
        source, row_scale, column_scale, matrix, row, column, rows, columns, batch_stride, stride
    )
    if DIM == 1:
        part = matrix * tl.num_programs(1) + tl.program_id(1)
        tl.store(sums + part * columns + column, tl.sum(tile * tile, 0, keep_dims=True), column < columns)
    else:
        part = matrix * tl.num_programs(0) + tl.program_id(0)
        tl.store(sums + part * rows + row, tl.sum(tile * tile, 1, keep_dims=True), row < rows)


@triton.jit
def _rescale_kernel(
    source, row_scale, column_scale, out, rows, columns, batch_stride, stride, out_batch_stride, out_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    matrix, row, column = tile_indices(ROWS, COLUMNS)
    tile = scaled_tile(
        source, row_scale, column_scale, matrix, row, column, rows, columns, batch_stride, stride
    )
    tl.store(
        out + matrix * out_batch_stride + row * out_stride + column, tile, (row < rows) & (column < columns)
    )


def scaled_reference(stack: Tensor, row_scale: Tensor | None, column_scale: Tensor | None) -> Tensor:
    scaled = stack.float() if row_scale is None else stack * row_scale[:, :, None]
    return scaled if column_scale is None else scaled * column_scale[:, None, :]


def check_scaled(stack: Tensor, row_scale: Tensor | None, column_scale: Tensor | None) -> None:
    check_stack("stack", stack, stack)
    for dim, scale in ((1, row_scale), (2, column_scale)):
        shape = (len(stack), stack.shape[dim])
        if scale is not None and (
            (scale.shape, scale.dtype, scale.device) != (shape, torch.float32, stack.device)
            or not scale.is_contiguous()
        ):
            raise ValueError(f"a scale must be contiguous float32 {list(shape)} on {stack.device}")


@torch.no_grad()
def line_norms(stack: Tensor, dim: int, weights: Tensor | None = None) -> Tensor:
    """fp32 norms [n, lines] along `dim`, 1 or 2, of entries first multiplied by `weights` [n, length]."""
    scales = (weights, None) if dim == 1 else (None, weights)
    check_scaled(stack, *scales)
    if tier(stack.device) < Tier.TRITON:
        return scaled_reference(stack, *scales).square().sum(dim).sqrt_()
    grid = tile_grid(stack)
    sums = stack.new_empty((len(stack), grid[2 - dim], stack.shape[3 - dim]), dtype=torch.float32)
    with on_device(stack.device):
        _line_squares_kernel[grid](stack, *scales, sums, *stack.shape[1:], *stack.stride()[:2], dim, *TILE)
    return sums.sum(1).sqrt_()


@torch.no_grad()
def rescale(
    stack: Tensor, out: Tensor, row_scale: Tensor | None = None, column_scale: Tensor | None = None
) -> None:
    """Write `stack` times `row_scale` [n, a] and `column_scale` [n, b] to `out`, which may be `stack`."""
    check_scaled(stack, row_scale, column_scale)
    check_stack("out", out, stack)
    if tier(stack.device) < Tier.TRITON:
        out.copy_(scaled_reference(stack, row_scale, column_scale))
        return
    sizes = (*stack.shape[1:], *stack.stride()[:2], *out.stride()[:2])
    with on_device(stack.device):
        _rescale_kernel[tile_grid(stack)](stack, row_scale, column_scale, out, *sizes, *TILE)
