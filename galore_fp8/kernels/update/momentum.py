"""Nesterov momentum, stored as floats or in 8 bits, and handed on at unit norm.

The 8-bit form has one scale for each line, its largest magnitude. A code c stands for scale · c|c| / 127², so
small entries beside an outlier keep their digits. Codes are rounded stochastically, or a momentum that moves
by less than their spacing would stand still.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.rounding import Seeds, checked_streams, noise_bits, noise_reference, step_key
from galore_fp8.kernels.stacks import is_finite
from galore_fp8.kernels.update.normalize import TILE, check_stack, tile_grid, tile_indices

# Further down the squares underflow, and too small a norm would leave singular values above 1.
_SMALLEST_NORM = 1e-15


@dataclass(frozen=True, eq=False)
class CodedMomentum:
    """int8 `codes` [n, a, b] or [a, b], and fp32 `scales` of the same shape but for a 1 along the lines.

    Attributes:
        across: The dimension of the stack along which a line runs: 1 or 2.
    """

    codes: Tensor
    scales: Tensor
    across: int

    def __getitem__(self, index: int | slice) -> "CodedMomentum":
        return CodedMomentum(self.codes[index], self.scales[index], self.across)

    def tensors(self) -> dict[str, Tensor]:
        """The suffix is the format's version: a state saved in another one fails to load by name."""
        return {"momentum_codes_v1": self.codes, "momentum_scales_v1": self.scales}

    def to_float(self) -> Tensor:
        codes = self.codes.float()
        return codes * codes.abs() * (self.scales / 127**2)

    def store(self, momentum: Tensor, seeds: Seeds | None, gain: Tensor | None) -> None:
        scales = momentum.abs().amax(self.across - 3, keepdim=True)
        roots = momentum.abs().div_(scales.clamp(min=1e-37)).sqrt_().mul_(127)
        roots += 0.5 if seeds is None else (noise_reference(momentum, seeds, 1) >> 16) / 65536
        codes = roots.floor_().clamp_(max=127).copysign_(momentum).nan_to_num_()
        stacks.assign_unless_skipped(self.codes, codes, gain)
        stacks.assign_unless_skipped(self.scales, scales, gain)


