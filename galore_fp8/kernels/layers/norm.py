"""RMSNorm with the residual add before it: y = w · x / rms(x), for x = hidden + pending.

A program holds whole rows, so it writes FP8 by rows directly. The transposed form needs 128 rows at once,
and comes from a second pass; the forward pass of a projected layer does not ask for it.
"""

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import multiprocessors
from galore_fp8.kernels.fp8.forms import Form, Forms, block_scale, load_tile
from galore_fp8.kernels.fp8.quantize import forms_of
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div, next_power_of_2, tl, triton

TILE_ELEMENTS = 4096
ELEMENTS_PER_WARP = 512
NARROW = 2048
_TRANSPOSED = Form.COLUMNS | Form.SQUARE


def add_rms_norm(
    hidden: Tensor, pending: Tensor | None, weight: Tensor, eps: float, wanted: Form, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Forms]:
    """Returns x [M, D] in the dtype of `hidden`, 1 / rms(x) [M], and the wanted forms of y in `dtype`."""
    hidden = hidden.contiguous()
    height, width = hidden.shape
    total = hidden if pending is None else torch.empty_like(hidden)
    inverse_rms = hidden.new_empty(height, dtype=torch.float32)
    direct = wanted & ~Form.COLUMNS | Form.PLAIN if Form.COLUMNS in wanted else wanted
    out = Forms.empty(hidden.shape, direct, hidden.new_empty(0, dtype=dtype))
    if out.takes_kernel(hidden.device):
        tile = _tile(width, TILE_ELEMENTS, ELEMENTS_PER_WARP)
        add_rms_norm_kernel[(ceil_div(height, tile["ROWS"]),)](
            hidden, None if pending is None else pending.contiguous(), weight, total, inverse_rms,
            out.plain, out.sinks()[1], height, width, eps, **tile,
        )  # fmt: skip
    else:
        if pending is not None:
            torch.add(hidden, pending, out=total)
        x = total.float()
        torch.rsqrt(x.square().mean(1) + eps, out=inverse_rms)
        out.fill_reference(x * inverse_rms[:, None] * weight.float())
    return total, inverse_rms, _completed(out, wanted)


def rms_norm_backward(
    grad_y: Tensor, grad_stream: Tensor | None, x: Tensor, inverse_rms: Tensor, weight: Tensor, wanted: Form
) -> tuple[Tensor, Tensor, Forms]:
    """Returns dx, dw, and the wanted forms of dx, with the plain one in the dtype of `grad_y`.

    With n = x / rms(x) and g = w · dy: dx = (g − n · mean(g · n)) / rms(x) + `grad_stream`.
    """
    height, width = x.shape
    grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
    out = Forms(grad_x, Forms.empty(x.shape, wanted & Form.ROWS, x).rows)
    if out.takes_kernel(x.device):
        tile, resident = _backward_tile(width)
        programs = min(ceil_div(height, tile["ROWS"]), resident * multiprocessors(x.device))
        weight_terms = x.new_empty(programs, width, dtype=torch.float32)
        rms_norm_backward_kernel[(programs,)](
            grad_y.contiguous(), None if grad_stream is None else grad_stream.contiguous(), x, inverse_rms,
            weight, weight_terms, grad_x, out.sinks()[1], height, width, **tile,
        )  # fmt: skip
        sum_rows_kernel[(ceil_div(width, 32),)](weight_terms, grad_weight, programs, width, num_warps=8)
    else:
        normal, scaled = x.float() * inverse_rms[:, None], grad_y.float() * weight.float()
        exact = (scaled - normal * (scaled * normal).mean(1, keepdim=True)) * inverse_rms[:, None]
        out.fill_reference(exact if grad_stream is None else exact + grad_stream)
        grad_weight.copy_((grad_y.float() * normal).sum(0))
    out = _completed(out, wanted)
    plain = None if out.plain is None else out.plain.to(grad_y.dtype)
    return grad_x, grad_weight, Forms(plain, out.rows, out.columns)


def _completed(direct: Forms, wanted: Form) -> Forms:
    columns = None if direct.plain is None else forms_of(direct.plain, wanted & _TRANSPOSED).columns
    return Forms(direct.plain if Form.PLAIN in wanted else None, direct.rows, columns)


