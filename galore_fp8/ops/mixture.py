"""A mixture of gated MLPs as one autograd node, and the product that routes tokens among them.

    gather → [gate up] → SwiGLU → [down] → weighted sum

Each bracket is one grouped GEMM. Neither the gathered rows nor the experts' results are saved: backward
gathers again, and finds the routing weights' gradient on the narrow side of `down`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.layers.routing import Route, combine_rows, gather_tokens, plan_route
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward
from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.ops.block import fused_input_forms
from galore_fp8.ops.linear import Affine, Gradients, Kept, LinearGroup, is_accumulated
from galore_fp8.ops.operands import compute_dtype, fp8_or_warn, product, restore, save
from galore_fp8.ops.weight import Weight

# The router's gradient is small and sums over every token, so it is split to fill the GPU.
_TOKENS_PER_SPLIT, _MOST_SPLITS = 1024, 16


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` with fp32's accuracy, under autocast too: a close call must not hang on rounding."""
    return _RouterLogits.apply(x, weight)


def mix_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    fp8: bool,
    in_place: bool = False,
) -> Tensor:
    """For each token of x [T, D], the sum of its experts' MLPs.

    Args:
        chosen, weights: [T, k], its experts and their factors. A factor of zero gets no gradient.
        gate_up, down: [E, 2 W, D] with the gates first, and [E, D, W].
        in_place: See `Weight.add_gradient`.
    """
    fp8, dtype = fp8 and fp8_or_warn(x.device), compute_dtype(x)
    with on_device(x.device):
        route = plan_route(chosen, Weight.of(gate_up).shape[0])
        gemms = [LinearGroup([Affine(w)], fp8, dtype, groups=route.offsets) for w in (gate_up, down)]
        inner: list[Forms] = []
        weights = weights.float()
        result = _Mixture.apply(x.to(dtype), weights, gate_up, down, gemms, route, in_place, inner.append)
        with torch.no_grad():  # A recomputation has ended by now, with the saving.
            combine_rows(gemms[1].output(inner.pop()), route, weights, result.detach())
    return result


class _RouterLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _accurate_product(weight.float(), x.T).T

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        splits = max(1, min(len(x) // _TOKENS_PER_SPLIT, _MOST_SPLITS))
        grad_x = product(grad.to(x.dtype), weight.to(x.dtype).T, x.dtype)
        return grad_x, _accurate_product(grad.T, x, splits).to(weight.dtype)


def _accurate_product(small: Tensor, x: Tensor, splits: int = 1) -> Tensor:
    """`small @ x` in fp32. As the sum of three BF16 matrices, `small` meets a BF16 x on the tensor cores."""
    if x.dtype != torch.bfloat16:
        return matmul(small, x, out_dtype=torch.float32, split_k=splits)
    high = small.bfloat16()
    middle = (rest := small - high).bfloat16()
    parts = torch.cat([high, middle, (rest - middle).bfloat16()])
    return matmul(parts, x, out_dtype=torch.float32, split_k=splits).unflatten(0, (3, -1)).sum(0)


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        gemms: list[LinearGroup],
        route: Route,
        in_place: bool,
        hand_over: Callable[[Forms], None],
    ) -> Tensor:
        """The result is empty: the caller fills it, from the SwiGLU that is handed over."""
        gate_up, down = gemms
        rows = gather_tokens(x, route, gate_up.input_forms(columns=False))
        projected = gate_up.keep(rows, inputs=False).projected
        inner, kept = _gated(rows, gate_up, down)
        del rows
        ctx.gemms, ctx.in_place = gemms, in_place
        save(ctx, x, weights, projected, down.keep(inner, inputs=False).projected, kept, *route)
        hand_over(inner)
        return x.new_empty(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, down = ctx.gemms
        x, weights, projected, projected_inner, gates, *indices = restore(ctx)
        route = Route(*indices)
        gradients: Gradients = {}
        # As in a lone layer, a pass that reaches no `.grad` must leave the Rs alone.
        gate_up_learns, down_learns = (
            gemm.weights[0].projection is None or is_accumulated(node)
            for gemm, (node, _) in zip(ctx.gemms, ctx.next_functions[2:], strict=False)
        )

        grad_rows = gather_tokens(grad_output, route, down.gradient_forms(), weights)
        grad_gates, inner, dots = _swiglu_backward(down.input_gradient(grad_rows), gates, gate_up, down)
        del gates
        if down_learns:
            kept = Kept(inner.by_columns() if down.keeps_inputs else None, projected_inner)
            gradients |= down.weight_gradients(grad_rows, kept, in_place=ctx.in_place)
            del kept
        del grad_rows, inner

        if gate_up_learns:
            wanted = fused_input_forms(gate_up, rows=False)
            kept = Kept(gather_tokens(x, route, wanted).by_columns() if wanted else None, projected)
            gradients |= gate_up.weight_gradients(grad_gates, kept, in_place=ctx.in_place)
            del kept
        grad_x = combine_rows(gate_up.input_gradient(grad_gates), route)
        # The rows' gradients carry their weights already.
        grad_weights = torch.where(weights == 0, 0, dots[route.places] / weights)
        own = (gradients.get(id(gemm.params[0])) for gemm in ctx.gemms)
        return grad_x, grad_weights, *own, None, None, None, None


# The SwiGLU kernels take whole blocks. Experts of another width go through padded, unquantized copies.


def _gated(rows: Forms, gate_up: LinearGroup, down: LinearGroup) -> tuple[Forms, Operand]:
    wanted, width = down.input_forms(columns=False), down.width
    if width % BLOCK == 0:
        return gate_up.gated_output(rows, wanted, down.fp8 and down.trains)
    inner, kept = swiglu(_padded(gate_up.output(rows), width), Form.PLAIN, False)
    return down.prepare(_unpadded(inner, width), wanted), kept


def _swiglu_backward(
    grad_inner: Tensor, gates: Operand, gate_up: LinearGroup, down: LinearGroup
) -> tuple[Forms, Forms, Tensor]:
    """The gradient of the gates, inner again, and each row's product of `grad_inner` with inner."""
    wanted, inner_wanted, width = gate_up.gradient_forms(), fused_input_forms(down, rows=False), down.width
    dots = grad_inner.new_empty(len(grad_inner), dtype=torch.float32)
    if width % BLOCK == 0:
        return *swiglu_backward(grad_inner, gates, wanted, inner_wanted, dots), dots
    padded = swiglu_backward(_padded(grad_inner, width), gates, Form.PLAIN, Form.PLAIN, dots)
    grad, inner = (_unpadded(x, width) for x in padded)
    return gate_up.prepare(grad, wanted), down.prepare(inner, inner_wanted), dots


def _padded(x: Tensor, width: int) -> Tensor:
    return F.pad(x.unflatten(1, (-1, width)), (0, -width % BLOCK)).flatten(1)


def _unpadded(x: Forms, width: int) -> Tensor:
    assert x.plain is not None
    return x.plain.unflatten(1, (-1, width + -width % BLOCK))[..., :width].flatten(1)
