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
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function_variadic

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import forms_of, widen
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.kernels.layers.rope import Rotary, ends_product, rope_in_place, rope_of_product
from galore_fp8.kernels.layers.swiglu import fuses_with_product, swiglu, swiglu_of_product
from galore_fp8.ops.operands import check_fp8_dtypes, compute_dtype, fp8_or_warn, product, restore, save
from galore_fp8.ops.weight import Stripe, Subspace, Weight, stack_starts

# The gradients that are autograd's to deliver, by their parameters' ids.
Gradients = dict[int, Tensor | None]


class Affine(NamedTuple):
    """A linear layer's parameters."""

    weight: Tensor
    bias: Tensor | None = None


class Kept(NamedTuple):
    """What the weight gradients need of the input. Each is None where no weight reads it."""

    inputs: Operand | None  # Xᵀ
    projected: Operand | None  # Zᵀ, for the stack of right bases


class LinearGroup:
    """One forward and backward pass of `layers`. Build it outside an autograd Function, to see grad mode.

    The outputs lie side by side from the columns `starts`, each padded with zeros to a multiple of 128 if
    there are several.

    Args:
        dtype: Of the output, and without `fp8` of the operands too.
        width: The input's columns, if it is padded with zeros.
        groups: For a lone layer whose weight is a stack of experts, the offsets of their rows.
    """

    def __init__(
        self,
        layers: Sequence[Affine],
        fp8: bool,
        dtype: torch.dtype,
        width: int | None = None,
        groups: Tensor | None = None,
    ) -> None:
        self.weights = [Weight.of(layer.weight) for layer in layers]
        self.params = [param for layer in layers for param in layer if param is not None]
        self.fp8, self.dtype, self.trains = fp8, dtype, torch.is_grad_enabled()
        self.width = self.weights[0].shape[-1] if width is None else width
        self.starts, self.groups = stack_starts(self.weights), groups
        self._copy_dtype, self._underflow = None if fp8 else dtype, self.weights[0].underflow
        self._biases = {i: layer.bias for i, layer in enumerate(layers) if layer.bias is not None}
        # Where each learning weight's gradient goes, as it stands now.
        self._sinks = {i: w.projection for i, w in enumerate(self.weights) if self.trains and w.learns}
        self._on_right = [sink for sink in self._sinks.values() if sink and sink.right is not None]

    @property
    def keeps_inputs(self) -> bool:
        return len(self._on_right) < len(self._sinks)

    def input_forms(self, *, rows: bool = True, columns: bool = True) -> Form:
        """The forms in which X must come. `output` reads the rows and `weight_gradients` the columns."""
        return self._forms(rows, columns and self.keeps_inputs)

    def gradient_forms(self) -> Form:
        """The forms in which dY must come."""
        wanted = self._forms(True, any(sink is None or sink.left is None for sink in self._sinks.values()))
        return wanted | Form.PLAIN if self._biases else wanted

    def prepare(self, x: Tensor, wanted: Form) -> Forms:
        """Bring a tensor that no fused kernel wrote into the wanted forms."""
        return forms_of(x, wanted) if self.fp8 else Forms(x.to(self.dtype))

    def output(self, x: Forms, out: Tensor | None = None) -> Tensor:
        joined = product(self._rows(x), self._stacked(Form.ROWS), self.dtype, out, self.groups)
        for index, bias in self._biases.items():
            self.columns_of(joined, index).add_(bias)
        return joined

    def gated_output(self, x: Forms, wanted: Form, keep_in_fp8: bool) -> tuple[Forms, Operand]:
        """`swiglu` of the output."""
        rows = x.by_rows()
        if self._is_plain and keep_in_fp8 and wanted == Form.ROWS:
            experts = 1 if self.groups is None else len(self.groups) - 1
            if fuses_with_product(rows, self.starts[-1], experts):
                weights = cast(Quantized, self._stacked(Form.ROWS))
                return swiglu_of_product(cast(Quantized, rows), weights, self.groups)
        return swiglu(self.output(x), wanted, keep_in_fp8)

    def rotated_output(self, x: Forms, rotary: Rotary) -> Tensor:
        """The output, with RoPE on that of the first two layers."""
        rows = x.by_rows()
        if self._is_plain and ends_product(rows, self.starts[-1], rotary):
            weights = cast(Quantized, self._stacked(Form.ROWS))
            return rope_of_product(cast(Quantized, rows), weights, rotary, self.starts[2])
        joined = self.output(x)
        rope_in_place(self.columns_of(joined, 0), self.columns_of(joined, 1), rotary)
        return joined

    def columns_of(self, joined: Tensor, index: int) -> Tensor:
        """One layer's part of the output."""
        return joined.narrow(1, self.starts[index], self.weights[index].shape[0])

    def keep(self, x: Forms, *, inputs: bool = True, source: Tensor | None = None) -> Kept:
        """`inputs=False` leaves out Xᵀ, for a caller that recomputes it. For `source`, see `_project`."""
        projected = self._project(x, source, self._on_right, Form.ROWS) if self._on_right else None
        return Kept(x.by_columns() if inputs and self.keeps_inputs else None, projected)

    def input_gradient(self, grad_output: Forms, dtype: torch.dtype | None = None) -> Tensor:
        weights = self._stacked(Form.COLUMNS)
        return product(self._rows(grad_output), weights, dtype or self.dtype, groups=self.groups)

    def weight_gradients(
        self, grad_output: Forms, kept: Kept, *, in_place: bool = True, source: Tensor | None = None
    ) -> Gradients:
        """Hand each weight the factors of its gradient. For `in_place`, see `Weight.add_gradient`."""
        gradients: Gradients = {}
        basis_starts = iter(stack_starts(_bases(self._on_right, Form.ROWS)))
        for index, sink in self._sinks.items():
            weight = self.weights[index]
            own = grad_output.narrow(1, self.starts[index], weight.shape[-2])
            if sink is None or sink.left is None:
                outputs = own.by_columns()
            else:
                outputs = self._project(own, source, [sink], Form.COLUMNS)
            if sink is None or sink.right is None:
                assert kept.inputs is not None
                inputs = kept.inputs.narrow(0, 0, weight.shape[-1])
            else:
                assert kept.projected is not None
                inputs = kept.projected.narrow(0, next(basis_starts), sink.right.shape[-2])
            gradients[id(weight.param)] = weight.add_gradient(outputs, inputs, sink, in_place, self.groups)
        for index, bias in self._biases.items():
            assert grad_output.plain is not None
            gradients[id(bias)] = self.columns_of(grad_output.plain, index).sum(0, dtype=bias.dtype)
        return gradients

    @property
    def _is_plain(self) -> bool:
        """The output is the BF16 product and no more, so its GEMM may go on to the next op."""
        return self.dtype == torch.bfloat16 and not self._biases and self._underflow is None

    def _forms(self, rows: bool, columns: bool) -> Form:
        if not self.fp8:
            return Form.PLAIN if rows or columns else Form.NONE
        wanted = Form.COLUMNS if columns else Form.NONE
        if rows:
            wanted |= Form.ROWS if self._underflow is None else Form.ROWS | Form.PLAIN
        return wanted

    def _rows(self, x: Forms) -> Operand:
        if self._underflow is not None:
            self._underflow.count(x)
        return x.by_rows()

    def _stacked(self, form: Form) -> Operand:
        later = Form.COLUMNS if self.trains else Form.NONE
        return self.weights[0].operand(self.weights, self.width, form, self._copy_dtype, later)

    def _project(self, x: Forms, source: Tensor | None, sinks: list[Subspace], form: Form) -> Operand:
        """(X Qᵀ)ᵀ for right bases, which are read by rows, or (dY P)ᵀ for a left one, read by columns.

        A lone layer still has the `source` of its forms. If that is in 16 bits, this small product reads it:
        an eager model waits for the host, and one library call there is quicker than two launches of ours.
        """
        rows, dtype = x.by_rows(), self._copy_dtype
        if source is not None and source.dtype == self.dtype and source.itemsize == 2:
            rows, dtype = source, self.dtype

        def onto(bases: list[Tensor]) -> Tensor:
            width = self.width if form == Form.ROWS else bases[0].shape[-1]
            return product(
                rows, self.weights[0].operand(bases, width, form, dtype), self.dtype, None, self.groups
            )

        # As Xᵀ is, a fused op's Zᵀ is the second operand of its GEMM, which reads square blocks faster.
        wanted = Form.COLUMNS | Form.SQUARE if form == Form.ROWS and source is None else Form.COLUMNS
        if isinstance(rows, Quantized) and (stripes := _alike_stripes(sinks)):
            starts = [stripe.start for stripe in stripes]
            return widen(onto([stripe.basis for stripe in stripes]), rows, starts, stripes[0].width, wanted)
        return self.prepare(onto(_bases(sinks, form)), wanted).by_columns()


