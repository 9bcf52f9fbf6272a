"""Matrices of one shape under one rule, with their bases, gradients and moments stacked.

A step is: refresh the bases that are due, project, let the rule find a direction, and apply it through the
bases. At `rank="full"` there are no bases, and only the rule and the last part remain.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.coded import CodedMatrices
from galore_fp8.kernels.language import round_up
from galore_fp8.kernels.product.kernel import IdentityBand, ScaledMatrices
from galore_fp8.kernels.product.operands import tf32_matmuls
from galore_fp8.kernels.stacks import Matrices
from galore_fp8.kernels.update.full_rank import full_rank_update
from galore_fp8.kernels.update.low_rank import low_rank_update, residual_terms
from galore_fp8.kernels.update.normalize import Scaled, rescale
from galore_fp8.ops.weight import Stripe, Subspace, Weight
from galore_fp8.optim.bases import FAST_SOLVES, Bases, BasisFinder, BasisRequest, in_solver_layout
from galore_fp8.optim.bucket import Bucket, Slot, size_of
from galore_fp8.optim.coded import Drift, DriftRun, update_codes
from galore_fp8.optim.options import Group
from galore_fp8.optim.projection import Projection
from galore_fp8.optim.rules import RULES
from galore_fp8.optim.rules.rule import Rotation, Rule, StackShape, Step, derive_seed

# Below this size a refresh mostly waits for the solver, which takes as long for several matrices as for one.
# From it on, matrices go one by one, to bound the temporaries.
_REFRESH_ELEMENTS = 2**24


@dataclass(eq=False)
class Matrix(Slot):
    """A refresh writes the new bases in place at once, and keeps the old until the step is known to be good.

    Attributes:
        bases: Views into the bucket's stacks: P [out, r] and Q [r, in].
        subspace: Says whether a refresh is due. If backward projects, the weight has it too.
        offset: The matrix is refreshed after offset, offset + gap, ... steps.
        refreshed: The coming step has its new bases already.
        replaced: What they overwrote, if there was anything.
        held_grad: The full gradient so far, where it is kept out of a foreign trainer's sight.
    """

    bases: Bases = Bases(None, None)  # noqa: RUF009
    subspace: Subspace = field(default_factory=Subspace)
    offset: int = 0
    has_bases: bool = False
    refreshed: bool = False
    replaced: Bases | None = None
    held_grad: Tensor | None = None

    @property
    def part(self) -> int | slice:
        """Its place in the bucket's stacks. A stack of experts has a bucket to itself."""
        return self.position if self.param.dim() == 2 else slice(None)

    @property
    def awaits_bases(self) -> bool:
        return self.subspace.refresh_due and not self.refreshed

    @property
    def full_grad(self) -> Tensor | None:
        return self.param.grad if self.held_grad is None else self.held_grad

    @property
    def gradient(self) -> Tensor | None:
        if self.subspace.grad is None or self.awaits_bases:
            return self.full_grad
        return self.subspace.grad if self.param.requires_grad else None

    def plan(self, gap: int) -> None:
        """Start a step: settle whether it refreshes this matrix."""
        self.subspace.refresh_due = self.is_due(self.steps, gap)
        self.refreshed, self.replaced = False, None

    def is_due(self, steps_done: int, gap: int) -> bool:
        is_turn = not self.has_bases or (steps_done > 0 and (steps_done - self.offset) % gap == 0)
        return is_turn and any(basis is not None for basis in self.bases)

    def install(self, bases: Bases) -> None:
        if self.has_bases:
            self.replaced = self.bases.map(Tensor.clone)
        for live, new in self.bases.pairs(bases):
            live.copy_(new)
        self.has_bases = self.refreshed = True

    def commit(self, gain: Tensor | None) -> None:
        """Keep the new bases unless the step is skipped."""
        if self.replaced is not None and gain is not None:
            for live, old in self.bases.pairs(self.replaced):
                torch.where(gain.isfinite(), live, old, out=live)

    def undo_refresh(self) -> None:
        if self.replaced is not None:
            for live, old in self.bases.pairs(self.replaced):
                live.copy_(old)
        elif self.refreshed:
            self.has_bases = False
        self.refreshed, self.replaced = False, None

    def rotation(self, grad: Tensor, step: Step, experts: slice = slice(None)) -> Rotation:
        """What moves a moment of order 1 or 2 into the new bases, given the low-rank `grad` in them.

        Directions that the old bases did not hold have no history. Their second moment starts from
        `grad`'s, since from zero Adam would overshoot there for hundreds of steps.
        """
        assert self.replaced is not None
        new, old = (bases.select(experts).map(Tensor.float) for bases in (self.bases, self.replaced))
        clipped = grad.float() if step.gain is None else grad.float() * step.gain
        along = -2 if new.left is None else -1 if new.right is None else (-2, -1)
        fresh = clipped.square().mean(along, keepdim=True) * (1 - step.group["betas"][1] ** self.steps)
        if step.shard is not None:
            fresh = step.shard.sum(fresh * (step.shard.length / step.shard.whole[step.shard.dim]))

        def rotate(moment: Tensor, order: int) -> Tensor:
            known = moment.new_ones(())
            if new.left is not None and old.left is not None:
                overlap = (new.left.mT @ old.left) ** order
                moment, known = overlap @ moment, known * overlap.sum(-1, keepdim=True)
            if new.right is not None and old.right is not None:
                overlap = (old.right @ new.right.mT) ** order
                moment, known = moment @ overlap, known * overlap.sum(-2, keepdim=True)
            return moment if order == 1 else moment.add_((1 - known).clamp(min=0) * fresh)

        return rotate


