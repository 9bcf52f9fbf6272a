"""Quantization to E4M3, by rows and transposed in one pass: scale = amax / 448, data = x / scale."""

from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import opaque
from galore_fp8.kernels.fp8.forms import (
    SQUARE_TILE,
    THIN_TILE,
    Form,
    Forms,
    inf_to_nan,
    load_raw,
    load_tile,
    store_columns,
    store_rows,
    store_squares,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.fp8.quantized import BLOCK, ROW_BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.relaunch import launch

COLUMNS_TILE = {"ROWS": BLOCK, "num_warps": 4}  # fewer warps have less to tell each other


def quantize(x: Tensor, block: tuple[int, int] = ROW_BLOCK, *, power_of_two: bool = False) -> Quantized:
    """Quantize the last two dims of `x` to E4M3, with one fp32 scale for each block.

    Args:
        x: [..., M, K], any strides. A NaN or Inf comes out as NaN and leaves its neighbours intact.
        block: (1, 128) for activations and gradients, (128, 128) for weights.
        power_of_two: Round each scale up to a power of two.
    """
    if tuple(block) not in (ROW_BLOCK, SQUARE_BLOCK):
        raise ValueError(f"block must be (1, 128) or (128, 128), not {block}")
    if x.dim() < 2 or x.dtype not in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"quantize takes a floating-point matrix or stack, not {x.dtype} {list(x.shape)}")
    square = block[0] == BLOCK
    data, scale = _quantize(x.detach(), square, power_of_two)
    return Quantized(data, scale, SQUARE_BLOCK if square else ROW_BLOCK)


def forms_of(x: Tensor, wanted: Form, block: tuple[int, int] = ROW_BLOCK) -> Forms:
    """The wanted forms of `x`, from one pass over it. The plain form is `x` itself."""
    out = Forms.empty(x.shape, wanted & ~Form.PLAIN, x, block)
    quantize_into(x, out)
    return Forms(x if Form.PLAIN in wanted else None, out.rows, out.columns)


def quantize_into(x: Tensor, out: Forms, *, power_of_two: bool = False) -> None:
    """Fill the FP8 forms of `out`. Square blocks may reach past the edges of `x`, and are zero there."""
    target = out.rows or out.columns
    if target is None or x.numel() == 0:
        return
    if not out.takes_kernel(x.device):
        out.fill_reference(x, power_of_two)
        return
    if out.takes_hopper_kernel(x) and x.dim() == 2 and x.stride(1) == 1 and not power_of_two:
        from galore_fp8.kernels.fp8.hopper import write_both_forms  # Gluon has no stand-in to import

        write_both_forms(_load, _quantize_strip, (x, x.stride(0), *x.shape), [out], registers=64, ahead=4)
        return
    square = target.block == SQUARE_BLOCK
    tile = SQUARE_TILE if square or (out.rows and out.columns) else COLUMNS_TILE if out.columns else THIN_TILE
    _launch(x, out, None, tile, square, power_of_two)


def quantize_groups(x: Tensor, spans: Tensor, wanted: Form) -> Forms:
    """As `forms_of`, but block i of the transposed form holds rows `spans[i, 0]:spans[i, 1]` of x [M, K].

    So no scale is shared between two groups of rows. Rows outside every span are not quantized.
    """
    blocks, width = len(spans), x.shape[1]
    out = Forms(
        rows=Forms.empty(x.shape, wanted & Form.ROWS, x).rows,
        columns=Forms.empty((blocks * BLOCK, width), wanted & Form.COLUMNS, x).columns,
    )
    if x.numel() == 0:
        return out
    if out.takes_kernel(x.device):
        _launch(x, out, spans, SQUARE_TILE, False, False)
        return out
    Forms(rows=out.rows).fill_reference(x)
    row = spans[:, :1] + torch.arange(BLOCK, device=x.device)
    padded = torch.where((row < spans[:, 1:])[..., None], x[row.clamp(max=len(x) - 1)], 0)
    Forms(columns=out.columns).fill_reference(padded.flatten(0, 1))
    return out


def _allocate(x: Tensor, square: bool, power_of_two: bool) -> tuple[Tensor, Tensor]:
    out = Quantized.empty(x.shape, SQUARE_BLOCK if square else ROW_BLOCK, x.device)
    return out.data, out.scale


@opaque("quantize", fake=_allocate)
def _quantize(x: Tensor, square: bool, power_of_two: bool) -> tuple[Tensor, Tensor]:
    out = Quantized.empty(x.shape, SQUARE_BLOCK if square else ROW_BLOCK, x.device)
    quantize_into(x, Forms(rows=out), power_of_two=power_of_two)
    return out.data, out.scale


