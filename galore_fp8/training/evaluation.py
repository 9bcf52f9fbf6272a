"""The loss on held-out text."""

import torch
from torch import Tensor

from galore_fp8.training.build import Run


def validation_loss(run: Run, sequences: Tensor) -> float:
    """The mean loss over `sequences` [n, seq_len + 1], which the ranks share out. Every rank must call."""
    world, size = run.world, run.config.train.micro_batch_size
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    with run.parallel.evaluating():
        for block in sequences.split(size * world.size):
            mine = block[world.rank :: world.size]
            # With sharded weights, a rank that has no sequence left must still join the forward pass.
            tokens = (mine if len(mine) else block[:1]).to(world.device)
            loss = run.loss(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
            total += loss.double() * len(mine)
    return world.mean(total).item() * world.size / len(sequences)
