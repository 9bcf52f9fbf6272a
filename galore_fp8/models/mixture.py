"""An MLP that is a mixture of experts, and the loss that keeps their loads even."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from galore_fp8.kernels.layers.cross_entropy import IGNORED
from galore_fp8.models.config import EXPERT_SIZES, Architecture
from galore_fp8.nn.experts import Experts
from galore_fp8.nn.linear import Linear
from galore_fp8.ops.mixture import router_logits


class Choice(NamedTuple):
    """A router's: `probabilities` [tokens, experts], and each token's `chosen` experts [tokens, k]."""

    probabilities: Tensor
    chosen: Tensor


Choices = dict[nn.Module, Choice]


class Router(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, width))

    def forward(self, x: Tensor) -> Tensor:
        return router_logits(x, self.weight)


class Mixture(nn.Module):
    """Each token goes to its `top_k` most probable experts, however full they are."""

    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__()
        if missing := [name for name in EXPERT_SIZES if getattr(config, name) is None]:
            raise ValueError(f"model_type {config.model_type} needs {' and '.join(missing)}")
        experts, self.top_k, inner = (getattr(config, name) for name in EXPERT_SIZES)
        self.normalizes = config.norm_topk_prob
        self.experts = Experts(config.hidden_size, experts, inner, linear.fp8)
        self.gate = Router(config.hidden_size, experts)

    def forward(self, x: Tensor, choices: Choices | None = None) -> Tensor:
        probabilities = self.gate(x).softmax(1)
        weights, chosen = probabilities.topk(self.top_k, sorted=False)
        if choices is not None:
            choices.setdefault(self, Choice(probabilities, chosen))  # not again when it is recomputed
        return self.experts(x, chosen, weights / weights.sum(1, keepdim=True) if self.normalizes else weights)


def balancing_loss(choices: Choices, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, summed over the sequences and averaged over the layers, and the tokens [layers, experts].

    For one sequence in one layer it is Switch's: the number of experts times the sum of each one's share of
    the tokens times its mean probability. That is k for even loads. Taken by sequence, it does not depend on
    how a step is divided among micro-batches and ranks. What follows a sequence's last counted target is
    padding, which would all crowd the same experts, and is left out.
    """
    is_real = (targets != IGNORED).flip(1).cumsum(1).flip(1)[..., None] > 0
    lengths = is_real.sum(1).clamp(min=1)
    sums = torch.stack([(p.unflatten(0, targets.shape) * is_real).sum(1) for p, _ in choices.values()])
    chosen = torch.stack([choice.chosen for choice in choices.values()]).unflatten(1, targets.shape)
    layers, _, experts = sums.shape
    taken = torch.zeros(*chosen.shape[:3], experts, dtype=torch.bool, device=chosen.device)
    counts = (taken.scatter_(3, chosen, True) & is_real).sum(2, dtype=torch.float32)
    return (counts * sums / lengths.square()).sum() * (experts / layers), counts.sum(1)
