import pytest
import torch

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import forms_of, widen
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.gemm.unquantized import grouped_product
from galore_fp8.kernels.layers.cross_entropy import cross_entropy_in_fp8, cross_entropy_in_place
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from galore_fp8.kernels.layers.qk_norm import norm_and_rotate, norm_and_rotate_backward
from galore_fp8.kernels.layers.rope import Rotary, rope_backward, rope_in_place
from galore_fp8.kernels.layers.routing import combine_rows, gather_tokens, plan_route
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward
from tests.support.blockwise import operand
from tests.support.offline import PORTABLE_ARCHITECTURES, compile_for, shuffles_stack_pointer, spilled_bytes


@pytest.mark.parametrize("architecture", [80, 90, *PORTABLE_ARCHITECTURES])
def test_the_kernels_between_the_gemms_compile(architecture):
    fp8 = architecture > 80
    rows, both = (Form.ROWS, Form.ROWS | Form.COLUMNS) if fp8 else (Form.PLAIN, Form.PLAIN)
    x = torch.empty(256, 1024, dtype=torch.bfloat16)
    rotary = Rotary(*torch.empty(2, 256, 64, dtype=torch.float16))
    with compile_for(architecture) as kernels:
        _, inverse_rms, _ = add_rms_norm(x, x, x[0], 1e-5, rows, x.dtype)
        rms_norm_backward(x, x, x, inverse_rms, x[0], rows)
        _, kept = swiglu(x, rows, fp8)
        swiglu_backward(x[:, :512].contiguous(), kept, both, both & ~Form.ROWS | Form.SQUARE)
        rope_in_place(x[:, :512], x[:, 512:], rotary)
        rope_backward([x, x, x], rotary, both)
        cross_entropy_in_place(x, torch.zeros(256, dtype=torch.long), inverse_rms, with_gradient=True)
    assert len(kernels) == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("block", "extra"), [(ROW_BLOCK, Form.NONE), (SQUARE_BLOCK, Form.NONE), (ROW_BLOCK, Form.SQUARE)]
)
def test_writing_both_forms_is_not_miscompiled(dtype, block, extra):
    with compile_for(90) as kernels:
        forms_of(torch.empty(256, 256, dtype=dtype), Form.ROWS | Form.COLUMNS | extra, block)
    assert not shuffles_stack_pointer(kernels[0])


@pytest.mark.parametrize("architecture", [90, *PORTABLE_ARCHITECTURES])
@pytest.mark.parametrize("blocks", [Form.NONE, Form.SQUARE])
def test_widening_compiles_without_spills(architecture, blocks):
    x, starts = operand(256, 512), [torch.zeros((), dtype=torch.int32)] * 3
    with compile_for(architecture) as kernels:
        widen(torch.empty(256, 384, dtype=torch.bfloat16), x, starts, 128, Form.COLUMNS | blocks)
    assert spilled_bytes(kernels[0]) == 0
    assert not shuffles_stack_pointer(kernels[0])


def test_cross_entropy_in_fp8_compiles_without_spills():
    logits, targets = torch.empty(256, 32000, dtype=torch.bfloat16), torch.zeros(256, dtype=torch.long)
    with compile_for(90) as kernels:
        cross_entropy_in_fp8(logits, targets, torch.empty(256))
    assert [spilled_bytes(kernel) for kernel in kernels] == [0, 0]
    assert not any(map(shuffles_stack_pointer, kernels))


@pytest.mark.parametrize(
    ("architecture", "dtype"), [(90, torch.bfloat16), (90, torch.float32), (80, torch.bfloat16)]
)
def test_qk_norm_compiles_without_spills(architecture, dtype):
    x, weight = torch.empty(256, 6144, dtype=torch.bfloat16)[:, :4096], torch.empty(128, dtype=dtype)
    rotary = Rotary(*torch.empty(2, 256, 64, dtype=torch.float16))
    with compile_for(architecture) as kernels:
        norm_and_rotate_backward(norm_and_rotate(x, weight, 1e-6, rotary), x, weight, 1e-6, rotary, x)
    assert [spilled_bytes(kernel) for kernel in kernels] == [0, 0, 0]


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_experts_kernels_compile_without_spills(architecture):
    fp8, weights = architecture > 80, torch.empty(256, 8)
    route = plan_route(torch.arange(8).repeat(256, 1), 8)
    x, rows = (torch.empty(height, 1024, dtype=torch.bfloat16) for height in (256, len(route.sources)))
    stack = torch.empty(8, 1024, 1024, dtype=torch.bfloat16)
    with compile_for(architecture) as kernels:
        gather_tokens(x, route, Form.ROWS if fp8 else Form.PLAIN)
        if fp8:
            gather_tokens(x, route, Form.ROWS | Form.COLUMNS, weights)
            gather_tokens(x, route, Form.COLUMNS | Form.SQUARE)
        combine_rows(rows, route, weights)
        gates, dots = operand(len(rows), 2048) if fp8 else torch.cat([rows, rows], 1), torch.empty(len(rows))
        for wanted in (Form.ROWS, Form.ROWS | Form.COLUMNS) if fp8 else (Form.PLAIN,):
            swiglu_backward(rows, gates, wanted, Form.NONE, dots)
        grouped_product(rows, stack, route.offsets, rows)
        grouped_product(rows.T, rows.T, route.offsets, stack, accumulate=True)
    assert [spilled_bytes(kernel) for kernel in kernels] == [0] * (9 if fp8 else 6)
    assert not any(map(shuffles_stack_pointer, kernels))
