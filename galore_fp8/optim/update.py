"""The arithmetic of one low-rank step: from stacked Rs to new weights."""

from torch import Tensor

from galore_fp8.kernels.product.kernel import IdentityBand
from galore_fp8.kernels.update.low_rank import low_rank_update, residual_terms
from galore_fp8.optim import stripe
from galore_fp8.optim.bases import Bases
from galore_fp8.optim.layout import Layout
from galore_fp8.optim.matrix import Matrix
from galore_fp8.optim.rules import Rule
from galore_fp8.optim.step import Step


def update_weights(
    matrices: list[Matrix], grads: Tensor, projectors: Bases, rule: Rule, layout: Layout, step: Step
) -> None:
    """Step neighbouring `matrices` of a bucket. The direction overwrites their stacked `grads`."""
    group, factor = step.group, rule.rate_factor(step)
    # The residual is normalised already, so the rule's factor must not reach it.
    residual_size = group["residual_scale"] / factor
    join_norms = None if step.shard is None else step.shard.norm
    residual = band = None
    if layout.whole_residual:
        assert layout.side != "both"
        full_grads = [grad for matrix in matrices if (grad := matrix.full_grad) is not None]
        residual = residual_terms(
            full_grads,
            *projectors.factors(grads),
            side=layout.side,
            boost=residual_size,
            gain=step.gain,
            allow_tf32=group["allow_tf32"],
            join_norms=join_norms,
        )
    if layout.stripe_width:
        start = layout.stripe_start(step.count - 1)
        stripe.normalize_residual(grads, projectors, layout.rank, start, residual_size, join_norms)
        band = IdentityBand(0 if layout.side == "left" else 1, start, layout.stripe_width)
    rows, columns = layout.moment_shape
    _direction(matrices, grads[:, :rows, :columns], rule, step)
    low_rank_update(
        [matrix.param for matrix in matrices],
        *projectors.factors(grads),
        step_size=step.rate * factor,
        decay=step.decay,
        gain=step.gain,
        seeds=step.seeds,
        allow_tf32=group["allow_tf32"],
        residual=residual,
        band=band,
    )


def _direction(matrices: list[Matrix], grads: Tensor, rule: Rule, step: Step) -> None:
    if step.group["carry_moments"]:
        for i, matrix in enumerate(matrices):
            if matrix.replaced is not None:
                rule.carry(matrix.position, matrix.rotation(grads[i], step), step.gain)
    rule.direction(grads, slice(matrices[0].position, matrices[-1].position + 1), step)
