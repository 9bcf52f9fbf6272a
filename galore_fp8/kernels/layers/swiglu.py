"""SwiGLU: inner = silu(gate) · up, for gate and up side by side in [M, 2 W], with W a multiple of 128."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, free_multiprocessors, tier
from galore_fp8.kernels.fp8.forms import (
    SQUARE_TILE,
    THIN_TILE,
    Form,
    Forms,
    Operand,
    emit,
    load_raw,
    load_tile,
    reciprocal,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.fp8.quantized import BLOCK, ROW_BLOCK, Quantized, dequantize
from galore_fp8.kernels.gemm.schedule import TILINGS, choose_tiling, first_launch_rows
from galore_fp8.kernels.language import ceil_div, tl, triton

_PAIRED = TILINGS[False][0]  # Each warpgroup has two panels side by side.


def swiglu(gate_up: Tensor, wanted: Form, keep_in_fp8: bool) -> tuple[Forms, Operand]:
    """Returns the wanted forms of inner [M, W], and `gate_up` as backward takes it: itself, or in FP8."""
    height, width = gate_up.shape[0], gate_up.shape[1] // 2
    inner = Forms.empty((height, width), wanted, gate_up)
    kept = Forms.empty(gate_up.shape, Form.ROWS if keep_in_fp8 else Form.NONE, gate_up)
    if inner.takes_kernel(gate_up.device):
        tile = SQUARE_TILE if inner.columns else THIN_TILE
        swiglu_kernel[(ceil_div(height, tile["ROWS"]) * (width // BLOCK),)](
            gate_up, *inner.sinks(), kept.sinks()[1], height, width, **tile
        )
    else:
        gate, up = gate_up.float().chunk(2, 1)
        inner.fill_reference(F.silu(gate) * up)
        kept.fill_reference(gate_up)
    return inner, kept.rows or gate_up


def fuses_with_product(x: Operand, N: int, groups: int = 1) -> bool:
    """Whether `swiglu_of_product` takes x and N rows of weights: where the GEMM alone would tile alike."""
    if not (isinstance(x, Quantized) and tier(x.data.device) == Tier.HOPPER and len(x.data)):
        return False
    (M, K), processors, is_dense = x.shape, free_multiprocessors(x.data.device), groups == 1
    is_whole = not is_dense or first_launch_rows(M, N, K, False, processors) == M
    return is_whole and choose_tiling(M // groups, N, K, groups, False, processors, is_dense) == (_PAIRED, 1)


def swiglu_of_product(
    x: Quantized, weights: Quantized, offsets: Tensor | None = None
) -> tuple[Forms, Quantized]:
    """`swiglu` of the BF16 product `x @ weights.T`, with both results as FP8 rows, in one launch.

    A stack of `weights` comes with the `offsets` of a `Route`. Rows past the last are left unwritten.
    """
    from galore_fp8.kernels.gemm.hopper_launch import launch_gated  # Gluon has no stand-in to import

    height, width, device = x.shape[0], weights.shape[-2], x.data.device
    gate_up, inner = (Quantized.empty((height, size), ROW_BLOCK, device) for size in (width, width // 2))
    launch_gated(x, weights, offsets, gate_up, inner, _PAIRED)
    return Forms(rows=inner), gate_up


def swiglu_backward(
    grad_inner: Tensor, gate_up: Operand, wanted: Form, inner_wanted: Form, dots: Tensor | None = None
) -> tuple[Forms, Forms]:
    """Returns the wanted forms of the gradient of `gate_up`, and those of inner, recomputed.

    The fp32 `dots` [M] receive each row's product of `grad_inner` with inner: the gradient of a gain on it.
    """
    height, width = grad_inner.shape
    grad = Forms.empty(gate_up.shape, wanted, grad_inner)
    inner = Forms.empty(grad_inner.shape, inner_wanted, grad_inner)
    if not grad.takes_kernel(grad_inner.device):
        gate, up = _gate_and_up(gate_up)
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        grad.fill_reference(
            torch.cat([grad_inner * up * (sigmoid + silu * (1 - sigmoid)), grad_inner * silu], 1)
        )
        inner.fill_reference(silu * up)
        if dots is not None:
            torch.sum(grad_inner * (silu * up), 1, out=dots)
        return grad, inner

    inputs = _backward_inputs(grad_inner, gate_up)
    if grad.takes_hopper_kernel(grad_inner) and inner_wanted in Form.COLUMNS | Form.SQUARE:
        from galore_fp8.kernels.fp8.hopper import write_both_forms  # Gluon has no stand-in to import

        outputs = [grad.narrow(1, 0, width), grad.narrow(1, width, width), *([inner] if inner_wanted else [])]
        if dots is None:
            write_both_forms(_load_for_backward, _swiglu_backward, inputs, outputs, registers=128)
        else:
            terms = dots.new_empty(width // BLOCK, height)
            write_both_forms(
                _load_for_dots, _swiglu_backward_and_dots, (inputs, terms), outputs, registers=128
            )
            torch.sum(terms, 0, out=dots)
        if grad.plain is not None:
            _launch_backward(inputs, Forms(grad.plain), Forms())
    else:
        _launch_backward(inputs, grad, inner)
        if dots is not None:
            inner_dot_kernel[(ceil_div(height, THIN_TILE["ROWS"]),)](inputs, dots, **THIN_TILE)
    return grad, inner


def _gate_and_up(gate_up: Operand) -> tuple[Tensor, ...]:
    return (dequantize(gate_up) if isinstance(gate_up, Quantized) else gate_up.float()).chunk(2, 1)


def _backward_inputs(grad_inner: Tensor, gate_up: Operand) -> tuple[Any, ...]:
    if isinstance(gate_up, Quantized):
        return grad_inner, *grad_inner.shape, (gate_up.data, gate_up.scale, gate_up.scale.stride(1))
    return grad_inner, *grad_inner.shape, (gate_up,)


def _launch_backward(inputs: tuple[Any, ...], grad: Forms, inner: Forms) -> None:
    _, height, width, _ = inputs
    # Three square tiles of results do not fit in registers, so there each gets its own program.
    tile, parts = (SQUARE_TILE, 3) if grad.columns or inner.columns else (THIN_TILE, 1)
    swiglu_backward_kernel[(ceil_div(height, tile["ROWS"]) * (width // BLOCK) * parts,)](
        inputs, *grad.sinks(), *inner.sinks(), PARTS=parts, **tile
    )


@triton.jit
def _sigmoid(x):
    return reciprocal(1 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def gated(gate, up):
    return gate * _sigmoid(gate) * up


@triton.jit
def swiglu_kernel(gate_up, plain, rows, columns, kept, height, width, ROWS: tl.constexpr):
    blocks = width // 128
    row_block, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = row_block * ROWS + tile_rows(ROWS)
    gate = load_tile(gate_up, 2 * width, row, tile_columns(block), height, None)
    up = load_tile(gate_up + width, 2 * width, row, tile_columns(block), height, None)
    emit(gate, row_block, block, None, kept, None)
    emit(up, row_block, blocks + block, None, kept, None)
    emit(gated(gate, up), row_block, block, plain, rows, columns)


@triton.jit
def _load_for_backward(inputs, row, block, column):
    grad_inner, height, width, source = inputs
    gate_scale = tl.where(row < height, 1.0, 0.0)
    up_scale = gate_scale
    if len(source) > 1:
        gate_scale = tl.load(source[1] + block * source[2] + row, mask=row < height, other=0.0)
        up_scale = tl.load(source[1] + (width // 128 + block) * source[2] + row, mask=row < height, other=0.0)
    gate = load_raw(source[0], 2 * width, row, column, height, None)
    up = load_raw(source[0] + width, 2 * width, row, column, height, None)
    return load_raw(grad_inner, width, row, column, height, None), gate, up, gate_scale, up_scale


@triton.jit
def _swiglu_backward(grad, gate, up, gate_scale, up_scale):
    """Returns the gradients of gate and of up, and inner."""
    gate, up = gate.to(tl.float32) * gate_scale[:, None], up.to(tl.float32) * up_scale[:, None]
    grad, sigmoid = grad.to(tl.float32), _sigmoid(gate)
    silu = gate * sigmoid
    return grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu, silu * up


@triton.jit
def _load_for_dots(inputs, row, block, column):
    height = inputs[0][1]
    return _load_for_backward(inputs[0], row, block, column), inputs[1] + block * height + row, row < height


@triton.jit
def _swiglu_backward_and_dots(loaded, terms, inside):
    results = _swiglu_backward(*loaded)
    tl.store(terms, tl.sum(loaded[0].to(tl.float32) * results[2], 1), inside)
    return results


@triton.jit
def inner_dot_kernel(inputs, dots, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    terms = tl.zeros((ROWS, 128), tl.float32)
    for block in range(inputs[2] // 128):
        loaded = _load_for_backward(inputs, row, block, tile_columns(block))
        terms += loaded[0].to(tl.float32) * _swiglu_backward(*loaded)[2]
    tl.store(dots + row, tl.sum(terms, 1), row < inputs[1])


@triton.jit
def swiglu_backward_kernel(
    inputs, plain, rows, columns, inner_plain, inner_rows, inner_columns,
    ROWS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    blocks, tile = inputs[2] // 128, tl.program_id(0) // PARTS
    row_block, block = tile // blocks, tile % blocks
    for part in tl.static_range(PARTS):
        if tl.program_id(0) % PARTS == part:
            loaded = _load_for_backward(
                inputs, row_block * ROWS + tile_rows(ROWS), block, tile_columns(block)
            )
            grad_gate, grad_up, inner = _swiglu_backward(*loaded)
            if part == 0:
                emit(grad_gate, row_block, block, plain, rows, columns)
            if part == 1 % PARTS:
                emit(grad_up, row_block, blocks + block, plain, rows, columns)
            if part == 2 % PARTS:
                emit(inner, row_block, block, inner_plain, inner_rows, inner_columns)
