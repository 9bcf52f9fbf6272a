"""Low-rank weights of one shape, with their bases, gradients and moments stacked."""

import contextlib

import torch
from torch import Tensor

from galore_fp8.kernels.product.operands import tf32_matmuls
from galore_fp8.ops.subspace import Stripe, Subspace, attach_subspace
from galore_fp8.optim import stripe
from galore_fp8.optim.bases import Bases, BasisFinder, BasisRequest, in_solver_layout
from galore_fp8.optim.bucket import Bucket
from galore_fp8.optim.layout import Layout
from galore_fp8.optim.matrix import Matrix
from galore_fp8.optim.options import Group
from galore_fp8.optim.rules import RULES, Rule
from galore_fp8.optim.step import derive_seed
from galore_fp8.optim.update import update_weights

# Below this size a refresh mostly waits for the solver, which takes as long for several matrices as for one.
# From it on, matrices go one by one, to bound the temporaries.
_REFRESH_ELEMENTS = 2**24
# Past 8, torch's batched triangular solve leaves cuBLAS's fast routine.
_REFRESH_BATCH = 8


def refresh_batch(elements: int) -> int:
    """How many matrices of this size get their bases together."""
    return _REFRESH_BATCH if elements < _REFRESH_ELEMENTS else 1


class LowRankBucket(Bucket[Matrix]):
    """Each matrix has views into the stacks, so backward sees one weight and the kernels see them all.

    Attributes:
        projectors: The stacked bases, each widened by the layout's stripe.
        grads: The stacked Rs if backward projects, else None.
    """

    def __init__(self, group: Group, params: dict[int, Tensor]) -> None:
        super().__init__(group, [Matrix(param, index, i) for i, (index, param) in enumerate(params.items())])
        self.layout = layout = Layout.of(self.slots[0].param, group)
        rank, width = layout.rank, layout.rank + layout.stripe_width
        self.projectors = Bases(
            None if layout.side == "right" else self._zeros(layout.rows, width),
            None if layout.side == "left" else self._zeros(width, layout.columns),
        )
        self.grads: Tensor | None = None
        self.rule: Rule | None = None
        self._stripe_starts: Tensor | None = None
        if layout.stripe_in_blocks:
            # 16 bytes apart, since Triton compiles a kernel again for pointers of another alignment.
            self._stripe_starts = torch.zeros(len(self.slots), 4, dtype=torch.int32, device=self.device)[:, 0]
        for matrix in self.slots:
            left, right = self.projectors.select(matrix.position)
            matrix.bases = Bases(
                None if left is None else left[:, :rank], None if right is None else right[:rank]
            )
        self._select_columns(slice(None), 0)

    def project_in_backward(self) -> None:
        if self.grads is None:
            self.grads = self._zeros(*self.layout.grad_shape)
        for matrix in self.slots:
            if matrix.subspace is None:
                left, right = self.projectors.select(matrix.position)
                matrix.subspace = Subspace(
                    self.grads[matrix.position], left, right, matrix.due, stripe=self._stripe_of(matrix)
                )
            attach_subspace(matrix.param, matrix.subspace)

    def gradient(self, slot: Matrix) -> Tensor | None:
        if slot.subspace is None:
            return slot.param.grad
        if slot.due and not slot.refreshed:
            return slot.full_grad
        return slot.subspace.grad if slot.param.requires_grad else None

    def refresh(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        """Give new bases to those of `matrices` that are waiting for them and have a full gradient."""
        waiting = [
            (m, grad) for m in matrices if m.due and not m.refreshed and (grad := m.full_grad) is not None
        ]
        size = refresh_batch(self.slots[0].param.numel())
        for start in range(0, len(waiting), size):
            batch = dict(waiting[start : start + size])
            seeds = [derive_seed(self.group["seed"], matrix.steps, matrix.index) for matrix in batch]
            weights, grads = [matrix.param for matrix in batch], list(batch.values())
            found = finder(
                BasisRequest(weights, grads, seeds, self.layout.rank, self.layout.side, self.group["refresh"])
            )
            for i, matrix in enumerate(batch):
                matrix.install(found.select(i))
            del found  # Or it would lie beside the next batch's temporaries.

    def absorb(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        """Where backward projects: add any full gradients to R, in new bases if due, and free them."""
        holders = [m for m in matrices if m.subspace is not None and m.full_grad is not None]
        self.refresh(holders, finder)
        for matrix in holders:
            assert matrix.subspace is not None and matrix.full_grad is not None
            matrix.subspace.grad += self.projectors.select(matrix.position).project(matrix.full_grad)
            matrix.drop_grad()

    def discard(self) -> None:
        """Forget the gradients of a step that will not be taken, and any bases that came from them."""
        for matrix in self.slots:
            matrix.undo_refresh()
            if matrix.subspace is not None:
                matrix.drop_grad()
        if self.grads is not None:
            self.grads.zero_()

    def step(self, gain: Tensor | None, finder: BasisFinder) -> None:
        """Update every matrix that has a gradient, and leave the Rs zero."""
        for span, step in self._runs(gain, self._chunk_length()):
            matrices = self.slots[span]
            self.refresh(matrices, finder)
            for matrix in matrices:
                matrix.commit(gain)
            grads = self._project(matrices) if self.grads is None else self.grads[span]
            update_weights(matrices, grads, self.projectors.select(span), self._rule(), self.layout, step)
            for matrix in matrices:
                matrix.steps += 1
                matrix.plan(self.group["update_proj_gap"])
            self._select_columns(span, step.count)
        if self.grads is not None:
            self.grads.zero_()

    def tensors(self, slot: Matrix) -> dict[str, Tensor]:
        # Until its step is taken, a refresh is no part of the state.
        bases = (slot.replaced or Bases(None, None)) if slot.refreshed or not slot.has_bases else slot.bases
        fields = {side: basis for side, basis in bases._asdict().items() if basis is not None}
        return fields | (self._rule().tensors(slot.position) if slot.steps else {})

    def reset(self, slot: Matrix, steps: int, started: bool) -> None:
        if slot.steps and not steps:
            for stored in self._rule().tensors(slot.position).values():
                stored.zero_()
        slot.steps, slot.has_bases = steps, started
        slot.plan(self.group["update_proj_gap"])
        self._select_columns(slice(slot.position, slot.position + 1), steps)

    def _project(self, matrices: list[Matrix]) -> Tensor:
        grads = torch.empty(len(matrices), *self.layout.grad_shape, dtype=self.dtype, device=self.device)
        with tf32_matmuls(True) if self.group["allow_tf32"] else contextlib.nullcontext():
            for matrix, out in zip(matrices, grads, strict=True):
                assert matrix.param.grad is not None
                bases = self.projectors.select(matrix.position)
                if matrix.refreshed and self.layout.side == "both" and self.group["refresh"] == "svd":
                    bases = in_solver_layout(bases)
                bases.project(matrix.param.grad, out)
        return grads

    def _chunk_length(self) -> int:
        return self.layout.chunk_length(RULES[self.group["rule"]].chunk_elements)

    def _rule(self) -> Rule:
        if self.rule is None:
            shape = (len(self.slots), *self.layout.moment_shape)
            self.rule = RULES[self.group["rule"]](shape, self.storage, self.device)
        return self.rule

    def _select_columns(self, span: slice, steps_done: int) -> None:
        if self.layout.stripe_width:
            start = self.layout.stripe_start(steps_done)
            stripe.select_columns(stripe.basis_rows(self.projectors)[span, self.layout.rank :], start)
            if self._stripe_starts is not None:
                self._stripe_starts[span].fill_(start)

    def _stripe_of(self, matrix: Matrix) -> Stripe | None:
        if self._stripe_starts is None:
            return None
        (basis,) = (basis for basis in matrix.bases if basis is not None)
        return Stripe(basis, self.layout.stripe_width, self._stripe_starts[matrix.position])

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(len(self.slots), rows, columns, dtype=self.dtype, device=self.device)
