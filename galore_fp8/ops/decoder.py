"""A decoder layer as two autograd nodes, one on each side of attention.

Within a node, each kernel writes the next GEMM's operand directly, and nothing is saved but what backward
reads: the residual stream before each norm, gate and up in FP8, and the projected inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.kernels.layers.rope import Rotary, rope_backward, rope_in_place
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward
from galore_fp8.ops.linear_group import Kept, LinearGroup
from galore_fp8.ops.precision import compute_dtype
from galore_fp8.ops.saving import restore, save


def before_attention(
    hidden: Tensor,
    pending: Tensor | None,
    norm_weight: Tensor,
    weights: Sequence[Tensor],
    rotary: Rotary,
    eps: float,
    fp8: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `hidden + pending` [tokens, width], and the rotated q and k and the v of its norm.

    `weights` are those of q, k and v.
    """
    qkv = LinearGroup(weights, fp8, compute_dtype(hidden))
    with on_device(hidden.device):
        return _BeforeAttention.apply(qkv, rotary, eps, hidden, pending, norm_weight, *weights)


def after_attention(
    hidden: Tensor, mixed: Tensor, norm_weight: Tensor, weights: Sequence[Tensor], eps: float, fp8: bool
) -> tuple[Tensor, Tensor]:
    """Returns `hidden` plus the projection of attention's result `mixed`, and the MLP of that sum's norm.

    `weights` are those of o, gate, up and down.
    """
    dtype = compute_dtype(hidden)
    gate_up = LinearGroup(weights[1:3], fp8, dtype)
    groups = (
        LinearGroup(weights[:1], fp8, dtype),
        gate_up,
        LinearGroup(weights[3:], fp8, dtype, gate_up.starts[1]),
    )
    with on_device(hidden.device):
        return _AfterAttention.apply(
            groups, torch.is_grad_enabled(), eps, hidden, mixed, norm_weight, *weights
        )


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: LinearGroup,
        rotary: Rotary,
        eps: float,
        hidden: Tensor,
        pending: Tensor | None,
        norm_weight: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        hidden, inverse_rms, normed = add_rms_norm(
            hidden, pending, norm_weight, eps, qkv.input_forms(), qkv.dtype
        )
        joined = qkv.output(normed)
        q, k, v = (joined.narrow(1, start, len(w)) for start, w in zip(qkv.starts, weights, strict=False))
        rope_in_place(q, k, rotary)
        ctx.qkv, ctx.rotary, ctx.has_pending = qkv, rotary, pending is not None
        save(ctx, hidden, inverse_rms, norm_weight, *qkv.keep(normed))
        return hidden, q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor, *grad_qkv: Tensor) -> tuple[Tensor | None, ...]:
        qkv: LinearGroup = ctx.qkv
        hidden, inverse_rms, norm_weight, *kept = restore(ctx)
        grad_joined = rope_backward(grad_qkv, ctx.rotary, qkv.gradient_forms())
        grad_weights = qkv.weight_gradients(grad_joined, Kept(*kept), in_place=True)
        grad_hidden, grad_norm, _ = rms_norm_backward(
            qkv.input_gradient(grad_joined), grad_hidden, hidden, inverse_rms, norm_weight, Form.NONE
        )
        return (
            None,
            None,
            None,
            grad_hidden,
            grad_hidden if ctx.has_pending else None,
            grad_norm,
            *grad_weights,
        )


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        groups: tuple[LinearGroup, LinearGroup, LinearGroup],
        trains: bool,
        eps: float,
        hidden: Tensor,
        mixed: Tensor,
        norm_weight: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        out, gate_up, down = ctx.groups = groups
        attended = out.prepare(mixed, out.input_forms())
        hidden, inverse_rms, normed = add_rms_norm(
            hidden, out.output(attended), norm_weight, eps, gate_up.input_forms(), gate_up.dtype
        )
        # The widest tensor, the MLP's inner one, is not kept: backward gets it from gate and up.
        inner, gates = swiglu(gate_up.output(normed), down.input_forms(columns=False), down.fp8 and trains)
        kept = (*out.keep(attended), *gate_up.keep(normed), down.keep(inner, inputs=False).projected)
        save(ctx, hidden, inverse_rms, norm_weight, gates, *kept)
        return hidden, down.output(inner)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor, grad_pending: Tensor) -> tuple[Tensor | None, ...]:
        out, gate_up, down = ctx.groups
        hidden, inverse_rms, norm_weight, gates, *kept = restore(ctx)

        grad_down = down.prepare(grad_pending, down.gradient_forms())
        grad_gates, inner = swiglu_backward(
            down.input_gradient(grad_down), gates, gate_up.gradient_forms(), down.input_forms(rows=False)
        )
        down_kept = Kept(inner.by_columns() if down.keeps_inputs else None, kept[4])
        del gates  # Under checkpointing, a layer's backward is the peak of memory.
        grad_weights = down.weight_gradients(grad_down, down_kept, in_place=True)
        del grad_down, down_kept, inner
        grad_weights[:0] = gate_up.weight_gradients(grad_gates, Kept(*kept[2:4]), in_place=True)

        grad_hidden, grad_norm, grad_out = rms_norm_backward(
            gate_up.input_gradient(grad_gates),
            grad_hidden,
            hidden,
            inverse_rms,
            norm_weight,
            out.gradient_forms(),
        )
        grad_weights[:0] = out.weight_gradients(grad_out, Kept(*kept[:2]), in_place=True)
        return None, None, None, grad_hidden, out.input_gradient(grad_out), grad_norm, *grad_weights