def _bases(sinks: list[Subspace], form: Form) -> list[Tensor]:
    sides = (sink.right if form == Form.ROWS else sink.left for sink in sinks)
    return [basis for basis in sides if basis is not None]


def _alike_stripes(sinks: list[Subspace]) -> list[Stripe]:
    """All of their stripes if none is missing and their sizes agree, else none."""
    stripes = [sink.stripe for sink in sinks if sink.stripe is not None]
    sizes = {(stripe.basis.shape, stripe.width) for stripe in stripes}
    return stripes if len(stripes) == len(sinks) and len(sizes) == 1 else []


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp8: bool = False) -> Tensor:
    """A lone layer: `x @ weight.T + bias` for x [..., in]. A compiled one forms the full gradient."""
    if not fp8 and has_torch_function_variadic(x, weight, bias):
        return handle_torch_function(linear, (x, weight, bias), x, weight, bias)  # for `fp8_mode`
    owner = None if torch.compiler.is_compiling() else Weight.of(weight)
    if not fp8 and (owner is None or not (owner.subspace or owner.shard or owner.coded)):
        return F.linear(x, weight, bias)
    dtype, shape = compute_dtype(x), (owner or weight).shape
    if len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"an input {list(x.shape)} does not fit a weight {list(shape)}")
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"a bias {list(bias.shape)} does not fit a weight {list(shape)}")
    if x.device != weight.device:
        raise ValueError(f"the input is on {x.device} and the weight on {weight.device}")
    if fp8:
        check_fp8_dtypes(x, weight, dtype)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if owner is None:
        y = _compiled_forward(rows, weight, dtype)
    else:
        with on_device(x.device):
            y = _Linear.apply(_lone(weight, fp8, dtype), rows, weight)
    y = y.view(*x.shape[:-1], shape[0])
    return y if bias is None else y + bias.to(dtype)


