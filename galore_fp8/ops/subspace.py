"""The low-rank subspace of one weight's gradient: backward writes into it, the optimizer reads it."""

import weakref
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

_ATTRIBUTE = "_galore_subspace"

T = TypeVar("T")


class WeakLink(Generic[T]):
    """How a model refers to what its optimizer owns. The link is empty once that is gone, and in a copy."""

    def __init__(self, target: T | None = None) -> None:
        self._reference = None if target is None else weakref.ref(target)

    def get(self) -> T | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakLink, ()


class Stripe(NamedTuple):
    """Says that a basis ends in vectors of the identity, so that FP8 backward may copy and not multiply.

    Attributes:
        basis: The vectors before them, as a view.
        width: How many they are.
        start: An int32 scalar: the first coordinate that they pick. The others follow, and wrap around.
    """

    basis: Tensor
    width: int
    start: Tensor


@dataclass(eq=False)
class Subspace:
    """Where backward puts the gradient G of a weight [out, in]: it adds Pᵀ G Qᵀ to `grad`.

    A side without a basis is not projected. The optimizer owns the tensors and changes them only in
    place, so a CUDA graph of backward stays valid across refreshes.

    Attributes:
        grad: R, contiguous: [out, r], [r, in] or [r, r]. The optimizer zeroes it after each step.
        left: P [out, r], or None.
        right: Q [r, in], or None.
        refresh_due: While set, backward leaves `grad` alone and forms the full gradient in `weight.grad`.
            It must not change between a forward pass and its backward.
        paused: While set, backward forms no gradient at all for this weight.
        stripe: Of the one basis. Only where its two parts, its length and the start are multiples of 128.
    """

    grad: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    refresh_due: bool = False
    paused: bool = False
    stripe: Stripe | None = None


def attach_subspace(weight: Tensor, subspace: Subspace | None) -> None:
    """Tie `subspace` to a parameter for as long as the caller holds it, or untie it.

    A subspace that outlived its optimizer would take gradients that nobody reads.
    """
    setattr(weight, _ATTRIBUTE, WeakLink(subspace))


def subspace_of(weight: Tensor) -> Subspace | None:
    link = getattr(weight, _ATTRIBUTE, None)
    return None if link is None else link.get()
