"""The three GEMMs of linear layers that share an input, in FP8 or not, projected or not.

For Y = X Wᵀ, with X [tokens, in] and W [out, in]:

| GEMM            | Reads by rows | Reads by columns |
|-----------------|---------------|------------------|
| Y = X Wᵀ        | X, W          |                  |
| dX = dY W       | dY            | W                |
| dW = dYᵀ X      |               | dY, X            |

With a subspace the last becomes R += (dY P)ᵀ (X Qᵀ), which at rank = width / 4 is a third to a half of
the work. Z = X Qᵀ is formed in the forward pass and saved in place of X.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import forms_of, widen
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.ops.copies import stack_starts, stacked
from galore_fp8.ops.products import add_product, product
from galore_fp8.ops.subspace import Stripe, subspace_of
from galore_fp8.ops.underflow import underflow_watcher


class Kept(NamedTuple):
    """What the weight gradients need of the input. Each is None where no weight reads it."""

    inputs: Operand | None  # Xᵀ
    projected: Operand | None  # Zᵀ, for the stack of right bases


class _Target(NamedTuple):
    """One weight's gradient: `low_rank` += Pᵀ dW Qᵀ, or the full dW if that is None."""

    weight_index: int
    low_rank: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    stripe: Stripe | None = None


class LinearGroup:
    """One forward and backward pass of `weights`. Build it outside an autograd Function, to see grad mode.

    The outputs lie side by side from the columns `starts`, each padded with zeros to a multiple of 128 if
    there are several.

    Args:
        dtype: Of the output, and without `fp8` of the operands too.
        width: The input's columns, if it is padded with zeros.
    """

    def __init__(self, weights: Sequence[Tensor], fp8: bool, dtype: torch.dtype, width: int | None = None):
        self.weights = weights
        self.fp8 = fp8
        self.dtype = dtype
        self.width = weights[0].shape[1] if width is None else width
        self.starts = stack_starts(weights)
        self._copy_dtype = None if fp8 else dtype
        self._trains = torch.is_grad_enabled()
        self._targets = _targets_of(weights) if self._trains else []
        self._right_bases = [target.right for target in self._targets if target.right is not None]

    @property
    def keeps_inputs(self) -> bool:
        return len(self._right_bases) < len(self._targets)

    def input_forms(self, *, rows: bool = True, columns: bool = True) -> Form:
        """The forms in which X must come. `output` reads the rows and `weight_gradients` the columns."""
        return self._forms(rows, columns and self.keeps_inputs)

    def gradient_forms(self) -> Form:
        """The forms in which dY must come."""
        return self._forms(True, any(target.left is None for target in self._targets))

    def prepare(self, x: Tensor, wanted: Form) -> Forms:
        """Bring a tensor that no fused kernel wrote into the wanted forms."""
        return forms_of(x, wanted) if self.fp8 else Forms(x.to(self.dtype))

    def output(self, x: Forms) -> Tensor:
        _watch(x)
        later = Form.COLUMNS if self._trains else Form.NONE
        weights = stacked(self.weights, self.width, Form.ROWS, self._copy_dtype, later)
        return product(x.by_rows(), weights, self.dtype)

    def keep(self, x: Forms, *, inputs: bool = True, source: Tensor | None = None) -> Kept:
        """`inputs=False` leaves out Xᵀ, for a caller that recomputes it. For `source`, see `_project`."""
        projected = None
        if self._right_bases:
            stripes = [target.stripe for target in self._targets if target.right is not None]
            projected = self._project(x, source, self._right_bases, stripes, Form.ROWS)
        return Kept(x.by_columns() if inputs and self.keeps_inputs else None, projected)

    def input_gradient(self, grad_output: Forms, dtype: torch.dtype | None = None) -> Tensor:
        _watch(grad_output)
        weights = stacked(self.weights, self.width, Form.COLUMNS, self._copy_dtype)
        return product(grad_output.by_rows(), weights, dtype or self.dtype)

    def weight_gradients(
        self, grad_output: Forms, kept: Kept, *, in_place: bool, source: Tensor | None = None
    ) -> list[Tensor | None]:
        """Add to each subspace's R. Returns the full gradients of the other weights, for autograd.

        With `in_place`, a full gradient is added to a `.grad` that exists, which saves a pass over it.
        """
        gradients: list[Tensor | None] = [None] * len(self.weights)
        basis_starts = iter(stack_starts(self._right_bases))
        for index, total, left, right, stripe in self._targets:
            weight = self.weights[index]
            own = grad_output.narrow(1, self.starts[index], len(weight))
            if left is None:
                outputs = own.by_columns()
            else:
                outputs = self._project(own, source, [left], [stripe], Form.COLUMNS)
            if right is None:
                assert kept.inputs is not None
                inputs = kept.inputs.narrow(0, 0, weight.shape[1])
            else:
                assert kept.projected is not None
                inputs = kept.projected.narrow(0, next(basis_starts), len(right))
            if total is None and in_place and weight.is_leaf:
                total = weight.grad
            if total is None:
                gradients[index] = product(outputs, inputs, weight.dtype)
            else:
                add_product(total, outputs, inputs)
        return gradients

    def _forms(self, rows: bool, columns: bool) -> Form:
        if not self.fp8:
            return Form.PLAIN if rows or columns else Form.NONE
        wanted = Form.COLUMNS if columns else Form.NONE
        if rows:
            wanted |= Form.ROWS if underflow_watcher() is None else Form.ROWS | Form.PLAIN
        return wanted

    def _project(
        self, x: Forms, source: Tensor | None, bases: list[Tensor], stripes: list[Stripe | None], form: Form
    ) -> Operand:
        """(X Qᵀ)ᵀ for bases read by rows, or (dY P)ᵀ for one read by columns.

        A lone layer still has the `source` of its forms. If that is in 16 bits, this small product reads it:
        an eager model waits for the host, and one library call there is quicker than two launches of ours.
        """
        rows, dtype = x.by_rows(), self._copy_dtype
        if source is not None and source.dtype == self.dtype and source.itemsize == 2:
            rows, dtype = source, self.dtype

        def onto(bases: list[Tensor]) -> Tensor:
            width = self.width if form == Form.ROWS else bases[0].shape[1]
            return product(rows, stacked(bases, width, form, dtype), self.dtype)

        if isinstance(rows, Quantized) and (alike := _all_alike(stripes)):
            starts = [stripe.start for stripe in alike]
            return widen(onto([stripe.basis for stripe in alike]), rows, starts, alike[0].width)
        return self.prepare(onto(bases), Form.COLUMNS).by_columns()


def _all_alike(stripes: list[Stripe | None]) -> list[Stripe]:
    """All of them if none is missing and their sizes agree, else none."""
    present = [stripe for stripe in stripes if stripe is not None]
    sizes = {(stripe.basis.shape, stripe.width) for stripe in present}
    return present if len(present) == len(stripes) and len(sizes) == 1 else []


def _targets_of(weights: Sequence[Tensor]) -> list[_Target]:
    targets = []
    for index, weight in enumerate(weights):
        subspace = subspace_of(weight)
        if not weight.requires_grad or (subspace is not None and subspace.paused):
            continue
        if subspace is None or subspace.refresh_due:
            targets.append(_Target(index))
        else:
            targets.append(_Target(index, subspace.grad, subspace.left, subspace.right, subspace.stripe))
    return targets


def _watch(x: Forms) -> None:
    if (watcher := underflow_watcher()) is not None:
        watcher.count(x)
