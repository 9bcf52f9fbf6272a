"""The quantizers and the blockwise GEMMs, compiled for cards that are not here."""

import functools

import pytest
import torch

from galore_fp8.kernels.fp8.coded import CodedMatrix, decode_into
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import forms_of, quantize_groups
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.kernels.gemm.grouped import (
    contiguous_grouped_gemm,
    grouped_gemm,
    grouped_weight_gradient,
    masked_grouped_gemm,
)
from galore_fp8.kernels.occupy import occupy
from tests.support.blockwise import ROWS, SQUARES, each_tiling
from tests.support.offline import (
    PORTABLE_ARCHITECTURES,
    compile_for,
    shuffles_stack_pointer,
    spilled_bytes,
    spills_in_main_loop,
)

BF16, FP32 = torch.bfloat16, torch.float32


def empty(*shape, block=ROWS):
    return Quantized.empty(shape, block, torch.device("cpu"))


def zeros(length):
    return torch.zeros(length, dtype=torch.int32)


def dense(M=4096, N=4096, K=512, block=SQUARES, dtype=BF16, **options):
    blockwise_gemm(empty(M, K), empty(N, K, block=block), out=torch.empty(M, N, dtype=dtype), **options)


def grouped(gemm, rows, bounds):
    gemm(empty(*rows, 512), empty(2, 4096, 512, block=SQUARES), zeros(bounds))


def grouped_gradient():
    grouped_weight_gradient(empty(2048, 4096), empty(4096, 4096), zeros(3), out=torch.empty(2, 2048, 4096))


GEMMS = {
    "dense": dense,
    "weight gradient": functools.partial(dense, block=ROWS, dtype=FP32, accumulate=True),
    "unaligned output": functools.partial(dense, N=5461),
    "split K": functools.partial(dense, M=64, N=128, K=8192),
    "offsets": functools.partial(grouped, grouped_gemm, [4096], 3),
    "masked": functools.partial(grouped, masked_grouped_gemm, [2, 2048], 2),
    "contiguous": functools.partial(grouped, contiguous_grouped_gemm, [4096], 4096),
    "grouped weight gradient": grouped_gradient,
}
X = torch.empty(256, 256, dtype=BF16)
BOTH = Form.ROWS | Form.COLUMNS
QUANTIZERS = {
    "rows": lambda: forms_of(X, Form.ROWS),
    "rows and columns": lambda: forms_of(X, BOTH),
    "squares": lambda: forms_of(X.float(), BOTH, SQUARES),
    "groups": lambda: quantize_groups(X, zeros(4).view(2, 2), BOTH),
}


def compiled_kernels(architecture, launch):
    with compile_for(architecture) as kernels:
        launch()
    assert kernels
    return kernels


def assert_tuned(name, kernels):
    assert not spills_in_main_loop(kernels[0])
    # A weight gradient fills the registers with scales, and may keep a tile's coordinates on the stack.
    assert "weight gradient" in name or not any(map(spilled_bytes, kernels))
    assert all(
        op in kernels[0].asm["ptx"] for op in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg")
    )


@pytest.mark.parametrize("name", GEMMS)
def test_hopper_gemms_do_not_spill(name):
    assert_tuned(name, compiled_kernels(90, GEMMS[name]))


@pytest.mark.parametrize("index", range(len(each_tiling(ROWS))))
@pytest.mark.parametrize(("name", "block"), [("dense", SQUARES), ("weight gradient", ROWS)])
def test_no_tiling_spills(name, block, index):
    with each_tiling(block)[index]:
        assert_tuned(name, compiled_kernels(90, GEMMS[name]))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantizers_read_16_bytes_at_a_time_and_do_not_spill(name):
    (kernel,) = compiled_kernels(90, QUANTIZERS[name])
    assert spilled_bytes(kernel) == 0
    assert "ld.global.v4" in kernel.asm["ptx"]


@pytest.mark.parametrize("architecture", [90, *PORTABLE_ARCHITECTURES])
@pytest.mark.parametrize("wanted", [Form.ROWS, Form.COLUMNS, BOTH])
def test_8_bit_weights_become_operands_in_words_and_without_spills(architecture, wanted):
    coded, out = CodedMatrix.zeros(X.shape, "cpu"), Forms.empty(X.shape, wanted, X, SQUARES)
    (kernel,) = compiled_kernels(architecture, lambda: decode_into(coded, out))
    assert spilled_bytes(kernel) == 0 and not shuffles_stack_pointer(kernel)
    assert "global.b8" not in kernel.asm["ptx"]


@pytest.mark.parametrize("architecture", PORTABLE_ARCHITECTURES)
@pytest.mark.parametrize("name", ["dense", "contiguous", "grouped weight gradient"])
def test_portable_gemms_use_fp8_tensor_cores(architecture, name):
    ptx = compiled_kernels(architecture, GEMMS[name])[0].asm["ptx"]
    assert "e4m3.e4m3" in ptx or "kind::f8f6f4" in ptx


@pytest.mark.parametrize("architecture", PORTABLE_ARCHITECTURES)
@pytest.mark.parametrize("name", ["rows and columns", "squares"])
def test_portable_quantizers_round_in_hardware(architecture, name):
    assert "cvt.rn.satfinite.e4m3x2" in compiled_kernels(architecture, QUANTIZERS[name])[0].asm["ptx"]


def test_the_stand_in_for_a_collective_compiles():
    with compile_for(90) as kernels:
        occupy(torch.device("cpu"), 16, 1e-3)
    assert "globaltimer" in kernels[0].asm["ptx"]
