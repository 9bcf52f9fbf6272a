"""Cross-entropy that overwrites the logits with their gradient: softmax(logits) − onehot(target)."""

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.language import next_power_of_2, tl, triton

IGNORED = -100


def cross_entropy_in_place(logits: Tensor, targets: Tensor, losses: Tensor, with_gradient: bool) -> None:
    """Write each row's loss to `losses` [M], and if asked its gradient over `logits` [M, V].

    A row whose target is `IGNORED` gets zeros. Any other target outside the vocabulary gets a NaN loss.
    """
    rows, vocabulary = logits.shape
    if tier(logits.device) < Tier.TRITON:
        cross_entropy_reference(logits, targets, losses, with_gradient)
    elif rows:
        cross_entropy_kernel[(rows,)](
            logits, targets.contiguous(), losses, vocabulary, logits.stride(0),
            IGNORED=IGNORED, GRADIENT=with_gradient, STEP=min(next_power_of_2(vocabulary), 8192),
            num_warps=16,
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
    logits, targets, losses, vocabulary, stride,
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
    if GRADIENT:
        tl.debug_barrier()  # every warp has read `chosen` before any overwrites it
        for start in range(0, vocabulary, STEP):
            column = start + tl.arange(0, STEP)
            values = tl.load(logits + column, mask=column < vocabulary).to(tl.float32)
            gradient = tl.exp(values - log_total) - (column == target.to(tl.int32)).to(tl.float32)
            tl.store(logits + column, tl.where(target == IGNORED, 0.0, gradient), mask=column < vocabulary)
