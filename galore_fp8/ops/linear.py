"""`F.linear` in blockwise FP8, or with its weight's gradient projected, or both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function_variadic

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.ops.linear_group import Kept, LinearGroup
from galore_fp8.ops.precision import check_fp8_dtypes, compute_dtype, fp8_or_warn
from galore_fp8.ops.saving import restore, save
from galore_fp8.ops.subspace import subspace_of


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp8: bool = False) -> Tensor:
    """`x @ weight.T + bias` for x [..., in]. If the weight has a `Subspace`, backward writes into that."""
    if not fp8 and has_torch_function_variadic(x, weight, bias):
        return handle_torch_function(linear, (x, weight, bias), x, weight, bias)  # for `fp8_mode`
    is_projected = subspace_of(weight) is not None
    if not fp8 and not is_projected:
        return F.linear(x, weight, bias)
    dtype = compute_dtype(x)
    _check(x, weight, bias)
    if fp8:
        check_fp8_dtypes(x, weight, dtype)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if torch.compiler.is_compiling() and not is_projected:
        y = _compiled_forward(rows, weight, dtype)
    else:
        y = _eager(rows, weight, fp8, dtype)
    y = y.view(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias.to(dtype)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"an input {list(x.shape)} does not fit a weight {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"a bias {list(bias.shape)} does not fit a weight {list(weight.shape)}")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.device}")


def _group(weight: Tensor, fp8: bool, dtype: torch.dtype) -> LinearGroup:
    return LinearGroup([weight], fp8 and fp8_or_warn(weight.device), dtype)


def _eager(x: Tensor, weight: Tensor, fp8: bool, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        # A subspace changes between steps and is written in backward, which a compiled graph cannot follow.
        return torch.compiler.disable(_eager)(x, weight, fp8, dtype)
    with on_device(x.device):
        return _Linear.apply(_group(weight, fp8, dtype), x, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: LinearGroup, x: Tensor, weight: Tensor) -> Tensor:
        inputs = group.prepare(x, group.input_forms())
        ctx.group, ctx.input_dtype = group, x.dtype
        # The weight is saved so that autograd notices a change in place.
        save(ctx, *group.keep(inputs, source=x), weight)
        return group.output(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        group: LinearGroup = ctx.group
        grad = group.prepare(grad_output, group.gradient_forms())
        grad_input = group.input_gradient(grad, ctx.input_dtype) if ctx.needs_input_grad[1] else None
        kept = Kept(*restore(ctx)[:2])
        return None, grad_input, *group.weight_gradients(grad, kept, in_place=False, source=grad_output)


# Under torch.compile each pass is one opaque node. Backward quantizes x again, and gets the same bits.


@torch.library.custom_op("galore_fp8::linear", mutates_args=())
def _compiled_forward(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    with on_device(x.device):
        group = _group(weight, True, dtype)
        return group.output(group.prepare(x, Form.ROWS))


@torch.library.custom_op("galore_fp8::linear_backward", mutates_args=())
def _compiled_backward(grad_output: Tensor, x: Tensor, weight: Tensor, trains: bool) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        group = _group(weight.detach().requires_grad_(trains), True, grad_output.dtype)
    with on_device(x.device), torch.no_grad():
        grad = group.prepare(grad_output, group.gradient_forms())
        inputs = group.prepare(x, Form.COLUMNS) if trains else Forms()
        (grad_weight,) = group.weight_gradients(grad, group.keep(inputs), in_place=False)
        grad_input = group.input_gradient(grad, x.dtype)
    return grad_input, weight.new_empty(0) if grad_weight is None else grad_weight


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, torch.dtype], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    grad_input, grad_weight = _compiled_backward(grad_output, x, weight, ctx.needs_input_grad[1])
    return grad_input, grad_weight if ctx.needs_input_grad[1] else None, None


_compiled_forward.register_fake(
    lambda x, weight, dtype: x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
)
_compiled_forward.register_autograd(_differentiate, setup_context=_save_inputs)
_compiled_backward.register_fake(
    lambda _, x, weight, trains: (x.new_empty(x.shape), weight.new_empty(weight.shape if trains else 0))
)
