"""SwiGLU: inner = silu(gate) · up, for gate and up side by side in one matrix [M, 2 W], W a multiple of 128."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.forms import (
    Form,
    Forms,
    Operand,
    emit,
    load_tile,
    reciprocal,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.quantized import BLOCK, Quantized, dequantize

# (rows of a tile, warps). A transposed form needs 128 rows.
THIN_TILE = (16, 4)
SQUARE_TILE = (BLOCK, 8)
SPLIT = False


def swiglu(gate_up: Tensor, wanted: Form, keep_in_fp8: bool) -> tuple[Forms, Operand]:
    """Returns the wanted forms of inner [M, W], and `gate_up` as backward takes it: itself, or in FP8."""
    height, width = len(gate_up), gate_up.shape[1] // 2
    inner = Forms.empty((height, width), wanted, gate_up)
    kept = Forms.empty(gate_up.shape, Form.ROWS if keep_in_fp8 else Form.NONE, gate_up)
    if inner.takes_kernel(gate_up.device):
        rows, warps = SQUARE_TILE if inner.columns else THIN_TILE
        swiglu_kernel[(ceil_div(height, rows) * (width // BLOCK),)](
            gate_up, *inner.sinks(), kept.sinks()[1], height, width, ROWS=rows, num_warps=warps
        )
    else:
        gate, up = gate_up.float().chunk(2, 1)
        inner.fill_reference(F.silu(gate) * up)
        kept.fill_reference(gate_up)
    return inner, kept.rows or gate_up


def swiglu_backward(
    grad_inner: Tensor, gate_up: Operand, wanted: Form, inner_wanted: Form
) -> tuple[Forms, Forms]:
    """Returns the wanted forms of the gradient of `gate_up`, and those of inner, recomputed."""
    height, width = grad_inner.shape
    grad = Forms.empty(gate_up.shape, wanted, grad_inner)
    inner = Forms.empty(grad_inner.shape, inner_wanted, grad_inner)
    if grad.takes_kernel(grad_inner.device):
        values, scales = (gate_up.data, gate_up.scale) if isinstance(gate_up, Quantized) else (gate_up, None)
        rows, warps = SQUARE_TILE if grad.columns or inner.columns else THIN_TILE
        parts = (3 if inner_wanted else 2) if SPLIT else 1
        swiglu_backward_kernel[(ceil_div(height, rows) * (width // BLOCK) * parts,)](
            grad_inner, values, scales, 0 if scales is None else scales.stride(1), *grad.sinks(), *inner.sinks(),
            height, width, ROWS=rows, PARTS=parts, num_warps=warps,
        )  # fmt: skip
    else:
        gate, up = (dequantize(gate_up) if isinstance(gate_up, Quantized) else gate_up.float()).chunk(2, 1)
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        grad.fill_reference(
            torch.cat([grad_inner * up * (sigmoid + silu * (1 - sigmoid)), grad_inner * silu], 1)
        )
        inner.fill_reference(silu * up)
    return grad, inner


@triton.jit
def _sigmoid(x):
    return reciprocal(1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _load_half(values, scales, scale_stride, row, block, height, width):
    tile = load_tile(values, 2 * width, row, tile_columns(block), height, None)
    if scales is not None:
        tile *= tl.load(scales + block * scale_stride + row, mask=row < height, other=0.0)[:, None]
    return tile


@triton.jit
def swiglu_kernel(gate_up, plain, rows, columns, kept, height, width, ROWS: tl.constexpr):
    blocks = width // 128
    row_block, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = row_block * ROWS + tile_rows(ROWS)
    gate = _load_half(gate_up, None, 0, row, block, height, width)
    up = _load_half(gate_up, None, 0, row, blocks + block, height, width)
    emit(gate, row_block, block, None, kept, None)
    emit(up, row_block, blocks + block, None, kept, None)
    emit(gate * _sigmoid(gate) * up, row_block, block, plain, rows, columns)


@triton.jit
def swiglu_backward_kernel(
    grad_inner, gate_up, scales, scale_stride, plain, rows, columns, inner_plain, inner_rows, inner_columns,
    height, width, ROWS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    blocks = width // 128
    tile, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    row_block, block = tile // blocks, tile % blocks
    row = row_block * ROWS + tile_rows(ROWS)
    if PARTS == 1:
        gate = _load_half(gate_up, scales, scale_stride, row, block, height, width)
        up = _load_half(gate_up, scales, scale_stride, row, blocks + block, height, width)
        grad = load_tile(grad_inner, width, row, tile_columns(block), height, None)
        sigmoid = _sigmoid(gate)
        silu = gate * sigmoid
        emit(silu * up, row_block, block, inner_plain, inner_rows, inner_columns)
        emit(grad * silu, row_block, blocks + block, plain, rows, columns)
        emit(grad * up * (sigmoid + silu * (1 - sigmoid)), row_block, block, plain, rows, columns)
    elif part == 0:
        gate = _load_half(gate_up, scales, scale_stride, row, block, height, width)
        up = _load_half(gate_up, scales, scale_stride, row, blocks + block, height, width)
        grad = load_tile(grad_inner, width, row, tile_columns(block), height, None)
        sigmoid = _sigmoid(gate)
        emit(grad * up * sigmoid * (1 + gate - gate * sigmoid), row_block, block, plain, rows, columns)
    elif part == 1:
        gate = _load_half(gate_up, scales, scale_stride, row, block, height, width)
        grad = load_tile(grad_inner, width, row, tile_columns(block), height, None)
        emit(grad * gate * _sigmoid(gate), row_block, blocks + block, plain, rows, columns)
    else:
        gate = _load_half(gate_up, scales, scale_stride, row, block, height, width)
        up = _load_half(gate_up, scales, scale_stride, row, blocks + block, height, width)
        emit(up * gate * _sigmoid(gate), row_block, block, inner_plain, inner_rows, inner_columns)
