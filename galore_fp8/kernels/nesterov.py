"""Nesterov momentum at unit norm: m ← βm + (1−β)g, D = βm + (1−β)g, and D/‖D‖ for each matrix.

One pass measures D and a second forms it again, which moves fewer bytes than storing it in fp32 would.
`gain` is an fp32 scalar on the device that multiplies g; if it is not finite, m stays as it is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.rescale import TILE, check_stack, tile_grid, tile_indices
from galore_fp8.kernels.stacks import is_finite

# Further down the squares underflow, and too small a norm would leave singular values above 1.
_SMALLEST_NORM = 1e-15


@triton.jit
def _nesterov_kernel(
    grads, momenta, gain, sums, norms, out, rows, columns, batch_stride, stride, rate,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `sums` [n, tiles] it only adds up each tile's squares. With `norms` [n] it writes m and `out`."""
    matrix, row, column = tile_indices(ROWS, COLUMNS)
    inside = (row < rows) & (column < columns)
    offsets = (matrix * rows + row) * columns + column
    grad = tl.load(grads + matrix * batch_stride + row * stride + column, inside, 0).to(tl.float32)
    momentum = tl.load(momenta + offsets, inside, 0).to(tl.float32)
    if gain is not None:
        grad *= tl.load(gain)
    momentum += (grad - momentum) * rate
    direction = momentum + (grad - momentum) * rate
    if sums is not None:
        tile = (matrix * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.store(sums + tile, tl.sum(direction * direction))
    else:
        if gain is None:  # noqa: SIM114 (only this test is made at compile time)
            tl.store(momenta + offsets, momentum, inside)
        elif is_finite(tl.load(gain)):
            tl.store(momenta + offsets, momentum, inside)
        tl.store(out + offsets, direction * (1 / tl.load(norms + matrix)), inside)


@torch.no_grad()
def unit_nesterov(
    grad: Tensor,
    momentum: Tensor,
    dtype: torch.dtype,
    *,
    beta: float,
    gain: Tensor | None = None,
    join_norms: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Advance the contiguous `momentum` by `grad` [n, a, b], and return D/‖D‖ as `dtype`.

    `grad` may be a slice of a wider stack. For shards, `join_norms` turns their norms into the wholes'.
    """
    check_stack("grad", grad, grad)
    check_stack("momentum", momentum, grad)
    stacks.check_gain(gain, grad.device)
    if not momentum.is_contiguous():
        raise ValueError("the momentum must be contiguous")

    def norms_from(squares: Tensor) -> Tensor:
        norms = squares.sum((1, 2)).sqrt_()
        return (norms if join_norms is None else join_norms(norms)).clamp_(min=_SMALLEST_NORM)

    rate = 1.0 - beta
    if tier(grad.device) < Tier.TRITON:
        clipped = grad.float() if gain is None else grad.float() * gain.reshape(())
        advanced = momentum.float().lerp(clipped, rate)
        stacks.assign_unless_skipped(momentum, advanced, gain)
        direction = advanced.lerp_(clipped, rate)
        return direction.div_(norms_from(direction.square())[:, None, None]).to(dtype)
    grid, sizes = tile_grid(grad), (*grad.shape[1:], *grad.stride()[:2])
    sums, out = grad.new_empty(grid[::-1], dtype=torch.float32), grad.new_empty(grad.shape, dtype=dtype)
    with on_device(grad.device):
        _nesterov_kernel[grid](grad, momentum, gain, sums, None, None, *sizes, rate, *TILE)
        _nesterov_kernel[grid](grad, momentum, gain, None, norms_from(sums), out, *sizes, rate, *TILE)
    return out
