import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.layers.swiglu import fuses_with_product, swiglu, swiglu_backward, swiglu_of_product
from galore_fp8.ops.operands import product
from tests.support.accuracy import randn
from tests.support.forms import EVERY_FORM, assert_forms
from tests.support.offline import compile_for, shuffles_stack_pointer, spilled_bytes


def exact_inner(gate_up):
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("height", "dtype", "wanted", "inner_wanted"),
    [
        (133, torch.bfloat16, Form.ROWS | Form.COLUMNS, Form.COLUMNS),
        (1, torch.bfloat16, Form.ROWS, Form.NONE),
        (70, torch.float32, Form.PLAIN, Form.PLAIN),
        (128, torch.float32, EVERY_FORM, Form.NONE),
        (133, torch.bfloat16, EVERY_FORM, Form.COLUMNS),
        (133, torch.bfloat16, Form.ROWS | Form.COLUMNS, Form.COLUMNS | Form.SQUARE),
    ],
)
def test_both_passes_match_fp64(device, height, dtype, wanted, inner_wanted):
    gate_up = 3 * randn(height, 512, device=device, dtype=dtype)
    grad_inner = randn(height, 256, seed=1, device=device, dtype=dtype) * 1e-20
    in_fp8 = Form.ROWS in wanted
    inner, kept = swiglu(gate_up, wanted, in_fp8)
    assert_forms(inner, wanted, exact_inner(gate_up.double()))
    if in_fp8:
        assert_forms(Forms(rows=kept), Form.ROWS, gate_up.double())

    seen = (dequantize(kept) if in_fp8 else kept).double().requires_grad_()
    exact_inner(seen).backward(grad_inner.double())
    grad, recomputed = swiglu_backward(grad_inner, kept, wanted, inner_wanted)
    assert_forms(grad, wanted, seen.grad)
    assert_forms(recomputed, inner_wanted, exact_inner(seen))


@pytest.mark.gpu
@pytest.mark.parametrize(("height", "depth", "width"), [(1, 128, 128), (333, 200, 384), (4100, 512, 1408)])
@pytest.mark.parametrize("spoilt", [False, True])
def test_as_the_end_of_the_gemm_it_gives_the_same_bits(height, depth, width, spoilt):
    if tier(torch.device("cuda")) < Tier.HOPPER:
        pytest.skip("needs Hopper")
    x, weights = randn(height, depth, device="cuda"), randn(2 * width, depth, seed=1, device="cuda") / 5
    x[-1] *= 1e38 if spoilt else 0
    x, weights = quantize(x), quantize(weights, SQUARE_BLOCK)
    inner, kept = swiglu_of_product(x, weights)
    expected_inner, expected_kept = swiglu(product(x, weights, torch.bfloat16), Form.ROWS, True)
    for found, expected in [(inner.rows, expected_inner.rows), (kept, expected_kept)]:
        torch.testing.assert_close(dequantize(found), dequantize(expected), rtol=0, atol=0, equal_nan=True)
    if not spoilt:
        exact = dequantize(x).double() @ dequantize(weights).double().T
        assert (dequantize(inner.rows) - exact_inner(exact)).norm() <= 0.03 * exact_inner(exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [[1], [0, 3, 0, 1], [40, 1, 0]])
def test_so_it_does_for_a_stack_of_experts(blocks):
    if tier(torch.device("cuda")) < Tier.HOPPER:
        pytest.skip("needs Hopper")
    offsets, used = 128 * torch.tensor([0, *blocks], device="cuda").cumsum(0).int(), 128 * sum(blocks)
    x = quantize(randn(used + 256, 200, device="cuda"))
    weights = quantize(randn(len(blocks), 1024, 200, seed=1, device="cuda") / 5, SQUARE_BLOCK)
    inner, kept = swiglu_of_product(x, weights, offsets)
    expected_inner, expected_kept = swiglu(
        product(x, weights, torch.bfloat16, groups=offsets), Form.ROWS, True
    )
    for found, expected in [(inner.rows, expected_inner.rows), (kept, expected_kept)]:
        assert torch.equal(dequantize(found)[:used], dequantize(expected)[:used])


@pytest.mark.parametrize("experts", [1, 8])
def test_that_gemm_compiles_without_spills(experts):
    stack, offsets = ((experts,), torch.arange(9, dtype=torch.int32) * 1024) if experts > 1 else ((), None)
    x, weights = (
        Quantized.empty((8192, 4096), ROW_BLOCK, "cpu"),
        Quantized.empty((*stack, 8192, 4096), SQUARE_BLOCK, "cpu"),
    )
    with compile_for(90) as kernels:
        assert fuses_with_product(x, 22016, experts) and not fuses_with_product(
            x.narrow(0, 0, 16), 256, experts
        )
        swiglu_of_product(x, weights, offsets)
    (kernel,) = kernels
    assert not spilled_bytes(kernel) and not shuffles_stack_pointer(kernel)


def test_saturated_gates_stay_finite_and_a_non_finite_one_shows(device):
    gate_up = randn(4, 256, device=device)
    gate_up[0, :2] = torch.tensor([1e4, -1e4])
    gate_up[1, 5], gate_up[2, 200] = torch.nan, torch.inf
    inner, kept = swiglu(gate_up, Form.ROWS, True)
    grad, _ = swiglu_backward(randn(4, 128, device=device), kept, Form.ROWS, Form.NONE)
    for result in (inner, grad):
        assert dequantize(result.rows).isfinite().all(1).tolist() == [True, False, False, True]
