"""A linear layer for each group of rows, as in a mixture of experts, with all three GEMMs grouped in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.forms import Form
from galore_fp8.kernels.grouped_gemm import check_offsets, group_blocks, grouped_gemm, grouped_weight_gradient
from galore_fp8.kernels.quantize import forms_of, quantize_groups
from galore_fp8.kernels.quantized import SQUARE_BLOCK
from galore_fp8.ops.precision import compute_dtype
from galore_fp8.ops.saving import restore, save


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`x[offsets[g]:offsets[g+1]] @ weight[g].T` for x [M, in] and weight [G, out, in]; zero elsewhere."""
    if x.dim() != 2 or x.shape[1] != weight.shape[2]:
        raise ValueError(f"an input {list(x.shape)} does not fit weights {list(weight.shape)}")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.device}")
    check_offsets(offsets, len(weight), x)
    with on_device(x.device):
        return _GroupedLinear.apply(x, weight, offsets, compute_dtype(x), torch.is_grad_enabled())


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor, dtype: torch.dtype, trains: bool
    ) -> Tensor:
        input_learns, weight_learns = (trains and needed for needed in ctx.needs_input_grad[:2])
        spans, block_offsets = group_blocks(offsets, len(x))
        inputs = quantize_groups(x, spans, _forms(weight_learns))
        weights = forms_of(weight, _forms(input_learns), SQUARE_BLOCK)
        assert inputs.rows is not None and weights.rows is not None
        ctx.input_dtype, ctx.weight_shape, ctx.weight_dtype = x.dtype, weight.shape, weight.dtype
        save(ctx, inputs.columns, weights.columns, offsets, spans, block_offsets)
        return grouped_gemm(inputs.rows, weights.rows, offsets, out_dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weights, offsets, spans, block_offsets = restore(ctx)
        grad = quantize_groups(grad_output, spans, _forms(inputs is not None))
        grad_input = grad_weight = None
        if weights is not None and grad.rows is not None:
            grad_input = grouped_gemm(grad.rows, weights, offsets, out_dtype=ctx.input_dtype)
        if grad.columns is not None:
            grad_weight = grad_output.new_empty(ctx.weight_shape, dtype=ctx.weight_dtype)
            grouped_weight_gradient(grad.columns, inputs, block_offsets, out=grad_weight)
        return grad_input, grad_weight, None, None, None


def _forms(transposed_too: bool) -> Form:
    return Form.ROWS | Form.COLUMNS if transposed_too else Form.ROWS
