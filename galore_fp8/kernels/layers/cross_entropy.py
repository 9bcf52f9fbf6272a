"""Cross-entropy with its gradient, softmax(logits) − onehot(target): over the logits, or in FP8."""

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import quantize_into
from galore_fp8.kernels.language import next_power_of_2, tl, triton

IGNORED = -100


def cross_entropy_in_place(logits: Tensor, targets: Tensor, losses: Tensor, with_gradient: bool) -> None:
    """Write each row's loss to `losses` [M], and if asked its gradient over `logits` [M, V].

    A row whose target is `IGNORED` gets zeros. Any other target outside the vocabulary gets a NaN loss.
    """
    if tier(logits.device) < Tier.TRITON:
        cross_entropy_reference(logits, targets, losses, with_gradient)
    elif len(logits):
        _launch(logits, targets.contiguous(), losses, None, with_gradient)


def cross_entropy_in_fp8(logits: Tensor, targets: Tensor, losses: Tensor) -> Forms:
    """As `cross_entropy_in_place`, but returns the gradient by rows and by columns. It may spoil `logits`."""
    gradient = Forms.empty(logits.shape, Form.ROWS | Form.COLUMNS, logits)
    if len(logits) and gradient.takes_hopper_kernel(logits):
        from galore_fp8.kernels.fp8.hopper import write_both_forms  # Gluon has no stand-in to import

        targets, log_totals = targets.contiguous(), torch.empty_like(losses)
        _launch(logits, targets, losses, log_totals, False)
        inputs = (logits, logits.stride(0), *logits.shape, targets, log_totals)
        write_both_forms(_load_logits, _cross_entropy_gradient, inputs, [gradient], registers=80, ahead=2)
    else:
        cross_entropy_in_place(logits, targets, losses, True)
        quantize_into(logits, gradient)
    return gradient


def _launch(
    logits: Tensor, targets: Tensor, losses: Tensor, log_totals: Tensor | None, in_place: bool
) -> None:
    rows, vocabulary = logits.shape
    warps = 16 if in_place else 4  # With few rows in flight, a second pass finds them in L2.
    cross_entropy_kernel[(rows,)](
        logits, targets, losses, log_totals, vocabulary, logits.stride(0),
        IGNORED=IGNORED, GRADIENT=in_place, STEP=min(next_power_of_2(vocabulary), 8192), num_warps=warps,
    )  # fmt: skip


def cross_entropy_reference(logits: Tensor, targets: Tensor, losses: Tensor, with_gradient: bool) -> None:
    counts = targets != IGNORED
    column = targets.clamp(0, logits.shape[1] - 1)[:, None]
    log_probabilities = logits.float().log_softmax(1)
    loss = torch.where(column[:, 0] == targets, -log_probabilities.gather(1, column)[:, 0], torch.nan)
    losses.copy_(torch.where(counts, loss, 0))
    if with_gradient:
        gradient = log_probabilities.exp_().scatter_add_(1, column, -torch.ones_like(losses)[:, None])
        logits.copy_(gradient.masked_fill_(~counts[:, None], 0))


@triton.jit
def cross_entropy_kernel(
    logits, targets, losses, log_totals, vocabulary, stride,
    IGNORED: tl.constexpr, GRADIENT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    target = tl.load(targets + row)
    is_token = (target >= 0) & (target < vocabulary)
    chosen = tl.load(logits + target, mask=is_token, other=0.0).to(tl.float32)
    largest, total = -float("inf"), 0.0
    for start in range(0, vocabulary, STEP):
        column = start + tl.arange(0, STEP)
        values = tl.load(logits + column, mask=column < vocabulary, other=-float("inf")).to(tl.float32)
        larger = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))
        largest = larger
    log_total = largest + tl.log(total)
    loss = tl.where(is_token, log_total - chosen, float("nan"))
    tl.store(losses + row, tl.where(target == IGNORED, 0.0, loss))
    if log_totals is not None:  # Against an infinite total, every probability is zero.
        tl.store(log_totals + row, tl.where(target == IGNORED, float("inf"), log_total))
    if GRADIENT:
        tl.debug_barrier()  # every warp has read `chosen` before any overwrites it
        for start in range(0, vocabulary, STEP):
            column = start + tl.arange(0, STEP)
            values = tl.load(logits + column, mask=column < vocabulary).to(tl.float32)
            gradient = tl.exp(values - log_total) - (column == target.to(tl.int32)).to(tl.float32)
            tl.store(logits + column, tl.where(target == IGNORED, 0.0, gradient), mask=column < vocabulary)


@triton.jit
def _load_logits(inputs, row, block, column):
    logits, stride, height, width, targets, log_totals = inputs
    inside = (row < height)[:, None] & (column < width)[None, :]
    return (
        tl.load(logits + row.to(tl.int64)[:, None] * stride + column[None, :], inside, -float("inf")),
        tl.load(log_totals + row, row < height, 0.0),
        tl.load(targets + row, row < height, -1).to(tl.int32),
        column,
    )


@triton.jit
def _cross_entropy_gradient(logits, log_total, target, column):
    probability = tl.exp(logits.to(tl.float32) - log_total[:, None])
    return (tl.where(column[None, :] == target[:, None], probability - 1, probability),)