@triton.jit(do_not_specialize=["key"])
def _nesterov_kernel(
    grads, momenta, scales, gain, sums, peaks, norms, out, streams, key, rows, columns, batch_stride, stride,
    rate, fade, ACROSS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `sums` [n, tiles] it only adds up each tile's squares. Without, it writes m and any `out`.

    For codes, the first pass also writes each tile's `peaks` [n, tiles along a line, lines] of m, and the
    second reads their maxima [n, lines] there.
    """
    matrix, row, column = tile_indices(ROWS, COLUMNS)
    inside = (row < rows) & (column < columns)
    offsets = (matrix * rows + row) * columns + column
    grad = tl.load(grads + matrix * batch_stride + row * stride + column, inside, 0).to(tl.float32)
    momentum = tl.load(momenta + offsets, inside, 0).to(tl.float32)
    if scales is not None:
        if ACROSS == 1:
            line, lines, part, parts = column, columns, tl.program_id(1), tl.num_programs(1)
        else:
            line, lines, part, parts = row, rows, tl.program_id(0), tl.num_programs(0)
        momentum *= tl.abs(momentum) * (tl.load(scales + matrix * lines + line, line < lines, 0) / 16129)
    if gain is not None:
        grad *= tl.load(gain)
    momentum += (grad - momentum * fade) * rate
    direction = momentum + (grad - momentum) * rate
    if sums is not None:
        tile = (matrix * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.store(sums + tile, tl.sum(direction * direction))
        if scales is not None:
            peak = tl.max(tl.abs(momentum), ACROSS - 1, keep_dims=True)
            tl.store(peaks + (matrix * parts + part) * lines + line, peak, line < lines)
    else:
        if scales is not None:
            inverse = 1 / tl.maximum(tl.load(peaks + matrix * lines + line, line < lines, 0), 1e-37)
            noise = noise_bits(key, streams, matrix, row * columns + column, 1) >> 16
            code = tl.floor(tl.sqrt(tl.abs(momentum) * inverse) * 127 + noise.to(tl.float32) / 65536)
            momentum = tl.where(momentum < 0, -1.0, 1.0) * tl.minimum(code, 127.0)
        if gain is None:  # noqa: SIM114 (only this test is made at compile time)
            tl.store(momenta + offsets, momentum, inside)
        elif is_finite(tl.load(gain)):
            tl.store(momenta + offsets, momentum, inside)
        if out is not None:
            tl.store(out + offsets, direction * (1 / tl.load(norms + matrix)), inside)


@torch.no_grad()
def unit_nesterov(
    grad: Tensor,
    momentum: Tensor | CodedMomentum,
    dtype: torch.dtype,
    *,
    beta: float,
    gain: Tensor | None = None,
    seeds: Seeds | None = None,
    join_norms: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Advance the contiguous `momentum` by `grad` [n, a, b], and return D/‖D‖ as `dtype`.

    m ← βm + (1−β)g and D = βm + (1−β)g. One pass measures D and a second forms it again, which moves fewer
    bytes than storing it in fp32 would. `gain` multiplies g; if it is not finite, m stays as it is.
    `grad` may be a slice of a wider stack. For shards, `join_norms` turns their norms into the wholes'.
    """

    def norms_from(squares: Tensor) -> Tensor:
        norms = squares.sum((1, 2)).sqrt_()
        return (norms if join_norms is None else join_norms(norms)).clamp_(min=_SMALLEST_NORM)

    out = grad.new_empty(grad.shape, dtype=dtype)
    _advance(grad, momentum, 1.0 - beta, 1.0, gain, seeds, (out, norms_from))
    return out


@torch.no_grad()
def add_to_momentum(
    grad: Tensor, momentum: Tensor | CodedMomentum, *, beta: float, fades: bool, seeds: Seeds | None = None
) -> None:
    """m ← βm + (1−β)g if it `fades`, and m ← m + (1−β)g for the later parts of the same gradient."""
    _advance(grad, momentum, 1.0 - beta, float(fades), None, seeds, None)


def _advance(
    grad: Tensor,
    momentum: Tensor | CodedMomentum,
    rate: float,
    fade: float,
    gain: Tensor | None,
    seeds: Seeds | None,
    unit: tuple[Tensor, Callable[[Tensor], Tensor]] | None,
) -> None:
    """`unit` is where D/‖D‖ goes, and what makes norms [n] of squares [n, ·, ·]."""
    coded, stored = (momentum, momentum.codes) if isinstance(momentum, CodedMomentum) else (None, momentum)
    check_stack("grad", grad, grad)
    stacks.check_gain(gain, grad.device)
    if (stored.shape, stored.device) != (grad.shape, grad.device) or not stored.is_contiguous():
        raise ValueError(f"the momentum must be contiguous {list(grad.shape)} on {grad.device}")

    if tier(grad.device) < Tier.TRITON:
        clipped = grad.float() if gain is None else grad.float() * gain.reshape(())
        before = stored.float() if coded is None else coded.to_float()
        advanced = before.lerp(clipped, rate) if fade else before.add(clipped, alpha=rate)
        if coded is None:
            stacks.assign_unless_skipped(stored, advanced, gain)
        else:
            coded.store(advanced, seeds, gain)
        if unit is not None:
            direction = advanced.lerp_(clipped, rate)
            unit[0].copy_(direction.div_(unit[1](direction.square())[:, None, None]))
        return

    grid, across, scales, peaks, streams = tile_grid(grad), 0, None, None, None
    if coded is not None:
        across, scales, streams = coded.across, coded.scales, checked_streams(seeds, len(grad), grad.device)
        peaks = scales.new_empty(len(grad), grid[2 - across], grad.shape[3 - across])
    sums = grad.new_empty(grid[::-1], dtype=torch.float32)
    shared = (streams, step_key(seeds), *grad.shape[1:], *grad.stride()[:2], rate, fade, across, *TILE)
    with on_device(grad.device):
        if unit is not None or coded is not None:
            _nesterov_kernel[grid](grad, stored, scales, gain, sums, peaks, None, None, *shared)
        peaks = None if peaks is None else peaks.amax(1)
        norms, out = (None, None) if unit is None else (unit[1](sums), unit[0])
        _nesterov_kernel[grid](grad, stored, scales, gain, None, peaks, norms, out, *shared)
    if scales is not None and peaks is not None:
        stacks.assign_unless_skipped(scales, peaks.view_as(scales), gain)
