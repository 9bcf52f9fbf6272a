"""Checks of the fused kernels between a layer's GEMMs, against torch's own ops and autograd."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK, dequantize
from galore_fp8.kernels.language import round_up
from galore_fp8.kernels.layers.cross_entropy import cross_entropy_in_fp8, cross_entropy_in_place
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.kernels.layers.qk_norm import norm_and_rotate, norm_and_rotate_backward
from galore_fp8.kernels.layers.rope import (
    Rotary,
    ends_product,
    rope_backward,
    rope_in_place,
    rope_of_product,
    rotate,
)
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward, swiglu_of_product
from galore_fp8.kernels.product.operands import fp32_product
from galore_fp8.smoke.probe import BF16_ERROR, E4M3_ERROR, Inputs, Probe, each_form

LOSS_ROWS = 32


def norm(s: Inputs) -> Probe:
    hidden, pending, grad, grad_stream = (s.normal(s.tokens, s.width) for _ in range(4))
    weight, eps = s.normal(s.width), s.model.rms_norm_eps

    def call() -> tuple:
        total, inverse_rms, y = add_rms_norm(
            hidden, pending, weight, eps, s.forms | Form.SQUARE, torch.bfloat16
        )
        return y, *rms_norm_backward(grad, grad_stream, total, inverse_rms, weight, s.forms)[1:]

    y, grad_weight, grad_x = call()
    x, leaf_weight = _leaf(hidden + pending), _leaf(weight)
    exact = F.rms_norm(x, (s.width,), leaf_weight, eps)
    exact_x, exact_weight = torch.autograd.grad(exact, (x, leaf_weight), grad.float())
    results = [*each_form(y, exact), *each_form(grad_x, exact_x + grad_stream), (grad_weight, exact_weight)]
    return Probe(hidden.shape, call, results, s.forms_error)


def gated_activation(s: Inputs) -> Probe:
    width = round_up(s.inner, BLOCK)
    gate_up, grad = s.normal(s.tokens, 2 * width), s.normal(s.tokens, width)

    def call() -> tuple:
        inner, kept = swiglu(gate_up, s.forms & ~Form.COLUMNS, s.fp8)
        return (
            inner,
            kept,
            *swiglu_backward(grad, kept, s.forms, Form.COLUMNS | Form.SQUARE if s.fp8 else s.forms),
        )

    inner, kept, grad_gate_up, recomputed = call()
    x = _leaf(dequantize(kept) if s.fp8 else kept)
    exact = _gated(x)
    (exact_grad,) = torch.autograd.grad(exact, x, grad.float())
    results = [(x, gate_up.float()), *each_form(inner, _gated(gate_up.float()))]
    results += each_form(recomputed, exact) + each_form(grad_gate_up, exact_grad)
    if s.fp8:  # On Hopper, one form alone comes from another kernel.
        results += each_form(swiglu_backward(grad, kept, Form.ROWS, Form.NONE)[0], exact_grad)
    if s.fp8 and tier(s.device) == Tier.HOPPER:
        rows = quantize(s.normal(s.tokens, s.width))
        weights = quantize(s.normal(2 * width, s.width) / s.width**0.5, SQUARE_BLOCK)
        inner, kept = swiglu_of_product(rows, weights)
        exact = fp32_product(dequantize(rows), dequantize(weights).T)
        results += each_form(inner, _gated(exact)) + each_form(Forms(rows=kept), exact)
    return Probe(grad.shape, call, results, s.forms_error)


def rope(s: Inputs) -> Probe:
    heads = s.model.num_attention_heads, s.model.key_value_heads, s.model.key_value_heads
    widths = [count * s.model.head_size for count in heads]
    rotary = _rotary(s)
    qkv = s.normal(s.tokens, sum(round_up(width, BLOCK) for width in widths))
    k_start = round_up(widths[0], BLOCK)
    q, k = qkv[:, : widths[0]], qkv[:, k_start : k_start + widths[1]]
    grads = [s.normal(s.tokens, width) for width in widths]
    leaves = [_leaf(q), _leaf(k)]
    exact = [rotate(leaf, rotary) for leaf in leaves]
    rotated_back = torch.autograd.grad(exact, leaves, [grad.float() for grad in grads[:2]])
    padded = torch.cat([F.pad(grad, (0, -grad.shape[1] % BLOCK)) for grad in (*rotated_back, grads[2])], 1)

    def call() -> Forms:
        rope_in_place(q, k, rotary)
        return rope_backward(grads, rotary, s.forms)

    results = [*each_form(call(), padded), (q, exact[0]), (k, exact[1])]
    if s.fp8:  # On Hopper, one form alone comes from another kernel.
        results += each_form(rope_backward(grads, rotary, Form.ROWS), padded)
        rows = quantize(s.normal(s.tokens, s.width))
        if ends_product(rows, qkv.shape[1], rotary):
            weights = quantize(s.normal(qkv.shape[1], s.width) / s.width**0.5, SQUARE_BLOCK)
            joined = fp32_product(dequantize(rows), dequantize(weights).T)
            joined[:, :k_start] = rotate(joined[:, :k_start], rotary)
            results.append((rope_of_product(rows, weights, rotary, k_start), joined))
    return Probe(qkv.shape, call, results, s.forms_error)


def qk_norm(s: Inputs) -> Probe:
    size, eps = s.model.head_size, s.model.rms_norm_eps
    rotary, weight = _rotary(s), s.normal(size)
    x, grad, grad_x = (s.normal(s.tokens, s.model.num_attention_heads * size) for _ in range(3))

    def call() -> tuple[Tensor, Tensor]:
        y = norm_and_rotate(x, weight, eps, rotary)
        return y, norm_and_rotate_backward(grad, x, weight, eps, rotary, grad_x)

    y, grad_weight = call()
    leaves = _leaf(x), _leaf(weight)
    exact = rotate(F.rms_norm(leaves[0].view(-1, size), (size,), leaves[1], eps).view_as(x), rotary)
    exact_x, exact_weight = torch.autograd.grad(exact, leaves, grad.float())
    return Probe(x.shape, call, [(y, exact), (grad_x, exact_x), (grad_weight, exact_weight)], BF16_ERROR)


def cross_entropy(s: Inputs, in_fp8: bool = False) -> Probe:
    logits, losses = s.normal(LOSS_ROWS, s.model.vocab_size), s.normal(LOSS_ROWS, dtype=torch.float32)
    logits *= 4  # so that some probabilities are near 1, and count beside the target's −1
    targets = s.integers([row * s.model.vocab_size // LOSS_ROWS for row in range(LOSS_ROWS)]).long()
    x = _leaf(logits)
    exact = F.cross_entropy(x, targets, reduction="none")
    (exact_grad,) = torch.autograd.grad(exact.sum(), x)
    results = [(losses, exact)]
    if in_fp8:
        call = functools.partial(cross_entropy_in_fp8, logits, targets, losses)
        return Probe(logits.shape, call, [*results, *each_form(call(), exact_grad)], E4M3_ERROR)
    in_place = functools.partial(cross_entropy_in_place, logits, targets, losses, True)
    in_place()
    return Probe(logits.shape, in_place, [*results, (logits, exact_grad)], BF16_ERROR)


def _rotary(s: Inputs) -> Rotary:
    """In fp16, as a model has it beside BF16."""
    angles = s.normal(s.tokens // 2, s.model.head_size // 2, dtype=torch.float32)
    return Rotary(angles.cos().half(), angles.sin().half())


def _gated(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def _leaf(x: Tensor) -> Tensor:
    return x.float().contiguous().requires_grad_()
