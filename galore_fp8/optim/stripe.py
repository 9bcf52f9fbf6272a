"""The residual on a rotating stripe of columns, which needs no full gradient.

The basis Q [r, d] is widened with w rows of the identity, so whatever projects a gradient G delivers
[G Qᵀ, G[:, columns]] with static shapes, and one product [N, E] @ [Q; I] applies both parts of the update.
Shapes here are those of a projection on the right; on the left, R is their transpose.
"""

from collections.abc import Callable

from torch import Tensor

from galore_fp8.kernels.update.low_rank import inverse_norms
from galore_fp8.kernels.update.normalize import line_norms, rescale
from galore_fp8.optim.bases import Bases


def basis_rows(projectors: Bases) -> Tensor:
    """The one projector there is, as a view [n, r + w, d]."""
    if projectors.left is not None:
        return projectors.left.mT
    assert projectors.right is not None
    return projectors.right


def select_columns(selector: Tensor, start: int) -> None:
    """Make `selector` [..., w, d] pick w columns from `start` on, wrapping around."""
    width, columns = selector.shape[-2:]
    selector.zero_().diagonal(start, -2, -1).fill_(1)
    if start + width > columns:
        selector.diagonal(start - columns, -2, -1).fill_(1)


def normalize_residual(
    grad: Tensor,
    projectors: Bases,
    rank: int,
    start: int,
    size: float,
    join_norms: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Turn the stripe of `grad` [n, m, r + w] into what the basis [n, r + w, d] misses there, in place.

    The stripe begins at column `start`. It is normalised by columns and then by rows, to entries of RMS
    `size`, so clipping does not touch it. If the m rows are a shard, `join_norms` turns their norms into
    those of whole columns.
    """
    basis, on_left = basis_rows(projectors), projectors.left is not None
    width, columns = basis.shape[1] - rank, basis.shape[2]
    low_rank, residual = (grad.mT if on_left else grad).split([rank, width], dim=2)
    before_wrap = min(width, columns - start)
    residual[..., :before_wrap].baddbmm_(low_rank, basis[:, :rank, start : start + before_wrap], alpha=-1)
    if before_wrap < width:
        residual[..., before_wrap:].baddbmm_(low_rank, basis[:, :rank, : width - before_wrap], alpha=-1)

    stored, long_dim, short_dim = (residual.mT, 2, 1) if on_left else (residual, 1, 2)
    norms = line_norms(stored, long_dim)
    inner = inverse_norms(norms if join_norms is None else join_norms(norms))
    outer = inverse_norms(line_norms(stored, short_dim, inner)).mul_(size * width**0.5)
    rescale(stored, stored, *((inner, outer) if on_left else (outer, inner)))
