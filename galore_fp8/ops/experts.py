"""A linear layer for each group of rows, as in a mixture of experts, with all three GEMMs grouped in FP8."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import forms_of, quantize_groups
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK, Quantized
from galore_fp8.kernels.gemm.grouped import check_offsets, group_blocks, grouped_gemm, grouped_weight_gradient
from galore_fp8.ops.operands import check_fp8_dtypes, compute_dtype, fp8_or_warn, restore, save


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`x[offsets[g]:offsets[g+1]] @ weight[g].T` for x [M, in] and weight [G, out, in]; zero elsewhere."""
    if x.dim() != 2 or x.shape[1] != weight.shape[2]:
        raise ValueError(f"an input {list(x.shape)} does not fit weights {list(weight.shape)}")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.device}")
    check_offsets(offsets, len(weight), x)
    dtype = compute_dtype(x)
    check_fp8_dtypes(x, weight, dtype)
    if torch.compiler.is_compiling():
        return _compiled_forward(x, weight, offsets, dtype)
    if not fp8_or_warn(x.device):
        return _unquantized(x.to(dtype), weight.to(dtype), offsets)
    with on_device(x.device):
        return _GroupedLinear.apply(x, weight, offsets, dtype, torch.is_grad_enabled())


def _unquantized(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """One product a group. It reads the offsets on the host, and so waits for the GPU."""
    bounds = offsets.clamp(0, len(x)).tolist()
    parts = [F.linear(x[first:last], w) for (first, last), w in zip(pairwise(bounds), weight, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, bounds[0], len(x) - bounds[-1]))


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
        ctx.dtypes = x.dtype, weight.dtype
        save(ctx, inputs.columns, weights.columns, offsets, spans, block_offsets)
        return grouped_gemm(inputs.rows, weights.rows, offsets, out_dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(grad_output, *restore(ctx), *ctx.dtypes), None, None, None


def _gradients(
    grad_output: Tensor,
    inputs: Quantized | None,
    weights: Quantized | None,
    offsets: Tensor,
    spans: Tensor,
    block_offsets: Tensor,
    input_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient if the transposed `weights` are given, and the weight's if the `inputs` are."""
    grad = quantize_groups(grad_output, spans, _forms(inputs is not None))
    grad_input = grad_weight = None
    if weights is not None and grad.rows is not None:
        grad_input = grouped_gemm(grad.rows, weights, offsets, out_dtype=input_dtype)
    if inputs is not None and grad.columns is not None:
        shape = (len(offsets) - 1, grad_output.shape[1], inputs.shape[0])
        grad_weight = grad_output.new_empty(shape, dtype=weight_dtype)
        grouped_weight_gradient(grad.columns, inputs, block_offsets, out=grad_weight)
    return grad_input, grad_weight


def _forms(transposed_too: bool) -> Form:
    return Form.ROWS | Form.COLUMNS if transposed_too else Form.ROWS


# Under torch.compile each pass is one opaque node. Backward quantizes again, and gets the same bits.


@torch.library.custom_op("galore_fp8::grouped_linear", mutates_args=())
def _compiled_forward(x: Tensor, weight: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    if not fp8_or_warn(x.device):
        return _unquantized(x.to(dtype), weight.to(dtype), offsets)
    with on_device(x.device), torch.no_grad():
        return _GroupedLinear.apply(x, weight, offsets, dtype, False)


@torch.library.custom_op("galore_fp8::grouped_linear_backward", mutates_args=())
def _compiled_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, trains: bool
) -> tuple[Tensor, Tensor]:
    grad_input: Tensor | None
    grad_weight = None
    if not fp8_or_warn(x.device):
        grad_input = _unquantized(grad_output, weight.mT.to(grad_output.dtype), offsets).to(x.dtype)
        if trains:
            cast, bounds = x.to(grad_output.dtype), offsets.clamp(0, len(x)).tolist()
            products = [grad_output[first:last].T @ cast[first:last] for first, last in pairwise(bounds)]
            grad_weight = torch.stack(products).to(weight.dtype)
    else:
        with on_device(x.device), torch.no_grad():
            spans, block_offsets = group_blocks(offsets, len(x))
            inputs = quantize_groups(x, spans, Form.COLUMNS).columns if trains else None
            weights = forms_of(weight, Form.COLUMNS, SQUARE_BLOCK).columns
            grad_input, grad_weight = _gradients(
                grad_output, inputs, weights, offsets, spans, block_offsets, x.dtype, weight.dtype
            )
    assert grad_input is not None
    return grad_input, weight.new_empty(0) if grad_weight is None else grad_weight


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, torch.dtype], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
    trains = ctx.needs_input_grad[1]
    grad_input, grad_weight = _compiled_backward(grad_output, *ctx.saved_tensors, trains)
    return grad_input, grad_weight if trains else None, None, None


_compiled_forward.register_fake(
    lambda x, weight, offsets, dtype: x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)
)
_compiled_forward.register_autograd(_differentiate, setup_context=_save_inputs)
_compiled_backward.register_fake(
    lambda _, x, weight, offsets, trains: (
        x.new_empty(x.shape),
        weight.new_empty(weight.shape if trains else 0),
    )
)
