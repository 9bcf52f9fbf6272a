"""How one weight is projected: the shapes that its group's options come to, and its residual's stripe.

With a stripe, the basis Q [r, d] is widened by w rows of the identity. Whatever projects a gradient G then
delivers [G Qᵀ, G[:, columns]] with static shapes, and one product [N, E] @ [Q; I] applies both parts of the
update. Shapes here are those of a projection on the right; on the left, R is their transpose.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.update.low_rank import inverse_norms
from galore_fp8.kernels.update.normalize import line_norms, rescale
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bases import Bases, Side
from galore_fp8.optim.options import Group

# The side for out ≥ in, and for out < in.
_SIDES: dict[str, tuple[Side, Side]] = {
    "std": ("right", "left"),
    "reverse_std": ("left", "right"),
    "left": ("left", "left"),
    "right": ("right", "right"),
    "full": ("both", "both"),
}


def side_of(shape: Sequence[int], proj_type: str) -> Side:
    return _SIDES[proj_type][shape[0] < shape[1]]


@dataclass(frozen=True)
class Projection:
    """Of a weight [rows, columns], or of each in a stack. Of a shard, these are the shard's own sizes.

    Attributes:
        side: With "none", the rule runs on the full gradient.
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
    def of(cls, weight: Weight, group: Group) -> "Projection":
        (rows, columns), shape, is_stack = weight.param.shape[-2:], weight.shape[-2:], len(weight.shape) == 3
        shortest = min(shape)
        if group["rank"] == "full":
            return cls(rows, columns, "none", shortest)
        rank = min((is_stack and group["expert_rank"]) or group["rank"], shortest)
        side = side_of(shape, group["proj_type"])
        assert weight.shard is None or is_stack or side == ("right", "left")[weight.shard.dim]
        # At full rank the residual is rounding noise, which normalising would blow up.
        if not group["residual"] or rank == shortest:
            return cls(rows, columns, side, rank)
        if group["residual_share"] == 1:
            return cls(rows, columns, side, rank, whole_residual=True)
        width = math.ceil(group["residual_share"] * (rows if side == "left" else columns))
        return cls(rows, columns, side, rank, stripe_width=width)

    @property
    def on_left(self) -> bool:
        return self.side in ("left", "both")

    @property
    def on_right(self) -> bool:
        return self.side in ("right", "both")

    @property
    def width(self) -> int:
        """Of a basis with its stripe."""
        return self.rank + self.stripe_width

    @property
    def moment_shape(self) -> tuple[int, int]:
        return self._projected_to(self.rank)

    @property
    def grad_shape(self) -> tuple[int, int]:
        return self._projected_to(self.width)

    @property
    def basis_elements(self) -> int:
        return self.width * (self.on_left * self.rows + self.on_right * self.columns)

    @property
    def stripe_in_blocks(self) -> bool:
        """There is a stripe, and at every step it and the basis are whole FP8 blocks."""
        return self.stripe_width > 0 and math.gcd(self.rank, self.stripe_width, self._length) % BLOCK == 0

    def stripe_start(self, steps_done: int) -> int:
        """Each step's stripe begins where the last one's ended."""
        return steps_done * self.stripe_width % self._length

    def select_stripe(self, projectors: Bases, start: int) -> None:
        """Make the widened bases pick the stripe from column `start` on, wrapping around."""
        selector = _basis_rows(projectors)[:, self.rank :]
        selector.zero_().diagonal(start, -2, -1).fill_(1)
        if start + self.stripe_width > self._length:
            selector.diagonal(start - self._length, -2, -1).fill_(1)

    def normalize_stripe(
        self,
        grad: Tensor,
        projectors: Bases,
        start: int,
        size: float,
        join_norms: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """Turn the stripe of `grad` [n, m, r + w] into what the basis [n, r + w, d] misses there, in place.

        It is normalised by columns and then by rows, to entries of RMS `size`, so clipping does not touch it.
        If the m rows are a shard, `join_norms` turns their norms into those of whole columns.
        """
        basis, width, on_left = _basis_rows(projectors)[:, : self.rank], self.stripe_width, self.on_left
        low_rank, residual = (grad.mT if on_left else grad).split([self.rank, width], dim=2)
        before_wrap = min(width, self._length - start)
        residual[..., :before_wrap].baddbmm_(low_rank, basis[..., start : start + before_wrap], alpha=-1)
        if before_wrap < width:
            residual[..., before_wrap:].baddbmm_(low_rank, basis[..., : width - before_wrap], alpha=-1)

        stored, long_dim, short_dim = (residual.mT, 2, 1) if on_left else (residual, 1, 2)
        norms = line_norms(stored, long_dim)
        inner = inverse_norms(norms if join_norms is None else join_norms(norms))
        outer = inverse_norms(line_norms(stored, short_dim, inner)).mul_(size * width**0.5)
        rescale(stored, stored, *((inner, outer) if on_left else (outer, inner)))

    @property
    def _length(self) -> int:
        """Of the side that is projected, where only one is."""
        return self.rows if self.on_left else self.columns

    def _projected_to(self, width: int) -> tuple[int, int]:
        return width if self.on_left else self.rows, width if self.on_right else self.columns


def _basis_rows(projectors: Bases) -> Tensor:
    """The one projector there is, as a view [n, r + w, d]."""
    if projectors.left is not None:
        return projectors.left.mT
    assert projectors.right is not None
    return projectors.right
