"""Training on several ranks. docs/scaling.md explains the strategies."""

from galore_fp8.training.parallel.base import Parallel
from galore_fp8.training.parallel.ddp import DataParallel
from galore_fp8.training.parallel.world import World, join_world

__all__ = ["Parallel", "World", "join_world", "make_parallel"]


def make_parallel(
    strategy: str,
    world: World,
    *,
    fp8: bool = False,
    proj_type: str | None = "std",
    reuse_weights: bool = True,
) -> Parallel:
    """The strategy "ddp" or "fsdp". `proj_type` is the optimizer's, or None if it projects nothing."""
    if strategy == "fsdp":
        # Importing FSDP takes a second or two.
        from galore_fp8.training.parallel.fsdp import FullySharded

        return FullySharded(world, fp8=fp8, proj_type=proj_type)
    if strategy != "ddp":
        raise ValueError(f"parallel must be ddp or fsdp, not {strategy!r}")
    return (DataParallel if world.launched else Parallel)(world, reuse_weights)
