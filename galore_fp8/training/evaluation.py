"""The loss on held-out text."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from galore_fp8.data.corpus import Part
from galore_fp8.data.loader import Batch
from galore_fp8.kernels.layers.cross_entropy import IGNORED
from galore_fp8.models import Decoder
from galore_fp8.training.build import Run, summed_loss
from galore_fp8.training.parallel import World


@torch.no_grad()
def mean_loss(model: Decoder, batches: Iterable[Batch], precision: str, world: World) -> float:
    """Over the counted tokens of all ranks' `batches`, which are on the CPU. Every rank must call."""
    total, counted = torch.zeros((), dtype=torch.float64, device=world.device), 0
    for batch in batches:
        tokens = batch.counted
        total += summed_loss(model, batch.to(world.device), precision, counted=tokens)
        counted += tokens
    total, count = world.sum(torch.stack([total, total.new_tensor(counted)]))
    return (total / count).item()


def validation_loss(run: Run, sequences: Tensor) -> float:
    """The mean loss over a corpus's `sequences`, which the ranks share out."""
    world = run.world

    def share(block: Tensor) -> Batch:
        if world.rank < len(block):
            return run.batch(block[world.rank :: world.size])
        # With sharded weights, a rank that has no sequence left must still join the forward pass.
        idle = run.batch(block[:1])
        return idle._replace(targets=torch.full_like(idle.targets, IGNORED))

    blocks = sequences.split(run.config.train.micro_batch_size * world.size)
    with run.parallel.evaluating():
        return mean_loss(run.model, map(share, blocks), run.precision, world)


def combine_losses(losses: Sequence[tuple[Part, float]], metric: str) -> tuple[float, dict[str, float]]:
    """The mean by the sources' weights, and for a mix each source's own under `metric`/NAME."""
    mean = sum(part.weight * loss for part, loss in losses) / sum(part.weight for part, _ in losses)
    return mean, {f"{metric}/{part.name}": loss for part, loss in losses if part.name}
