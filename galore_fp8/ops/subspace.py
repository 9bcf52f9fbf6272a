"""The low-rank subspace of one weight's gradient: backward writes into it, the optimizer reads it."""

from dataclasses import dataclass

from torch import Tensor

_ATTRIBUTE = "_galore_subspace"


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
    """

    grad: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    refresh_due: bool = False
    paused: bool = False


def attach_subspace(weight: Tensor, subspace: Subspace | None) -> None:
    """Tie `subspace` to a parameter, or untie it. It is no part of the model's `state_dict`."""
    setattr(weight, _ATTRIBUTE, subspace)


def subspace_of(weight: Tensor) -> Subspace | None:
    return getattr(weight, _ATTRIBUTE, None)