def _launch(
    x: Tensor, out: Forms, spans: Tensor | None, tile: dict[str, int], square: bool, power_of_two: bool
) -> None:
    stack = x if x.dim() == 2 else x.flatten(0, -3)
    batches, height, width = (1, *stack.shape)[-3:]
    _, rows, columns = out.sinks()
    row_blocks, options = ceil_div(height, tile["ROWS"]) if spans is None else len(spans), dict(tile)
    launch(
        quantize_kernel, x.device, batches * row_blocks * ceil_div(width, BLOCK),
        stack, rows, columns, spans, height, width, row_blocks, *(0, *stack.stride())[-3:],
        options.pop("ROWS"), square, power_of_two, **options,
    )  # fmt: skip


@triton.jit
def _load(inputs, row, block, column):
    return (load_raw(inputs[0], inputs[1], row, column, inputs[2], inputs[3]),)


@triton.jit
def _quantize_strip(values):
    return (inf_to_nan(values.to(tl.float32)),)


@triton.jit(do_not_specialize=["row_blocks"])
def quantize_kernel(
    x, rows, columns, spans, height, width, row_blocks, batch_stride, row_stride, column_stride,
    ROWS: tl.constexpr, SQUARE: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    column_blocks = tl.cdiv(width, 128)
    column_block = tl.program_id(0) % column_blocks
    row_block = tl.program_id(0) // column_blocks % row_blocks
    batch = (tl.program_id(0) // column_blocks // row_blocks).to(tl.int64)
    if spans is None:
        first, last = row_block * ROWS, height
    else:
        first, last = tl.load(spans + 2 * row_block), tl.load(spans + 2 * row_block + 1)
    row = first + tile_rows(ROWS)
    column = tile_columns(column_block)
    offset = row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    inside = (row < last)[:, None] & (column < width)[None, :]
    (tile,) = _quantize_strip(tl.load(x + batch * batch_stride + offset, mask=inside, other=0.0))

    if SQUARE:
        store_squares(tile, rows, columns, batch, row, row_block, column_block, POWER_OF_TWO)
    else:
        if rows is not None:
            store_rows(tile, rows, batch, row, column_block, last, POWER_OF_TWO)
        if columns is not None:
            store_columns(tile, columns, batch, row_block, column_block, POWER_OF_TWO)


def widen(projected: Tensor, x: Quantized, starts: Sequence[Tensor], width: int, wanted: Form) -> Quantized:
    """[Z₁, S₁, …, Zₙ, Sₙ]ᵀ in the `wanted` blocks, from `projected` = [Z₁, …, Zₙ] of shape [M, n·r].

    For Zᵢ = X Qᵢᵀ that is X [Qᵢ; I]ᵀ for some rows I of the identity, without the product with them.
    Sᵢ is the `width` columns of x [M, K] from `starts[i]` on, wrapping around. The starts are scalars that
    only the device reads, so a CUDA graph can be replayed with others. They, r, `width` and K are multiples
    of 128, and both matrices have contiguous rows.
    """
    (height, columns), count = x.shape, len(starts)
    rank = projected.shape[1] // count
    assert rank % BLOCK == width % BLOCK == columns % BLOCK == 0
    out = Forms.empty((height, count * (rank + width)), wanted, projected)
    assert out.columns is not None
    if not out.takes_kernel(projected.device):
        values, offsets = dequantize(x), torch.arange(width, device=projected.device)
        stripes = [values[:, (start + offsets) % columns] for start in starts]
        pairs = zip(projected.float().split(rank, 1), stripes, strict=True)
        out.fill_reference(torch.cat([part for pair in pairs for part in pair], 1))
    elif height:
        launch(
            widen_kernel, projected.device, ceil_div(height, BLOCK) * len(out.columns.data) // BLOCK,
            projected, projected.stride(0), x.data, x.data.stride(0), x.scale, *x.scale.stride(),
            tuple(starts), out.sinks()[2], height, rank // BLOCK, width // BLOCK, columns // BLOCK,
            num_warps=COLUMNS_TILE["num_warps"],
        )  # fmt: skip
    return out.columns


@triton.jit(do_not_specialize=["rank_blocks", "stripe_blocks", "input_blocks"])
def widen_kernel(
    projected, projected_stride, data, data_stride, scales, scales_down, scales_across,
    starts, columns, height, rank_blocks, stripe_blocks, input_blocks,
):  # fmt: skip
    each = rank_blocks + stripe_blocks
    row_block, block = tl.program_id(0) // (len(starts) * each), tl.program_id(0) % (len(starts) * each)
    matrix, place = block // each, block % each
    row = row_block * 128 + tile_rows(128)
    if place < rank_blocks:
        column = tile_columns(matrix * rank_blocks + place)
        tile = load_tile(projected, projected_stride, row, column, height, None)
        store_columns(inf_to_nan(tile), columns, 0, row_block, block, False)
    else:
        start = tl.load(starts[0])
        for i in tl.static_range(1, len(starts)):
            start = tl.where(matrix == i, tl.load(starts[i]), start)
        source = (start // 128 + place - rank_blocks) % input_blocks
        scale = tl.load(scales + row * scales_down + source * scales_across, row < height, 0.0)
        stripe = load_tile(data, data_stride, row, tile_columns(source), height, None) * scale[:, None]
        store_columns(stripe, columns, 0, row_block, block, False)
