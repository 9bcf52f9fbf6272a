"""Training on several ranks. docs/scaling.md explains the strategies."""

from galore_fp8.training.parallel.ddp import DataParallel
from galore_fp8.training.parallel.fsdp import FullySharded
from galore_fp8.training.parallel.strategy import Parallel
from galore_fp8.training.parallel.world import World, join_world

__all__ = ["DataParallel", "FullySharded", "Parallel", "World", "join_world"]
