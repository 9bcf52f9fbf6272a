"""Checks of the optimizer's kernels. Weights start at zero, where a missing update cannot hide."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels import galore_adam_step
from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.coded import CodedMatrix, decode
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import round_up
from galore_fp8.kernels.product.kernel import IdentityBand
from galore_fp8.kernels.product.operands import fp32_product
from galore_fp8.kernels.update.adam import adam_direction, adamw_update
from galore_fp8.kernels.update.coded import coded_update
from galore_fp8.kernels.update.full_rank import full_rank_update
from galore_fp8.kernels.update.low_rank import low_rank_update, residual_terms
from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments
from galore_fp8.kernels.update.momentum import CodedMomentum, unit_nesterov
from galore_fp8.kernels.update.normalize import line_norms, rescale
from galore_fp8.kernels.update.symmetric import SMALLEST_SIDE, polynomial, symmetric_product
from galore_fp8.smoke.probe import BF16_ERROR, E4M3_ERROR, FP32_ERROR, Inputs, Probe

BETAS, EPS = (0.9, 0.999), 1e-8
FP32 = torch.float32


def adam(s: Inputs) -> Probe:
    grad = s.normal(2, s.inner, s.rank, dtype=FP32)
    (first, second), out = _moments(s, *grad.shape), torch.empty_like(grad)
    expected = _advanced(grad, first, second)
    call = functools.partial(adam_direction, grad, Moments(first, second), out, betas=BETAS, eps=EPS)
    call()
    return Probe(grad.shape, call, list(zip((first, second, out), expected, strict=True)), FP32_ERROR)


def adamw_in_8_bits(s: Inputs) -> Probe:
    grad = s.normal(s.inner, s.width, dtype=FP32)
    grad += torch.full_like(grad, 0.01).copysign(grad)  # the codes damp what is far below its neighbours
    param, moments = torch.zeros_like(grad), Moments.zeros(grad.shape, "8bit", s.device)
    call = functools.partial(
        adamw_update, [param], [grad], [moments], step_size=1.0, decay=0.0, betas=BETAS, eps=EPS
    )
    first, second, direction = _advanced(grad, torch.zeros_like(grad), torch.zeros_like(grad))
    direction += _advanced(grad, first, second)[2]
    call()
    call()  # reads the codes that the first step wrote
    return Probe(grad.shape, call, [(param, -direction)], E4M3_ERROR)


def recode(s: Inputs) -> Probe:
    first, second = _moments(s, s.inner, s.rank)
    moments = Moments.zeros(first.shape, "8bit", s.device)

    def call() -> tuple[Tensor, Tensor]:
        store_moments(moments, first, second, torch.ones((), device=s.device))
        return load_moments(moments)

    return Probe(first.shape, call, list(zip(call(), (first, second), strict=True)), E4M3_ERROR)


def nesterov(s: Inputs) -> Probe:
    grad, momentum, gain = _stripe(s), s.normal(2, s.inner, s.rank), torch.full((), 0.5, device=s.device)
    clipped = grad.float() * gain
    advanced = momentum.float().lerp(clipped, 1 - BETAS[0])
    direction = advanced.lerp(clipped, 1 - BETAS[0])
    call = functools.partial(unit_nesterov, grad, momentum, torch.float16, beta=BETAS[0], gain=gain)
    results = [(call(), direction / direction.norm(dim=(1, 2), keepdim=True)), (momentum, advanced)]
    return Probe(grad.shape, call, results, BF16_ERROR)


def coded_nesterov(s: Inputs) -> Probe:
    grad, results = s.normal(2, s.inner, s.rank), []
    for across, scales in ((1, grad[:, :1]), (2, grad[..., :1])):
        momentum = CodedMomentum(
            torch.zeros_like(grad, dtype=torch.int8), torch.zeros(scales.shape, device=s.device), across
        )
        call = functools.partial(unit_nesterov, grad, momentum, torch.float16, beta=0.5)
        call()
        call()  # reads the codes that the first step wrote
        results.append((momentum.to_float(), grad.float() * 0.75))
    return Probe(grad.shape, call, results, E4M3_ERROR)


def symmetric(s: Inputs) -> Probe:
    """A tall matrix's Gram matrix and a wide one's, and a polynomial of those."""
    side = round_up(max(s.rank, SMALLEST_SIDE if tier(s.device) == Tier.HOPPER else 0), 8)
    x = (s.normal(1, 2 * side, side, dtype=FP32) / side**0.5).half()
    wide, exact = x.mT.contiguous(), fp32_product(x.mT, x)

    def call() -> tuple[Tensor, ...]:
        gram = symmetric_product(x.mT, x)
        return gram, symmetric_product(wide, wide.mT), polynomial(gram, (3.0, 1.0, 1.0, -2.0, 1.0))

    root = fp32_product(exact, exact) - exact
    quartic = fp32_product(root, root) + exact + 3 * torch.eye(side, device=s.device)
    return Probe(x.shape, call, list(zip(call(), (exact, exact, quartic), strict=True)), BF16_ERROR)


def stripe_norms(s: Inputs) -> Probe:
    stripe = _stripe(s)
    expected = stripe.float().norm(dim=1), F.normalize(F.normalize(stripe.float(), dim=1), dim=2)

    def call() -> tuple[Tensor, Tensor]:
        norms = line_norms(stripe, 1)
        rescale(stripe, stripe, 1 / line_norms(stripe, 2, 1 / norms), 1 / norms)
        return norms, stripe

    return Probe(stripe.shape, call, list(zip(call(), expected, strict=True)), BF16_ERROR)


def update(s: Inputs) -> Probe:
    left, right = s.normal(1, s.inner, s.rank), s.normal(1, s.rank, s.width)
    weight = torch.zeros(s.inner, s.width, device=s.device)
    call = functools.partial(low_rank_update, [weight], left, right, step_size=1.0)
    call()
    return Probe((*weight.shape, s.rank), call, [(weight, -fp32_product(left[0], right[0]))], FP32_ERROR)


def update_at_full_rank(s: Inputs) -> Probe:
    directions, scales = s.normal(2, s.inner, s.rank), s.normal(2, s.inner, dtype=FP32)
    weights = [torch.zeros(s.inner, s.rank, device=s.device) for _ in directions]
    call = functools.partial(full_rank_update, weights, directions, scales, step_size=1.0)
    call()
    expected = directions * -scales[..., None]
    return Probe(directions.shape, call, list(zip(weights, expected, strict=True)), FP32_ERROR)


def update_in_8_bits(s: Inputs) -> Probe:
    """One step, then one that takes it back in favour of another."""
    first, second = s.normal(2, 1, s.inner, s.width)
    weight = CodedMatrix.zeros(first.shape[1:], s.device)
    coded_update([weight], first, step_size=1.0)
    call = functools.partial(coded_update, [weight], second, applied=first, step_size=1.0)
    call()
    return Probe(weight.shape, call, [(decode(weight, torch.bfloat16), -second[0].float())], E4M3_ERROR)


def update_with_stripe(s: Inputs) -> Probe:
    """In whole blocks, where the kernel skips the identity's zeros. The stripe is the last block."""
    rank, width = round_up(s.rank, BLOCK), round_up(s.width, BLOCK)
    left, right = s.normal(1, s.inner, rank + BLOCK), s.normal(1, rank + BLOCK, width)
    right[0, rank:].zero_().diagonal(width - BLOCK).fill_(1)
    weight, band = torch.zeros(s.inner, width, device=s.device), IdentityBand(1, width - BLOCK, BLOCK)
    call = functools.partial(low_rank_update, [weight], left, right, step_size=1.0, band=band)
    call()
    return Probe((*weight.shape, rank), call, [(weight, -fp32_product(left[0], right[0]))], FP32_ERROR)


