"""The last norm, the output head and the cross-entropy, a chunk of tokens at a time.

The gradients are formed in the forward pass, while a chunk's logits exist, so all the logits never do.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.language import ceil_div, round_up
from galore_fp8.kernels.layers.cross_entropy import cross_entropy_in_place
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.ops.operands import add_product, compute_dtype, product

# A chunk is a quarter of the tokens, within limits: short ones starve the GEMMs, long ones cost memory.
CHUNKS = 4
FEWEST_ROWS = 512
MOST_LOGITS = 2**28


def head_loss(
    hidden: Tensor, pending: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, targets: Tensor
) -> Tensor:
    """The summed cross-entropy of `rms_norm(hidden + pending) @ weight.T` against `targets` [tokens]."""
    with on_device(hidden.device):
        dtype, trains = compute_dtype(hidden), torch.is_grad_enabled()
        return _HeadLoss.apply(hidden, pending, norm_weight, weight, targets, eps, dtype, trains)


def chunk_rows(tokens: int, vocabulary: int) -> int:
    return max(FEWEST_ROWS, round_up(min(ceil_div(tokens, CHUNKS), MOST_LOGITS // vocabulary), 128))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        pending: Tensor,
        norm_weight: Tensor,
        weight: Tensor,
        targets: Tensor,
        eps: float,
        dtype: torch.dtype,
        trains: bool,
    ) -> Tensor:
        hidden, inverse_rms, forms = add_rms_norm(hidden, pending, norm_weight, eps, Form.PLAIN, dtype)
        normed, head = forms.plain, weight.to(dtype)
        assert normed is not None
        grad_weight = torch.zeros_like(weight) if trains and ctx.needs_input_grad[3] else None
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        rows = chunk_rows(len(hidden), len(weight))
        for chunk, chunk_targets, chunk_losses in zip(
            normed.split(rows), targets.split(rows), losses.split(rows), strict=True
        ):
            logits = product(chunk, head, dtype)
            cross_entropy_in_place(logits, chunk_targets, chunk_losses, trains)
            if grad_weight is not None:
                add_product(grad_weight, logits.T, chunk.T)
            if trains:
                product(logits, head.T, dtype, out=chunk)  # the chunk's gradient takes its place
        ctx.save_for_backward(normed, grad_weight, hidden, inverse_rms, norm_weight)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_normed, grad_weight, hidden, inverse_rms, norm_weight = ctx.saved_tensors
        grad_hidden, grad_norm, _ = rms_norm_backward(
            grad_normed * grad_loss, None, hidden, inverse_rms, norm_weight, Form.NONE
        )
        grad_weight = None if grad_weight is None else grad_weight.mul_(grad_loss)
        return grad_hidden, grad_hidden, grad_norm, grad_weight, None, None, None, None
