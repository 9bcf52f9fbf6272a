"""The two ends of a model, whose weights have a row for each token of the vocabulary.

The last norm, the head and the cross-entropy take a chunk of tokens at a time. The gradients are formed in
the forward pass, while a chunk's logits exist, so all the logits never do. Both ends add their weight's
gradient to a `.grad` that exists, where autograd would first form a second matrix of that size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import forms_of
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK, Quantized
from galore_fp8.kernels.language import ceil_div, round_up
from galore_fp8.kernels.layers.cross_entropy import IGNORED, cross_entropy_in_fp8, cross_entropy_in_place
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.ops.operands import add_product, compute_dtype, product
from galore_fp8.ops.weight import Weight

# A chunk is a quarter of the tokens, within limits: short ones starve the GEMMs, long ones cost memory.
CHUNKS = 4
FEWEST_ROWS = 512
MOST_LOGITS = 2**28
# The rows of the head's gradient that one GEMM forms. For fp32 weights they pass through a BF16 buffer.
GRADIENT_ROWS = 2**15
# Above this share of the tokens, picking out those that count saves too little.
_MOST_PICKED = 7 / 8


def embed(tokens: Tensor, weight: Tensor) -> Tensor:
    """The rows `tokens` [n] of `weight`."""
    is_sparse = len(tokens) < len(weight) and weight.is_leaf
    return _Embed.apply(tokens, weight) if is_sparse else F.embedding(tokens, weight)


def head_loss(
    hidden: Tensor,
    pending: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    targets: Tensor,
    divisor: Tensor | None = None,
    counted: int | None = None,
    fp8: bool = False,
) -> Tensor:
    """The summed cross-entropy of `rms_norm(hidden + pending) @ weight.T` against `targets` [tokens].

    With a `divisor`, the caller must go on to run backward from `result / divisor`. Told how many targets
    are `counted`, it spares the others the head, with no wait for the device. With `fp8`, the three
    GEMMs of a pass that trains are in FP8.
    """
    if counted is not None and (rows := round_up(max(counted, 1), 128)) <= _MOST_PICKED * len(targets):
        picked = (targets == IGNORED).int().argsort(stable=True)[:rows]
        hidden, pending, targets = (x.index_select(0, picked) for x in (hidden, pending, targets))
    with on_device(hidden.device):
        dtype, trains = compute_dtype(hidden), torch.is_grad_enabled()
        options = (eps, dtype, trains, fp8 and trains)
        return _HeadLoss.apply(hidden, pending, norm_weight, weight, targets, divisor, *options)


def chunk_rows(tokens: int, vocabulary: int) -> int:
    return max(FEWEST_ROWS, round_up(min(ceil_div(tokens, CHUNKS), MOST_LOGITS // vocabulary), 128))


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (tokens,), total = ctx.saved_tensors, Weight.of(ctx.weight).open_gradient
        sum_by_row = torch.ops.aten.embedding_dense_backward
        if total is None:
            return None, sum_by_row(grad, tokens, len(ctx.weight), -1, False)
        # A token's sum goes to its first place in the order. Its other places hold zeros, so the order in
        # which a GPU's atomics add them changes no bit.
        ordered = tokens.sort().values
        first_places = torch.searchsorted(ordered, tokens.contiguous())
        total.index_add_(0, ordered, sum_by_row(grad, first_places, len(tokens), -1, False))
        return None, None


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        pending: Tensor,
        norm_weight: Tensor,
        weight: Tensor,
        targets: Tensor,
        divisor: Tensor | None,
        eps: float,
        dtype: torch.dtype,
        trains: bool,
        fp8: bool,
    ) -> Tensor:
        both = Form.ROWS | Form.COLUMNS
        wanted = both | Form.SQUARE if fp8 else Form.PLAIN
        hidden, inverse_rms, normed = add_rms_norm(hidden, pending, norm_weight, eps, wanted, dtype)
        head = forms_of(weight, both, SQUARE_BLOCK) if fp8 else Forms(weight.to(dtype))
        # A chunk's gradient takes the place of any plain form.
        grad_normed = torch.empty_like(hidden, dtype=dtype) if normed.plain is None else normed.plain
        total = grad_weight = None
        if trains and ctx.needs_input_grad[3]:
            total = None if divisor is None else Weight.of(weight).open_gradient
            if total is None:
                total = grad_weight = torch.zeros_like(weight)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        rows = chunk_rows(len(hidden), len(weight))
        for start in range(0, len(hidden), rows):
            span = slice(start, start + rows)
            chunk = normed.narrow(0, start, len(losses[span]))
            logits = product(chunk.by_rows(), head.by_rows(), dtype)
            gradient = _cross_entropy(logits, targets[span], losses[span], trains, fp8)
            del logits
            if total is not None:
                inputs = chunk.by_columns()
                _add_gradient(total, gradient.by_columns(), inputs, divisor if grad_weight is None else None)
            if trains:
                product(gradient.by_rows(), head.by_columns(), dtype, out=grad_normed[span])
            del gradient  # before the next chunk's logits are made
        ctx.save_for_backward(grad_normed, grad_weight, hidden, inverse_rms, norm_weight)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_normed, grad_weight, hidden, inverse_rms, norm_weight = ctx.saved_tensors
        # The factor goes into the norm's weight and its gradient, which spares a pass over the tokens.
        grad_hidden, grad_norm, _ = rms_norm_backward(
            grad_normed, None, hidden, inverse_rms, norm_weight.float() * grad_loss, Form.NONE
        )
        grad_norm = (grad_norm * grad_loss).to(norm_weight.dtype)
        grad_weight = None if grad_weight is None else grad_weight.mul_(grad_loss)
        return grad_hidden, grad_hidden, grad_norm, grad_weight, None, None, None, None, None, None


def _cross_entropy(logits: Tensor, targets: Tensor, losses: Tensor, trains: bool, fp8: bool) -> Forms:
    if fp8:
        return cross_entropy_in_fp8(logits, targets, losses)
    cross_entropy_in_place(logits, targets, losses, trains)
    return Forms(logits)


def _add_gradient(total: Tensor, outputs: Operand, inputs: Operand, divisor: Tensor | None) -> None:
    if isinstance(inputs, Quantized):
        scale = inputs.scale if divisor is None else inputs.scale / divisor
        add_product(total, outputs, Quantized(inputs.data, scale, inputs.block))
        return
    if divisor is not None:
        inputs = inputs.float().div(divisor).to(inputs.dtype)
    for start in range(0, len(total), GRADIENT_ROWS):
        part = total[start : start + GRADIENT_ROWS]
        add_product(part, outputs.narrow(0, start, len(part)), inputs)