def residual(s: Inputs) -> Probe:
    left, right = s.normal(1, s.inner, s.rank), s.normal(1, s.rank, s.width) / s.rank**0.5
    grad = s.normal(s.inner, s.width, dtype=FP32)
    weight, product = torch.zeros_like(grad), fp32_product(left[0], right[0])
    normalised = F.normalize(F.normalize(grad - product, dim=0), dim=1) * s.width**0.5

    def call() -> None:
        terms = residual_terms([grad], left, right, side="right", boost=1.0)
        low_rank_update([weight], left, right, step_size=1.0, residual=terms)

    call()
    return Probe((*weight.shape, s.rank), call, [(weight, -product - normalised)], BF16_ERROR)


def galore_step(s: Inputs, kernel: Literal["hybrid", "fused"]) -> Probe:
    grad, basis = s.normal(s.inner, s.width, dtype=FP32), s.normal(s.rank, s.width, dtype=FP32) / s.width**0.5
    (first, second), param = _moments(s, s.inner, s.rank), torch.zeros_like(grad)
    exact_first, exact_second, direction = _advanced(fp32_product(grad, basis.T), first, second)
    call = functools.partial(
        galore_adam_step, grad, basis, first, second, param, step_size=1.0, kernel=kernel, side="right"
    )
    call()
    results = [(first, exact_first), (second, exact_second), (param, -fp32_product(direction, basis))]
    return Probe((*grad.shape, s.rank), call, results, FP32_ERROR)


def _stripe(s: Inputs) -> Tensor:
    """Half the columns of a stack, as R and the residual's stripe lie side by side."""
    return s.normal(2, s.inner, 2 * s.rank)[..., s.rank :]


def _moments(s: Inputs, *shape: int) -> tuple[Tensor, Tensor]:
    first = s.normal(*shape, dtype=FP32)
    return first, first.square() + 0.5


def _advanced(grad: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first, second = first.lerp(grad, 1 - BETAS[0]), second.lerp(grad.square(), 1 - BETAS[1])
    return first, second, first / (second.sqrt() + EPS)