def is_idle(grads: Tensor) -> Tensor:
    """[n, 1, 1]: whether each gradient is zero, as that of a matrix which met no token is."""
    return torch.linalg.vector_norm(grads, torch.inf, dim=(1, 2), keepdim=True) == 0


class MatrixBucket(Bucket[Matrix]):
    """Each matrix has views into the stacks, so backward sees one weight and the kernels see them all.

    Attributes:
        projectors: The stacked bases, each widened by the projection's stripe.
        grads: The stacked Rs if backward projects, else None.
        keeps_drift: The weights are in 8 bits, and are rounded once for each basis instead of at each step.
        may_idle: A step may leave some of the matrices unused.
    """

    may_idle = False

    def __init__(self, group: Group, weights: dict[int, Weight]) -> None:
        super().__init__(
            group, [Matrix(weight, index, i) for i, (index, weight) in enumerate(weights.items())]
        )
        self.projection = projection = Projection.of(self.slots[0].weight, group)
        self.projectors = Bases(
            self._zeros(projection.rows, projection.width) if projection.on_left else None,
            self._zeros(projection.width, projection.columns) if projection.on_right else None,
        )
        self.grads: Tensor | None = None
        self.rule: Rule | None = None
        self.drift: Drift | None = None
        is_coded = self.slots[0].weight.coded is not None
        self.keeps_drift = is_coded and group["track_drift"] and projection.side != "none"
        # 16 bytes apart, since Triton compiles a kernel again for pointers of another alignment.
        self._stripe_starts = torch.zeros(len(self.slots), 4, dtype=torch.int32, device=self.device)[:, 0]
        for matrix in self.slots:
            left, right = matrix.subspace.left, matrix.subspace.right = self.projectors.select(matrix.part)
            rank = projection.rank
            matrix.bases = Bases(
                None if left is None else left[..., :rank], None if right is None else right[..., :rank, :]
            )
            if projection.stripe_in_blocks:
                (basis,) = (basis for basis in matrix.bases if basis is not None)
                start = self._stripe_starts[matrix.position]
                matrix.subspace.stripe = Stripe(basis, projection.stripe_width, start)
            matrix.plan(group["update_proj_gap"])
        self._select_stripe(slice(None), 0)

    @property
    def count(self) -> int:
        """How many matrices its stacks hold."""
        return len(self.slots)

    @property
    def refresh_batch(self) -> int:
        """How many matrices get their bases together."""
        return FAST_SOLVES if self.slots[0].weight.shape.numel() < _REFRESH_ELEMENTS else 1

    @property
    def chunk_length(self) -> int:
        """How many matrices step at once. Their factors may be copied, so a chunk has a bounded size."""
        # By the whole weight's sizes: the ranks must agree, however unevenly they are cut.
        elements = max(self.slots[0].weight.shape[-2:]) * self.projection.width
        # Whoever stores weights in 8 bits has more need of the memory than of the last of the speed. But a
        # stack of experts takes more for its refresh anyway.
        is_frugal = self.slots[0].weight.coded is not None and self.slots[0].param.dim() == 2
        length = max(1, RULES[self.group["rule"]].chunk_elements // (3 if is_frugal else 1) // elements)
        return length if self.team is None else round_up(length, self.team.size)

    def project_in_backward(self) -> None:
        if self.grads is None:
            self.grads = self._zeros(*self.projection.grad_shape)
        for matrix in self.slots:
            matrix.subspace.grad = self.grads[matrix.part]
            matrix.weight.subspace = matrix.subspace

    def refresh(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        """Give new bases to those of `matrices` that are waiting for them and have a full gradient."""
        waiting = [(m, grad) for m in matrices if m.awaits_bases and (grad := m.full_grad) is not None]
        for start in range(0, len(waiting), self.refresh_batch):
            batch = dict(waiting[start : start + self.refresh_batch])
            seeds = [derive_seed(self.group["seed"], matrix.steps, matrix.index) for matrix in batch]
            weights, grads = [matrix.weight for matrix in batch], list(batch.values())
            rank, side = self.projection.rank, self.projection.side
            found = finder(BasisRequest(weights, grads, seeds, rank, side, self.group["refresh"]))
            for i, matrix in enumerate(batch):
                matrix.install(found.select(i))
            del found  # Or it would lie beside the next batch's temporaries.

    def absorb(self, matrices: list[Matrix], finder: BasisFinder) -> None:
        """Where backward projects: add any full gradients to R, in new bases if due, and free them."""
        if self.grads is None:
            return
        self.refresh(matrices, finder)
        for matrix in matrices:
            if (grad := matrix.full_grad) is not None:
                self.grads[matrix.part] += self.projectors.select(matrix.part).project(grad)
                matrix.param.grad = matrix.held_grad = None

    def discard(self) -> None:
        """Forget the gradients of a step that will not be taken, and any bases that came from them."""
        for matrix in self.slots:
            matrix.undo_refresh()
            if self.grads is not None:
                matrix.param.grad = matrix.held_grad = None
        if self.grads is not None:
            self.grads.zero_()

    def step(self, gain: Tensor | None, finder: BasisFinder) -> None:
        """Update every matrix that has a gradient, and leave the Rs zero."""
        for span, step in self._runs(gain, self.chunk_length):
            matrices = self.slots[span]
            self.refresh(matrices, finder)
            for matrix in matrices:
                matrix.commit(gain)
            self._update(span, self._project(matrices) if self.grads is None else self.grads[span], step)
            for matrix in matrices:
                matrix.steps += 1
                matrix.plan(self.group["update_proj_gap"])
            self._select_stripe(span, step.count)
        if self.grads is not None:
            self.grads.zero_()

    def _project(self, matrices: list[Matrix]) -> Tensor:
        grads = torch.empty(len(matrices), *self.projection.grad_shape, dtype=self.dtype, device=self.device)
        with self._matmul_precision():
            for matrix, out in zip(matrices, grads, strict=True):
                assert matrix.param.grad is not None
                bases = self.projectors.select(matrix.position)
                if matrix.refreshed and self.projection.side == "both" and self.group["refresh"] == "svd":
                    bases = in_solver_layout(bases)
                bases.project(matrix.param.grad, out)
        return grads

    def _matmul_precision(self) -> contextlib.AbstractContextManager[None]:
        return tf32_matmuls(True) if self.group["allow_tf32"] else contextlib.nullcontext()

    def _update(self, span: slice, grads: Tensor, step: Step) -> None:
        """From the stacked Rs to new weights. This may overwrite `grads`."""
        group, projection, rule = self.group, self.projection, self._rule()
        projectors, factor = self.projectors.select(span), rule.rate_factor(step)
        # The residual is normalised already, so the rule's factor must not reach it.
        residual_size = group["residual_scale"] / factor
        residual = band = None
        if projection.whole_residual:
            residual = residual_terms(
                self._full_grads(span),
                *projectors.factors(grads),
                side="left" if projection.on_left else "right",
                boost=residual_size,
                gain=step.gain,
                allow_tf32=group["allow_tf32"],
                join_norms=step.join_norms,
            )
        if projection.stripe_width:
            start = projection.stripe_start(step.count - 1)
            projection.normalize_stripe(grads, projectors, start, residual_size, step.join_norms)
            band = IdentityBand(0 if projection.on_left else 1, start, projection.stripe_width)

        rows, columns = projection.moment_shape
        inside = grads[:, :rows, :columns]
        if group["carry_moments"]:
            with self._matmul_precision():
                self._carry(span, inside, step)
        direction = self._find_direction(inside, span, step)

        params, step_size = self._params(span), step.rate * factor
        is_coded = self.slots[0].weight.coded is not None
        if projection.side == "none" and not is_coded:
            full_rank_update(
                params, *direction, step_size=step_size, decay=step.decay, gain=step.gain, seeds=step.seeds
            )
            return
        if direction.stack is not inside or any(scale is not None for scale in direction[1:]):
            rescale(direction.stack, inside, *direction[1:])
        del direction
        if is_coded:
            self._update_codes(span, grads, residual, step_size, step)
            return
        low_rank_update(
            params,
            *projectors.factors(grads),
            step_size=step_size,
            decay=step.decay,
            gain=step.gain,
            seeds=step.seeds,
            allow_tf32=group["allow_tf32"],
            residual=residual,
            band=band,
        )

    def _find_direction(self, grads: Tensor, span: slice, step: Step) -> Scaled:
        """An idle matrix stands still. Orthogonalised, its fading momentum would be a full step for ever."""
        idle = is_idle(grads) if self.may_idle and self._rule().runs else None
        direction = self._direction(grads, span, step)
        if idle is not None:
            direction.stack.masked_fill_(idle, 0)
        return direction

    def _direction(self, grads: Tensor, span: slice, step: Step) -> Scaled:
        found = self._rule().direction(grads, span, step)
        return found if isinstance(found, Scaled) else Scaled(grads if found is None else found)

    def _update_codes(
        self, span: slice, directions: Tensor, residual: ScaledMatrices | None, step_size: float, step: Step
    ) -> None:
        weights, projection, decay = self._codes(span), self.projection, step.decay
        if self.keeps_drift:
            rows, columns = projection.moment_shape
            low_rank = directions[:, :rows, :columns]
            self._drift().advance(span, weights, low_rank, self._drift_runs(span, step), step_size, step)
            if residual is None and not projection.stripe_width:
                return
            low_rank.zero_()  # What is left lies outside the subspace.
            decay = 0.0
        update_codes(weights, directions, self.projectors.select(span), residual, step_size, decay, step)

    def _params(self, span: slice) -> Matrices:
        return [matrix.param for matrix in self.slots[span]]

    def _codes(self, span: slice) -> CodedMatrices:
        return [coded for matrix in self.slots[span] if (coded := matrix.weight.coded) is not None]

    def _full_grads(self, span: slice) -> Matrices:
        return [grad for matrix in self.slots[span] if (grad := matrix.full_grad) is not None]

    def _carry(self, span: slice, grads: Tensor, step: Step) -> None:
        for matrix, grad in zip(self.slots[span], grads, strict=True):
            if matrix.replaced is not None:
                self._rule().carry(matrix.position, matrix.rotation(grad, step), step.gain)

    def _drift_runs(self, span: slice, step: Step) -> list[DriftRun]:
        """It also restarts the drifts of those that have new bases."""
        matrices = self.slots[span]
        for matrix in matrices:
            if matrix.refreshed:
                self._drift().restart(matrix.position, step.gain)
        return [DriftRun(slice(i, i + 1), m.bases, self._period(m)) for i, m in enumerate(matrices)]

    def _period(self, matrix: Matrix) -> int:
        return (matrix.steps - matrix.offset) // self.group["update_proj_gap"]

    def tensors(self, slot: Matrix) -> dict[str, Tensor]:
        # Until its step is taken, a refresh is no part of the state.
        bases = (slot.replaced or Bases(None, None)) if slot.refreshed or not slot.has_bases else slot.bases
        fields = {side: basis for side, basis in bases._asdict().items() if basis is not None}
        return fields | (self._history(slot) if slot.steps else {})

    def reset(self, slot: Matrix, steps: int, started: bool) -> None:
        if slot.steps and not steps:
            for stored in self._history(slot).values():
                stored.zero_()
        slot.steps, slot.has_bases = steps, started and self.projection.side != "none"
        slot.plan(self.group["update_proj_gap"])
        part = slot.part
        self._select_stripe(part if isinstance(part, slice) else slice(part, part + 1), steps)

    def footprint(self) -> Counter[str]:
        projection, count = self.projection, self.count
        meta = torch.device("meta")
        history = self._new_rule(1, meta).tensors(0)
        if self.keeps_drift:
            history |= Drift((1, *projection.moment_shape), meta).tensors(0)
        gradient = (
            projection.rows * projection.columns if self.grads is None else math.prod(projection.grad_shape)
        )
        return Counter(
            gradients=count * gradient * self.dtype.itemsize,
            moments=count * size_of(history),
            bases=count * projection.basis_elements * self.dtype.itemsize,
        )

    def _history(self, slot: Matrix) -> dict[str, Tensor]:
        """What its steps so far have left behind."""
        drift = self._drift().tensors(slot.part) if self.keeps_drift else {}
        return self._rule().tensors(slot.part) | drift

    def _drift(self) -> Drift:
        if self.drift is None:
            self.drift = Drift((self.count, *self.projection.moment_shape), self.device)
        return self.drift

    def _rule(self) -> Rule:
        if self.rule is None:
            self.rule = self._new_rule(self.count, self.device)
        return self.rule

    def _new_rule(self, count: int, device: torch.device) -> Rule:
        shape, side = StackShape((count, *self.projection.moment_shape)), self.projection.side
        rows, columns = self.slots[0].weight.shape[-2:]
        shape.is_wide = side == "left" or (side == "none" and rows < columns)
        return RULES[self.group["rule"]](shape, self.storage, device)

    def _select_stripe(self, span: slice, steps_done: int) -> None:
        if self.projection.stripe_width:
            start = self.projection.stripe_start(steps_done)
            self.projection.select_stripe(self.projectors.select(span), start)
            self._stripe_starts[span].fill_(start)

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(self.count, rows, columns, dtype=self.dtype, device=self.device)
