"""A small model with tall, wide and square weights, and a loop to train it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from galore_fp8 import GaLoreAdamW, galore_param_groups, project_gradients
from tests.support.accuracy import randn

QUALITY = {"rule": "orthogonal", "residual": True, "residual_share": 0.25}


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.recompute = None
        self.mlp = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16, bias=False), nn.Linear(16, 16))
            for _ in range(2)
        )
        self.head = nn.Linear(16, 16)  # A narrower one would cap the rank of the gradients before it.

    def forward(self, x):
        for block in self.mlp:
            x = x + (
                block(x) if self.recompute is None else checkpoint(block, x, use_reentrant=self.recompute)
            )
        return self.head(x)


def toy(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return Toy().to(device, dtype)


def build(
    device="cpu", dtype=torch.float32, *, mode="full", rank=4, gap=4, proj_type="std", lr=1e-2, **options
):
    """`mode` is "full", "managed", or "hooked" for projected gradients in a foreign trainer."""
    model = toy(device, dtype)
    groups = galore_param_groups(model, rank, update_proj_gap=gap, proj_type=proj_type, scale=0.5)
    optimizer = GaLoreAdamW(groups, lr=lr, **options)
    if mode != "full":
        project_gradients(model, optimizer, managed=mode == "managed")
    return model, optimizer


def backward(model, step, *, micro_batches=1, factor=1.0):
    like = model.head.weight
    inputs = randn(64, 16, seed=step, device=like.device, dtype=like.dtype).requires_grad_()
    total = 0
    for x in inputs.chunk(micro_batches):
        loss = F.mse_loss(model(x), (2 * x.detach().roll(1, 1)).sin()) / micro_batches
        (loss * factor).backward()
        total += loss.item()
    return total


def train(model, optimizer, steps, *, clip=None, micro_batches=1):
    losses = []
    for step in steps:
        losses.append(backward(model, step, micro_batches=micro_batches))
        if clip:
            optimizer.clip_grad_norm_(clip)
        optimizer.step()
        model.zero_grad()  # All that transformers' Trainer does.
    return losses


def matrices(optimizer):
    return optimizer.param_groups[0]["params"]


def everything(model, optimizer):
    """Copies of the weights, moments and bases."""
    return {name: t.clone() for name, t in (model.state_dict() | optimizer.export_state(model)[0]).items()}


def assert_same(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)