def _lone(weight: Tensor, fp8: bool, dtype: torch.dtype) -> LinearGroup:
    return LinearGroup([Affine(weight)], fp8 and fp8_or_warn(weight.device), dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: LinearGroup, x: Tensor, weight: Tensor) -> Tensor:
        inputs = group.prepare(x, group.input_forms())
        ctx.group, ctx.input_dtype = group, x.dtype
        # The weight is saved so that autograd notices a change in place.
        save(ctx, *group.keep(inputs, source=x), weight)
        return group.output(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        group: LinearGroup = ctx.group
        grad = group.prepare(grad_output, group.gradient_forms())
        grad_input = group.input_gradient(grad, ctx.input_dtype) if ctx.needs_input_grad[1] else None
        kept = Kept(*restore(ctx)[:2])
        if group.weights[0].projection is not None and not is_accumulated(ctx.next_functions[1][0]):
            return None, grad_input, None
        gradients = group.weight_gradients(grad, kept, in_place=False, source=grad_output)
        return None, grad_input, gradients.get(id(group.params[0]))


def is_accumulated(node: Any) -> bool:
    """Whether this backward pass would reach a leaf's `.grad`, as that of `torch.autograd.grad` does not."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:
        raise ValueError(
            "torch.autograd.grad cannot give the gradient of a weight that is projected"
        ) from None


# Under torch.compile each pass is one opaque node. Backward quantizes x again, and gets the same bits.


@torch.library.custom_op("galore_fp8::linear", mutates_args=())
def _compiled_forward(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    with on_device(x.device):
        group = _lone(weight, True, dtype)
        return group.output(group.prepare(x, Form.ROWS))


@torch.library.custom_op("galore_fp8::linear_backward", mutates_args=())
def _compiled_backward(grad_output: Tensor, x: Tensor, weight: Tensor, trains: bool) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        group = _lone(weight.detach().requires_grad_(trains), True, grad_output.dtype)
    with on_device(x.device), torch.no_grad():
        grad = group.prepare(grad_output, group.gradient_forms())
        inputs = group.prepare(x, Form.COLUMNS) if trains else Forms()
        grad_weight = group.weight_gradients(grad, group.keep(inputs), in_place=False).get(
            id(group.params[0])
        )
        grad_input = group.input_gradient(grad, x.dtype)
    return grad_input, weight.new_empty(0) if grad_weight is None else grad_weight


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, torch.dtype], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weight = ctx.saved_tensors
    grad_input, grad_weight = _compiled_backward(grad_output, x, weight, ctx.needs_input_grad[1])
    return grad_input, grad_weight if ctx.needs_input_grad[1] else None, None


_compiled_forward.register_fake(
    lambda x, weight, dtype: x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)
)
_compiled_forward.register_autograd(_differentiate, setup_context=_save_inputs)
_compiled_backward.register_fake(
    lambda _, x, weight, trains: (x.new_empty(x.shape), weight.new_empty(weight.shape if trains else 0))
)
