import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantized import dequantize
from galore_fp8.kernels.layers.swiglu import swiglu, swiglu_backward
from tests.support.accuracy import randn
from tests.support.forms import EVERY_FORM, assert_forms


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


def test_saturated_gates_stay_finite_and_a_non_finite_one_shows(device):
    gate_up = randn(4, 256, device=device)
    gate_up[0, :2] = torch.tensor([1e4, -1e4])
    gate_up[1, 5], gate_up[2, 200] = torch.nan, torch.inf
    inner, kept = swiglu(gate_up, Form.ROWS, True)
    grad, _ = swiglu_backward(randn(4, 128, device=device), kept, Form.ROWS, Form.NONE)
    for result in (inner, grad):
        assert dequantize(result.rows).isfinite().all(1).tolist() == [True, False, False, True]
