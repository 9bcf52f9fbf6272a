"""The shapes that a group's options come to for one weight."""

import math
from dataclasses import dataclass

from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.optim.bases import Side
from galore_fp8.optim.options import SIDES, Group
from galore_fp8.optim.shards import shard_of, whole_shape


@dataclass(frozen=True)
class Layout:
    """How a weight [rows, columns] is projected. Of a shard, these are the shard's own sizes.

    Attributes:
        stripe_width: How many columns of the residual ride beside R each step (rows, on the left).
        whole_residual: All of the residual is applied, from the full gradient.
    """

    rows: int
    columns: int
    side: Side
    rank: int
    stripe_width: int = 0
    whole_residual: bool = False

    @classmethod
    def of(cls, weight: Tensor, group: Group) -> "Layout":
        rows, columns = weight.shape
        whole, shard = whole_shape(weight), shard_of(weight)
        side = SIDES[group["proj_type"]][whole[0] < whole[1]]
        if shard is not None and side != ("right", "left")[shard.dim]:
            raise ValueError(
                f"a weight {tuple(whole)} is cut along dimension {shard.dim}, which is projected"
            )
        rank = min(group["rank"], *whole)
        # At full rank the residual is rounding noise, which normalising would blow up.
        if not group["residual"] or rank == min(whole):
            return cls(rows, columns, side, rank)
        if group["residual_share"] == 1:
            return cls(rows, columns, side, rank, whole_residual=True)
        width = math.ceil(group["residual_share"] * (rows if side == "left" else columns))
        return cls(rows, columns, side, rank, stripe_width=width)

    @property
    def moment_shape(self) -> tuple[int, int]:
        return self._projected_to(self.rank)

    @property
    def grad_shape(self) -> tuple[int, int]:
        return self._projected_to(self.rank + self.stripe_width)

    @property
    def stripe_in_blocks(self) -> bool:
        """There is a stripe, and at every step it and the basis are whole FP8 blocks."""
        return self.stripe_width > 0 and math.gcd(self.rank, self.stripe_width, self._length) % BLOCK == 0

    def stripe_start(self, steps_done: int) -> int:
        """Each step's stripe begins where the last one's ended."""
        return steps_done * self.stripe_width % self._length

    def chunk_length(self, elements: int) -> int:
        """How many matrices step at once. Their factors may be copied, so a chunk has a bounded size."""
        return max(1, elements // (max(self.rows, self.columns) * min(self.grad_shape)))

    @property
    def _length(self) -> int:
        """Of the side that is projected, where only one is."""
        return self.rows if self.side == "left" else self.columns

    def _projected_to(self, width: int) -> tuple[int, int]:
        return self.rows if self.side == "right" else width, self.columns if self.side == "left" else width
