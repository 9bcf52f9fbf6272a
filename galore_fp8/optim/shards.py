"""Parameters that are one rank's slice of a larger weight."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_ATTRIBUTE = "_galore_shard"


@dataclass(frozen=True)
class Shard:
    """A parameter that holds `length` of a weight's rows or columns, from `start` on.

    A low-rank weight must be cut along the dimension that is not projected. Then R and the moments are cut
    in the same way, every rank has the whole basis, and projecting and updating need no other rank.

    Attributes:
        whole: The weight's shape.
        dim: Along which it is cut.
        sum: Adds a tensor up over the ranks, in place, and returns it.
    """

    whole: torch.Size
    dim: int
    start: int
    length: int
    sum: Callable[[Tensor], Tensor]

    def norm(self, norms: Tensor) -> Tensor:
        """From the L2 norms of this rank's slices, those of the wholes. fp64 keeps the squares in range."""
        return self.sum(norms.double().square()).sqrt().to(norms.dtype)


def attach_shard(param: Tensor, shard: Shard) -> None:
    """Declare this before the optimizer is built. All of its parameters must be shards, or none."""
    setattr(param, _ATTRIBUTE, shard)


def shard_of(param: Tensor) -> Shard | None:
    return getattr(param, _ATTRIBUTE, None)


def whole_shape(param: Tensor) -> torch.Size:
    shard = shard_of(param)
    return param.shape if shard is None else shard.whole
