"""The optimizer's kernels and `matmul`, compiled for cards that are not here."""

import functools

import pytest
import torch

from galore_fp8.kernels.fp8.coded import CodedMatrix, decode
from galore_fp8.kernels.product.kernel import IdentityBand
from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.adam import adam_direction, adamw_update
from galore_fp8.kernels.update.coded import coded_update
from galore_fp8.kernels.update.full_rank import full_rank_update
from galore_fp8.kernels.update.galore_step import galore_adam_step
from galore_fp8.kernels.update.low_rank import low_rank_update, residual_terms
from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments
from galore_fp8.kernels.update.momentum import CodedMomentum, add_to_momentum, unit_nesterov
from galore_fp8.kernels.update.normalize import line_norms, rescale
from tests.support.offline import PORTABLE_ARCHITECTURES, compile_for, spilled_bytes

BF16, FP32 = torch.bfloat16, torch.float32
GUARDED = {"gain": torch.ones(()), "seeds": Seeds(0, torch.arange(2, dtype=torch.int32))}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def adam():
    options = {"betas": (0.9, 0.999), "eps": 1e-8, **GUARDED}
    grad = empty(2, 64, 64)
    adam_direction(grad, Moments.zeros(grad.shape, BF16, "cpu"), grad, **options)
    moments = Moments.zeros(grad.shape, "8bit", "cpu")
    adamw_update(list(grad), list(grad), [moments[0], moments[1]], step_size=0.1, decay=0.1, **options)


def recode():
    moments = Moments.zeros((64, 64), "8bit", "cpu")
    store_moments(moments, *load_moments(moments), GUARDED["gain"])


def update(N=2048, rank=512, residual=False, band=None, dtype=BF16):
    weights, left, right = (empty(2, *shape, dtype=dtype) for shape in [(2048, N), (2048, rank), (rank, N)])
    weights = list(weights)
    terms = residual_terms(weights, left, right, side="right", boost=1) if residual else None
    low_rank_update(weights, left, right, step_size=0.1, residual=terms, band=band, **GUARDED)


def step(M, N, rank, dtype, **options):
    proj, low_rank = ((rank, N), (M, rank)) if M >= N else ((M, rank), (rank, N))
    tensors = [empty(*shape, dtype=dtype) for shape in [(M, N), proj, low_rank, low_rank, (M, N)]]
    galore_adam_step(*tensors, step_size=0.1, kernel="fused", **options)


def product(M, a_dtype, b_dtype, **options):
    matmul(empty(M, 256, dtype=a_dtype), empty(256, 4096, dtype=b_dtype), **options)


def full_rank():
    grad = empty(2, 512, 256)
    for scales in ((), (empty(2, 512, dtype=FP32),), (None, empty(2, 256, dtype=FP32))):
        full_rank_update(list(grad), grad, *scales, step_size=0.1, **GUARDED)
    for across, lines in ((1, (2, 1, 256)), (2, (2, 512, 1))):
        momentum = CodedMomentum(empty(*grad.shape, dtype=torch.int8), empty(*lines, dtype=FP32), across)
        unit_nesterov(grad, momentum, torch.float16, beta=0.9, **GUARDED)
        add_to_momentum(grad, momentum, beta=0.9, fades=True, seeds=GUARDED["seeds"])


def coded_weights(columns=256):
    weights, directions = CodedMatrix.zeros((2, 512, columns), "cpu"), empty(2, 512, columns)
    for applied in (None, directions):
        coded_update([weights[0], weights[1]], directions, applied=applied, step_size=0.1, **GUARDED)
    decode(weights, BF16)


EVERYWHERE = {
    "8-bit weights": coded_weights,
    "full rank": full_rank,
    "adam": adam,
    "recode": recode,
    "update": update,
    "update with a band": functools.partial(update, band=IdentityBand(1, 128, 256)),
    "fp32 step": functools.partial(step, 4096, 512, 512, FP32),
    "e4m3 × bf16": functools.partial(product, 64, BF16, torch.float8_e4m3fn),
    "fast fp8": functools.partial(product, 2048, torch.float8_e4m3fn, torch.float8_e5m2, fast_accum=True),
}
ON_HOPPER = EVERYWHERE | {
    "ragged 8-bit weights": functools.partial(coded_weights, 5461),
    "ragged update": functools.partial(update, N=5461),
    "fp16 update": functools.partial(update, dtype=torch.float16),
    "fp16 step": functools.partial(step, 1024, 1024, 128, torch.float16),
    "residual": functools.partial(update, residual=True),
    "split bf16 step": functools.partial(step, 1024, 1024, 128, BF16),
    "wide bf16 step": functools.partial(step, 11008, 1024, 1024, BF16),
    "tf32 step": functools.partial(step, 4096, 4096, 128, FP32, allow_tf32=True),
    "left tf32 step": functools.partial(step, 512, 4096, 512, FP32, allow_tf32=True),
    "int8 × bf16": functools.partial(product, 2048, torch.int8, BF16),
    "int8 × int8": functools.partial(product, 2048, torch.int8, torch.int8),
    "ieee": functools.partial(product, 64, FP32, FP32),
}


@pytest.mark.parametrize("name", ON_HOPPER)
def test_hopper_without_spills(name):
    with compile_for(90) as kernels:
        ON_HOPPER[name]()
    assert kernels
    assert [kernel.name for kernel in kernels if spilled_bytes(kernel)] == []
    if name not in ("adam", "recode", "ieee", "full rank", "8-bit weights", "ragged 8-bit weights"):
        assert any("wgmma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize("side", ["right", "left"])
def test_slices_of_a_stack_move_16_bytes_at_a_time(side):
    low_rank, stripe = empty(2, 512, 512).chunk(2, dim=2 if side == "right" else 1)
    with compile_for(90) as kernels:
        unit = unit_nesterov(low_rank, empty(*low_rank.shape), torch.float16, beta=0.9, gain=GUARDED["gain"])
        rescale(unit, low_rank)
        long_dim = 1 if side == "right" else 2
        inner = line_norms(stripe, long_dim)
        outer = line_norms(stripe, 3 - long_dim, inner)
        rescale(stripe, stripe, *((outer, inner) if side == "right" else (inner, outer)))
    assert len(kernels) == 6
    for kernel in kernels:
        assert not spilled_bytes(kernel)
        assert "ld.global.v4" in kernel.asm["ptx"]
        assert "global.b16" not in kernel.asm["ptx"]


@pytest.mark.parametrize("architecture", [80, *PORTABLE_ARCHITECTURES])
@pytest.mark.parametrize("name", EVERYWHERE)
def test_other_cards(architecture, name):
    with compile_for(architecture) as kernels:
        EVERYWHERE[name]()
    assert kernels
    assert [kernel.name for kernel in kernels if spilled_bytes(kernel)] == []