def _backward_tile(width: int) -> tuple[dict[str, int], int]:
    """With the programs an SM. Each waits for a whole tile, so narrow rows go in more, smaller ones."""
    if width <= NARROW:
        return _tile(width, NARROW, ELEMENTS_PER_WARP), 4
    return _tile(width, TILE_ELEMENTS, ELEMENTS_PER_WARP // 2), 2


def _tile(width: int, elements: int, per_warp: int) -> dict[str, int]:
    padded = max(next_power_of_2(width), BLOCK)
    rows = max(elements // padded, 1)
    return {"ROWS": rows, "WIDTH": padded, "num_warps": min(rows * padded // per_warp, 32)}


@triton.jit
def _store_whole_rows(tile, row, height, width, plain, rows):
    """Write fp32 rows [R, W], zero past `width`, unquantized and in FP8."""
    column = tl.arange(0, tile.shape[1])
    if plain is not None:
        inside = (row < height)[:, None] & (column < width)[None, :]
        tl.store(plain + row.to(tl.int64)[:, None] * width + column[None, :], tile, mask=inside)
    if rows is not None:
        data, scales, _, stride, scale_stride, _ = rows
        BLOCKS: tl.constexpr = tile.shape[1] // 128
        blocks = tl.reshape(tile, (tile.shape[0], BLOCKS, 128))
        scale, inverse = block_scale(tl.max(tl.abs(blocks), 2), False)
        values = tl.reshape((blocks * inverse[:, :, None]).to(tl.float8e4nv), tile.shape)
        inside = (row < height)[:, None] & (column < stride)[None, :]
        tl.store(data + row.to(tl.int64)[:, None] * stride + column[None, :], values, mask=inside)
        block = tl.arange(0, BLOCKS)[None, :]
        inside = (row < height)[:, None] & (block * 128 < width)
        tl.store(scales + block * scale_stride + row[:, None], scale, mask=inside)


@triton.jit
def add_rms_norm_kernel(
    hidden, pending, weight, total, inverse_rms, plain, rows, height, width, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    multiplier = tl.load(weight + column, mask=column < width, other=0.0).to(tl.float32)
    x = load_tile(hidden, width, row, column, height, width)
    if pending is not None:
        x += load_tile(pending, width, row, column, height, width)
        x = x.to(total.dtype.element_ty).to(tl.float32)  # as backward will read it
        _store_whole_rows(x, row, height, width, total, None)
    inverse = tl.rsqrt(tl.sum(x * x, 1) / width + eps)
    tl.store(inverse_rms + row, inverse, mask=row < height)
    _store_whole_rows(x * inverse[:, None] * multiplier[None, :], row, height, width, plain, rows)


@triton.jit
def rms_norm_backward_kernel(
    grad_y, grad_stream, x, inverse_rms, weight, weight_terms, grad_x, rows, height, width,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, WIDTH)
    multiplier = tl.load(weight + column, mask=column < width, other=0.0)
    grad_weight = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(tl.program_id(0) * ROWS, height, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)
        inverse = tl.load(inverse_rms + row, mask=row < height, other=0.0)[:, None]
        normal = load_tile(x, width, row, column, height, width) * inverse
        grad = load_tile(grad_y, width, row, column, height, width)
        if grad_stream is not None:
            passed = load_tile(grad_stream, width, row, column, height, width)
        grad_weight += grad * normal
        grad *= multiplier.to(tl.float32)[None, :]
        grad = (grad - normal * (tl.sum(grad * normal, 1) / width)[:, None]) * inverse
        if grad_stream is not None:
            grad += passed
        _store_whole_rows(grad, row, height, width, grad_x, rows)
    tl.store(weight_terms + tl.program_id(0) * width + column, tl.sum(grad_weight, 0), mask=column < width)


@triton.jit(do_not_specialize=["height"])
def sum_rows_kernel(terms, total, height, width):
    column = tl.program_id(0) * 32 + tl.arange(0, 32)
    sums = tl.zeros((512, 32), tl.float32)
    for first in range(0, height, 512):
        sums += load_tile(terms, width, first + tl.arange(0, 512), column, height, width)
    tl.store(total + column, tl.sum(sums, 0), mask=column < width)
