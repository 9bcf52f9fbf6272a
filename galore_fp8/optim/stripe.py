"""The residual on a rotating stripe of columns, which needs no full gradient.

The basis Q [r, d] is widened with w rows of the identity, so whatever projects a gradient G delivers
[G Qᵀ, G[:, columns]] with static shapes, and one product [N, E] @ [Q; I] applies both parts of the update.
Shapes here are those of a projection on the right; for the left, pass transposed views.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from galore_fp8.optim.bases import Bases


def basis_rows(projectors: Bases) -> Tensor:
    """The one projector there is, as a view [n, r + w, d]."""
    if projectors.left is not None:
        return projectors.left.mT
    assert projectors.right is not None
    return projectors.right


def select_columns(selector: Tensor, steps_done: int) -> None:
    """Make `selector` [..., w, d] pick the w columns after the last step's, wrapping around."""
    width, columns = selector.shape[-2:]
    start = steps_done * width % columns
    selector.zero_().diagonal(start, -2, -1).fill_(1)
    if start + width > columns:
        selector.diagonal(start - columns, -2, -1).fill_(1)


def normalize_residual(
    grad: Tensor,
    basis: Tensor,
    rank: int,
    steps_done: int,
    size: float,
    join_norms: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """Turn the stripe of `grad` [n, m, r + w] into what `basis` [n, r + w, d] misses there, in place.

    It is normalised by columns and then by rows, to entries of RMS `size`, so clipping does not touch it.
    If the m rows are a shard, `join_norms` turns their norms into those of whole columns.
    """
    width, columns = basis.shape[1] - rank, basis.shape[2]
    picked = basis[:, :rank].roll(-(steps_done * width % columns), dims=2)[..., :width]
    residual = torch.baddbmm(grad[..., rank:], grad[..., :rank], picked, alpha=-1).float()
    for dim in (1, 2):
        norms = torch.linalg.vector_norm(residual, dim=dim, keepdim=True)
        residual.div_((join_norms(norms) if join_norms and dim == 1 else norms).clamp_(min=1e-12))
    torch.mul(residual, size * width**0.5, out=grad[..., rank:])
