"""A decoder block as two autograd nodes, one on each side of attention. Both have the same form:

    [projection] → add + norm → part

Within a node, each kernel writes the next GEMM's operand directly, and nothing is saved but what backward
reads: the residual stream before the norm, the projected inputs, and what the part asks for.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from galore_fp8.kernels.dispatch import on_device
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.kernels.layers.qk_norm import norm_and_rotate, norm_and_rotate_backward
from galore_fp8.kernels.layers.rope import Rotary, rope_backward
from galore_fp8.kernels.layers.swiglu import swiglu_backward
from galore_fp8.kernels.update.normalize import rescale
from galore_fp8.ops.linear import Affine, Gradients, Kept, LinearGroup
from galore_fp8.ops.operands import restore, save


class FusedPart(Protocol):
    """One pass through what follows a norm.

    Attributes:
        fp8, dtype: As for a `LinearGroup`.
        reads: The forms in which it takes the norm's result.
        params: All that the part reads.
    """

    fp8: bool
    dtype: torch.dtype
    reads: Form
    params: list[Tensor]

    def forward(self, x: Forms) -> tuple[Sequence[Tensor], list[Any]]:
        """Its outputs, and the operands to save."""

    def finish(self) -> None:
        """Fill any output that `forward` left empty. A recomputation ends before this, with the saving."""
        return

    def backward(self, grads: Sequence[Tensor], saved: list[Any], gradients: Gradients) -> Tensor:
        """The gradient of x. It adds its parameters' to `gradients`, and may empty `saved` as it goes."""


class RotatedHeads(FusedPart):
    """q, k and v from one GEMM, the first two with RoPE."""

    def __init__(self, layers: Sequence[Affine], rotary: Rotary, fp8: bool, dtype: torch.dtype) -> None:
        self.first, self.rotary = LinearGroup(layers, fp8, dtype), rotary
        self.fp8, self.dtype, self.reads = fp8, dtype, fused_input_forms(self.first)
        self.params = self.first.params

    def forward(self, x: Forms) -> tuple[Sequence[Tensor], list[Any]]:
        joined = self.first.rotated_output(x, self.rotary)
        return [self.first.columns_of(joined, index) for index in range(3)], [*self.first.keep(x)]

    def backward(self, grads: Sequence[Tensor], saved: list[Any], gradients: Gradients) -> Tensor:
        grad_joined = rope_backward(grads, self.rotary, self.first.gradient_forms())
        gradients |= self.first.weight_gradients(grad_joined, Kept(*saved))
        return self.first.input_gradient(grad_joined)


