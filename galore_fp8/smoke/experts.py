"""Checks of the kernels of a mixture of experts, against plain indexing and products."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import forms_of, quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.language import round_up
from galore_fp8.kernels.layers.routing import Route, combine_rows, gather_tokens, plan_route
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward, swiglu_of_product
from galore_fp8.kernels.product.operands import fp32_product
from galore_fp8.ops.mixture import router_logits
from galore_fp8.ops.operands import add_product, product
from galore_fp8.smoke.probe import BF16_ERROR, FP32_ERROR, Inputs, Probe, each_form

EXPERTS, TOP_K = 4, 2


def router(s: Inputs) -> Probe:
    x = s.normal(s.tokens, s.width)
    weight = s.normal(s.model.num_experts or EXPERTS, s.width, dtype=torch.float32)
    grad = s.normal(s.tokens, len(weight), dtype=torch.float32)

    def call() -> tuple[Tensor, ...]:
        leaf = weight.detach().requires_grad_()  # An earlier call's would tie backward to that call's stream.
        logits = router_logits(x, leaf)
        return logits.detach(), *torch.autograd.grad(logits, leaf, grad)

    exact = [fp32_product(x, weight.T), fp32_product(grad.T, x)]
    results = list(zip(call(), exact, strict=True))
    return Probe((*x.shape, len(weight)), call, results, FP32_ERROR)


def gather(s: Inputs) -> Probe:
    route, x, weights = _route(s), s.normal(s.tokens, s.width), s.normal(s.tokens, TOP_K).float()
    exact = x.new_zeros(2, len(route.sources), s.width, dtype=torch.float32)
    exact[0, route.places] = x.float()[:, None]
    exact[1, route.places] = x[:, None] * weights[..., None]
    lone = [Form.ROWS, Form.COLUMNS | Form.SQUARE] if s.fp8 else [Form.PLAIN]

    def call() -> Forms:
        return gather_tokens(x, route, s.forms, weights)

    results = [pair for form in lone for pair in each_form(gather_tokens(x, route, form), exact[0])]
    return Probe(exact.shape[1:], call, results + each_form(call(), exact[1]), s.forms_error)


def combine(s: Inputs) -> Probe:
    route, weights, width = _route(s), s.normal(s.tokens, TOP_K).float(), round_up(s.inner, BLOCK)
    rows, grad_inner, plain = (s.normal(len(route.sources), n) for n in (s.width, width, 2 * width))
    gate_up = forms_of(plain, Form.ROWS).by_rows() if s.fp8 else plain
    dots = rows.new_empty(2, len(rows), dtype=torch.float32)

    def call() -> tuple[Tensor, ...]:
        # On Hopper, one form alone comes from another kernel.
        for wanted, out in zip((s.forms, s.forms & ~Form.COLUMNS), dots, strict=True):
            swiglu_backward(grad_inner, gate_up, wanted, Form.NONE, out)
        return combine_rows(rows, route, weights), combine_rows(rows, route), *dots

    chosen, (gate, up) = rows[route.places].float(), _values(gate_up).chunk(2, 1)
    exact = [
        (chosen * weights[..., None]).sum(1),
        chosen.sum(1),
        *[(grad_inner * F.silu(gate) * up).sum(1)] * 2,
    ]
    return Probe(rows.shape, call, list(zip(call(), exact, strict=True)), BF16_ERROR)


def products(s: Inputs, fp8: bool) -> Probe:
    """An expert's forward GEMM, and its gradient added to one that exists."""
    route = _route(s)
    x, grad = (s.normal(len(route.sources), width) for width in (s.width, s.inner))
    stack, total = s.normal(EXPERTS, s.inner, s.width), s.normal(EXPERTS, s.inner, s.width).float()
    inputs, outputs, weights = Forms(x), Forms(grad), Forms(stack)
    if fp8:
        inputs, outputs = forms_of(x, s.forms | Form.SQUARE), forms_of(grad, Form.COLUMNS)
        weights = forms_of(stack, Form.ROWS, SQUARE_BLOCK)
    factors = inputs.by_rows(), weights.by_rows(), outputs.by_columns(), inputs.by_columns()
    rows, matrices, left, right = map(_values, factors)
    exact, exact_total = torch.zeros_like(grad, dtype=torch.float32), total.clone()
    for expert, (first, last) in enumerate(pairwise(route.offsets.tolist())):
        exact[first:last] = fp32_product(rows[first:last], matrices[expert].T)
        exact_total[expert] += fp32_product(left[:, first:last], right[:, first:last].T)

    def call() -> Tensor:
        add_product(total, factors[2], factors[3], route.offsets)
        return product(factors[0], factors[1], x.dtype, groups=route.offsets)

    return Probe((len(x), *stack.shape), call, [(call(), exact), (total, exact_total)], BF16_ERROR)


def gated_product(s: Inputs) -> Probe:
    """The gate and up GEMM with its SwiGLU, which on Hopper are one kernel."""
    route, width = _route(s), round_up(s.inner, BLOCK)
    rows = quantize(s.normal(len(route.sources), s.width))
    weights = quantize(s.normal(EXPERTS, 2 * width, s.width) / s.width**0.5, SQUARE_BLOCK)

    def call() -> tuple[Forms, Operand]:
        if tier(s.device) == Tier.HOPPER:
            return swiglu_of_product(rows, weights, route.offsets)
        return swiglu(product(rows, weights, torch.bfloat16, groups=route.offsets), Form.ROWS, True)

    values, spans = dequantize(rows), zip(pairwise(route.offsets.tolist()), dequantize(weights), strict=True)
    exact = torch.cat([fp32_product(values[first:last], w.T) for (first, last), w in spans])
    (gate, up), (inner, kept) = exact.chunk(2, 1), call()
    found = (_values(x)[: len(exact)] for x in (inner.by_rows(), kept))
    return Probe(
        (*rows.shape, width), call, list(zip(found, (F.silu(gate) * up, exact), strict=True)), s.forms_error
    )


def _route(s: Inputs) -> Route:
    """The second expert is idle."""
    scores = s.normal(s.tokens, EXPERTS).index_fill_(1, s.integers([1]).long(), -torch.inf)
    return plan_route(scores.topk(TOP_K).indices, EXPERTS)


def _values(x: Operand) -> Tensor:
    return dequantize(x) if isinstance(x, Quantized) else x.float()
