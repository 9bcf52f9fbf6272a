"""Keeps the experts' loads even, and measures how even they are."""

import torch
from torch import Tensor

from galore_fp8.models.mixture import Choices, balancing_loss
from galore_fp8.training.build import Run

ROUTING_METRICS = ("balance_loss", "max_expert_load", "idle_experts")


class Balancer:
    """Adds up a step's micro-batches in fixed buffers, as a CUDA graph needs."""

    def __init__(self, run: Run) -> None:
        sizes, self._run = run.model_config, run
        assert sizes.num_experts is not None
        self._loss = torch.zeros((), device=run.world.device)
        self._tokens = torch.zeros(sizes.num_hidden_layers, sizes.num_experts, device=run.world.device)

    def clear(self) -> None:
        self._loss.zero_()
        self._tokens.zero_()

    def penalty(self, choices: Choices, targets: Tensor) -> Tensor:
        """What one micro-batch adds to the loss that backward starts from."""
        run = self._run
        loss, tokens = balancing_loss(choices, targets)
        loss = loss / run.loader.batch_size
        self._loss += loss.detach()
        self._tokens += tokens
        return loss * run.model_config.router_aux_loss_coef

    def metrics(self) -> dict[str, Tensor]:
        """Of the whole step on all ranks, and of all layers. Every rank must call."""
        loss, tokens = map(self._run.world.sum, (self._loss, self._tokens))
        load = (tokens.max() / tokens.mean()).nan_to_num()  # A step may count no token.
        return dict(zip(ROUTING_METRICS, (loss, load, (tokens == 0).sum()), strict=True))
