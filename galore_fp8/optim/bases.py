"""The leading singular subspaces of gradients: by subspace iteration, or by an exact SVD."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from galore_fp8.ops.weight import Weight

Side = Literal["left", "right", "both", "none"]

# We iterate with GᵀG + μI, which has the singular vectors of G but full rank whatever G is: directions that
# G lacks are filled from the random start, with no branch and so no host sync. This is μ over ‖G‖².
_RIDGE = 1e-7
# After one round, such a row can still hold enough of the strong directions for its image to be little else.
# A sketch has no later rounds to mend that, so it keeps this much of each row, over its image's length.
_ROW_RIDGE = 0.03
# Rounding moves the eigenvalues of a Gram matrix of r unit vectors by about r·1e-16.
_GRAM_SHIFT_PER_VECTOR = 1e-14
# From this many multiply-adds a product, fp32 GEMMs would be most of a refresh's time on a GPU.
_BF16_FROM = 2**31
# Past this many matrices, torch's batched triangular solve leaves cuBLAS's fast routine.
FAST_SOLVES = 8


class Bases(NamedTuple):
    """P [..., out, r] and Q [..., r, in], orthonormal along r; None for a side that is not projected."""

    left: Tensor | None
    right: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Bases":
        return Bases(*(None if basis is None else function(basis) for basis in self))

    def select(self, which: int | slice) -> "Bases":
        return self.map(lambda stack: stack[which])

    def pairs(self, other: "Bases") -> list[tuple[Tensor, Tensor]]:
        return [(a, b) for a, b in zip(self, other, strict=True) if a is not None and b is not None]

    def project(self, grad: Tensor, out: Tensor | None = None) -> Tensor:
        """R = Pᵀ G Qᵀ."""
        if self.right is None:
            if self.left is None:
                return grad if out is None else out.copy_(grad)
            return torch.matmul(self.left.mT, grad, out=out)
        return torch.matmul(grad if self.left is None else self.left.mT @ grad, self.right.mT, out=out)

    def factors(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """Two matrices whose product is P N Q, for a low-rank `direction` N."""
        if self.right is None:
            assert self.left is not None
            return self.left, direction
        return direction if self.left is None else self.left @ direction, self.right


@dataclass(frozen=True)
class BasisRequest:
    """Weights of one shape [out, in] that need new bases, each with its full gradient and a seed.

    Or else one stack of experts: then `grads` is its gradient, and its one seed serves them all.
    """

    weights: list[Weight]
    grads: list[Tensor] | Tensor
    seeds: list[int]
    rank: int
    side: Side
    method: str


BasisFinder = Callable[[BasisRequest], Bases]


def find_bases(request: BasisRequest) -> Bases:
    """Orthonormal bases in fp32 for any gradients at all: zero, rank-deficient, or not finite."""
    with torch.autocast(request.grads[0].device.type, enabled=False):
        return _exact_bases(request) if request.method == "svd" else _iterated_bases(request)


def _exact_bases(request: BasisRequest) -> Bases:
    lefts, rights = [], []
    for grad in request.grads:
        finite = grad.float().nan_to_num(0, 0, 0)
        # Solvers square their input. Ordinary gradients go in untouched, so as to match galore-torch.
        peak = torch.linalg.vector_norm(finite, torch.inf).clamp_(min=1e-37)
        finite.div_(torch.where((peak < 1e-10) | (peak > 1e10), peak, 1))
        left, _, right = torch.linalg.svd(finite, full_matrices=False)
        lefts.append(left[:, : request.rank])
        rights.append(right[: request.rank])
    return Bases(
        None if request.side == "right" else torch.stack(lefts),
        None if request.side == "left" else torch.stack(rights),
    )


def in_solver_layout(bases: Bases) -> Bases:
    """One matrix's P and Q, with the strides that they have as slices of `torch.linalg.svd`'s result.

    Pᵀ G Qᵀ is diagonal for the G that they came from. The rest is rounding error, which Adam scales up to
    the size of an update, so to follow galore-torch the product must round as it does there.
    """
    left, right = bases
    assert left is not None and right is not None
    if not right.is_cuda:
        right = right.new_empty_strided(right.shape, (1, min(len(left), right.shape[1]))).copy_(right)
    return Bases(left.mT.contiguous().mT, right)


def _iterated_bases(request: BasisRequest) -> Bases:
    first, rank = request.grads[0], request.rank
    in_bf16 = first.is_cuda and (first.dtype == torch.bfloat16 or first.numel() * rank >= _BF16_FROM)
    stack = request.grads
    if not isinstance(stack, Tensor):
        stack = first[None] if len(stack) == 1 else torch.stack(stack)
    stack = stack.to(torch.bfloat16 if in_bf16 else torch.float32)
    sketch = request.method == "sketch"
    return Bases(
        None if request.side == "right" else leading_rows(stack.mT, rank, request.seeds, sketch).mT,
        None if request.side == "left" else leading_rows(stack, rank, request.seeds, sketch),
    )


def leading_rows(grads: Tensor, rank: int, seeds: list[int], sketch: bool = False) -> Tensor:
    """Q [n, rank, d] in fp32, whose orthonormal rows nearly span the top right singular vectors of [n, m, d].

    The products with `grads` run in its dtype. BF16 is enough: rounding a basis tilts it evenly in all
    directions, and each iteration takes out again what leaked towards the strong ones.
    """
    basis = _random_rows(seeds, rank, grads.shape[2], grads.device)
    for done in range(math.ceil(_rounds(rank) / 2) if sketch else _rounds(rank)):
        scores = basis.to(grads.dtype) @ grads.mT
        # Otherwise the next product has the square of the gradient's scale, and may leave fp32's range.
        peak = torch.linalg.vector_norm(scores, torch.inf, dim=(1, 2), keepdim=True)
        image = (scores.div_(peak) @ grads).nan_to_num_(0, 0, 0).double()
        lengths = torch.linalg.vector_norm(image, dim=2, keepdim=True)
        longest = lengths.amax(1, keepdim=True).clamp_(min=1e-300)
        if sketch and done:
            image.addcmul_(basis, lengths, value=_ROW_RIDGE)
        basis = _orthonormalize(image.div_(longest).add_(basis, alpha=_RIDGE))
    if 2 * rank > grads.shape[2]:
        # So many rows can be too nearly dependent for one Cholesky QR, when the gradient's rank is low.
        basis = _orthonormalize(basis)
    return basis.float()


def _rounds(rank: int) -> int:
    """Enough to keep 99% of the exact energy; below rank 16, an unlucky start can keep a little less.

    A start that all but misses one leading direction costs a small basis a larger share of its energy.
    """
    return max(4, math.ceil(32 / math.sqrt(rank)))


def _random_rows(seeds: list[int], rank: int, width: int, device: torch.device) -> Tensor:
    rows = torch.empty(len(seeds), rank, width, device=device, dtype=torch.float32)
    generator = torch.Generator(device)
    for matrix, seed in zip(rows, seeds, strict=True):
        matrix.normal_(std=width**-0.5, generator=generator.manual_seed(seed))
    return rows


def _orthonormalize(rows: Tensor) -> Tensor:
    """Cholesky QR of fp64 rows [n, r, d]: Gram-Schmidt in one GEMM, one factorisation and one solve."""
    gram = rows @ rows.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + _GRAM_SHIFT_PER_VECTOR * rows.shape[1]).add_(1e-300)
    factor = torch.linalg.cholesky_ex(gram).L
    if len(rows) <= FAST_SOLVES:
        return torch.linalg.solve_triangular(factor, rows, upper=False)
    identity = torch.eye(rows.shape[1], dtype=rows.dtype, device=rows.device)  # a smaller solve, and a GEMM
    return torch.linalg.solve_triangular(factor, identity, upper=False) @ rows