class NormedHeads(RotatedHeads):
    """With a norm of each head of q and of k before RoPE. `norms` has the weight and eps of the two."""

    def __init__(
        self,
        layers: Sequence[Affine],
        norms: Sequence[tuple[Tensor, float]],
        rotary: Rotary,
        fp8: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(layers, rotary, fp8, dtype)
        self.norms = norms
        self.params = self.params + [weight for weight, _ in norms]

    def forward(self, x: Forms) -> tuple[Sequence[Tensor], list[Any]]:
        joined, columns_of = self.first.output(x), self.first.columns_of
        q, k = (norm_and_rotate(columns_of(joined, i), *self.norms[i], self.rotary) for i in range(2))
        return (q, k, columns_of(joined, 2)), [*self.first.keep(x), joined]

    def backward(self, grads: Sequence[Tensor], saved: list[Any], gradients: Gradients) -> Tensor:
        joined, columns_of = saved.pop(), self.first.columns_of
        is_padded = sum(grad.shape[1] for grad in grads) < joined.shape[1]
        plain = torch.zeros_like(joined) if is_padded else torch.empty_like(joined)
        for i, (weight, eps) in enumerate(self.norms):
            gradients[id(weight)] = norm_and_rotate_backward(
                grads[i], columns_of(joined, i), weight, eps, self.rotary, columns_of(plain, i)
            )
        rescale(grads[2].contiguous()[None], columns_of(plain, 2)[None])  # a copy, in half of torch's time
        grad_joined = self.first.prepare(plain, self.first.gradient_forms())
        gradients |= self.first.weight_gradients(grad_joined, Kept(*saved))
        return self.first.input_gradient(grad_joined)


class GatedMLP(FusedPart):
    """down(silu(gate(x)) · up(x)). Its widest tensor is not saved: backward gets it from gate and up."""

    def __init__(self, gate: Affine, up: Affine, down: Affine, fp8: bool, dtype: torch.dtype) -> None:
        self.first = LinearGroup([gate, up], fp8, dtype)
        self.down = LinearGroup([down], fp8, dtype, self.first.starts[1])
        self.fp8, self.dtype, self.reads = fp8, dtype, fused_input_forms(self.first)
        self.params = self.first.params + self.down.params

    def forward(self, x: Forms) -> tuple[Sequence[Tensor], list[Any]]:
        gate_up, down = self.first, self.down
        inner, gates = gate_up.gated_output(x, down.input_forms(columns=False), down.fp8 and down.trains)
        saved = [*gate_up.keep(x), down.keep(inner, inputs=False).projected, gates]
        result = gates.data.new_empty(gates.shape[0], down.starts[-1], dtype=self.dtype)
        self._unfinished = [(inner, result.detach())]
        return [result], saved

    def finish(self) -> None:
        self.down.output(*self._unfinished.pop())

    def backward(self, grads: Sequence[Tensor], saved: list[Any], gradients: Gradients) -> Tensor:
        gate_up, down = self.first, self.down
        grad_down = down.prepare(grads[0], down.gradient_forms())
        # Under checkpointing this is the peak of memory, so everything goes as soon as it has been read.
        grad_gates, inner = swiglu_backward(
            down.input_gradient(grad_down),
            saved.pop(),
            gate_up.gradient_forms(),
            fused_input_forms(down, rows=False),
        )
        kept = Kept(inner.by_columns() if down.keeps_inputs else None, saved.pop())
        gradients |= down.weight_gradients(grad_down, kept)
        del grad_down, kept, inner
        gradients |= gate_up.weight_gradients(grad_gates, Kept(*saved))
        return gate_up.input_gradient(grad_gates)


class NormAlone(FusedPart):
    """Hands on the norm's result, to a module that has autograd nodes of its own."""

    def __init__(self, fp8: bool, dtype: torch.dtype) -> None:
        self.fp8, self.dtype, self.reads = fp8, dtype, Form.PLAIN
        self.params: list[Tensor] = []

    def forward(self, x: Forms) -> tuple[Sequence[Tensor], list[Any]]:
        assert x.plain is not None
        return [x.plain], []

    def backward(self, grads: Sequence[Tensor], saved: list[Any], gradients: Gradients) -> Tensor:
        return grads[0]


def fused_input_forms(group: LinearGroup, *, rows: bool = True) -> Form:
    """With Xᵀ in square blocks, the weight gradient's GEMM is a third faster. dYᵀ keeps its finer ones."""
    wanted = group.input_forms(rows=rows)
    return wanted | Form.SQUARE if Form.COLUMNS in wanted else wanted


def add_norm_and(
    part: FusedPart,
    hidden: Tensor,
    pending: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    projection: Affine | None = None,
) -> tuple[Tensor, ...]:
    """Returns the sum of `hidden` [tokens, width] and `pending`, then the part's outputs for its norm.

    With a `projection`, `pending` goes through that layer first.
    """
    if torch.compiler.is_compiling():  # It cannot follow a part out of its node. A decorator would import it.
        return torch.compiler.disable(add_norm_and)(part, hidden, pending, norm_weight, eps, projection)
    before = None if projection is None else LinearGroup([projection], part.fp8, part.dtype)
    params = [norm_weight, *part.params, *(before.params if before else [])]
    with on_device(hidden.device):
        outputs = _Node.apply(before, part, eps, hidden, pending, *params)
        with torch.no_grad():
            part.finish()
    return outputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        before: LinearGroup | None,
        part: FusedPart,
        eps: float,
        hidden: Tensor,
        pending: Tensor | None,
        *params: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.before, ctx.part, ctx.ids, kept = before, part, list(map(id, params)), Kept(None, None)
        if before is not None and pending is not None:
            inputs = before.prepare(pending, fused_input_forms(before))
            pending, kept = before.output(inputs), before.keep(inputs)
            del inputs
        hidden, inverse_rms, normed = add_rms_norm(hidden, pending, params[0], eps, part.reads, part.dtype)
        del pending
        outputs, saved = part.forward(normed)
        save(ctx, *saved, hidden, inverse_rms, params[0], *kept)
        return hidden, *outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_hidden: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        before: LinearGroup | None = ctx.before
        *saved, hidden, inverse_rms, norm_weight, inputs, projected = restore(ctx)
        gradients: Gradients = {}
        wanted = Form.NONE if before is None else before.gradient_forms()
        grad_hidden, gradients[ctx.ids[0]], forms = rms_norm_backward(
            ctx.part.backward(grads, saved, gradients), grad_hidden, hidden, inverse_rms, norm_weight, wanted
        )
        grad_pending = grad_hidden if ctx.needs_input_grad[4] else None
        if before is not None:
            gradients |= before.weight_gradients(forms, Kept(inputs, projected))
            grad_pending = before.input_gradient(forms)
        return None, None, None, grad_hidden, grad_pending, *map(gradients.get, ctx.ids)
