import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantized import dequantize
from galore_fp8.kernels.layers.norm import add_rms_norm, rms_norm_backward
from tests.support.accuracy import randn, relative_error
from tests.support.forms import EVERY_FORM, assert_forms


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted", "adds"),
    [
        ((133, 200), torch.float32, EVERY_FORM, True),
        ((37, 576), torch.bfloat16, Form.ROWS | Form.COLUMNS, True),
        ((137, 200), torch.bfloat16, Form.ROWS | Form.COLUMNS | Form.SQUARE, True),
        ((3, 4096), torch.bfloat16, Form.ROWS, False),
        ((1, 24), torch.float32, Form.PLAIN, False),
    ],
)
def test_both_passes_match_fp64(device, shape, dtype, wanted, adds):
    hidden, pending, grad_y, grad_stream = (
        randn(*shape, seed=i, device=device, dtype=dtype) for i in range(4)
    )
    weight = 1 + 0.3 * randn(shape[1], device=device, dtype=dtype)
    total, inverse_rms, y = add_rms_norm(hidden, pending if adds else None, weight, 1e-5, wanted, dtype)
    assert torch.equal(total, hidden + pending if adds else hidden)

    x64, weight64 = total.double().requires_grad_(), weight.double().requires_grad_()
    exact = F.rms_norm(x64, shape[1:], weight64, 1e-5)
    assert_forms(y, wanted, exact)

    exact.backward(grad_y.double())
    exact_grad = x64.grad + grad_stream if adds else x64.grad
    grad_x, grad_weight, forms = rms_norm_backward(
        grad_y, grad_stream if adds else None, total, inverse_rms, weight, wanted
    )
    assert_forms(forms, wanted, exact_grad)
    for value, expected in ((grad_x, exact_grad), (grad_weight, weight64.grad)):
        assert relative_error(value, expected) < max(torch.finfo(dtype).eps / 2, 1e-6)


def test_a_zero_row_stays_zero_and_an_infinite_one_shows(device):
    hidden = randn(3, 200, device=device)
    hidden[0], hidden[1, 7] = 0, torch.inf
    _, _, y = add_rms_norm(hidden, None, torch.ones(200, device=device), 1e-5, Form.ROWS, torch.float32)
    values = y.rows.data.float() * y.rows.scale[:, :1]
    assert not values[0].any()
    assert values.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("blocks", [Form.NONE, Form.SQUARE])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_an_infinite_input_or_weight_shows_in_the_transpose(device, blocks, spoiled):
    hidden, weight = inputs = randn(3, 200, device=device), torch.ones(200, device=device)
    inputs[spoiled][..., 7] = torch.inf
    _, _, y = add_rms_norm(hidden, None, weight, 1e-5, Form.COLUMNS | blocks, torch.float32)
    assert not dequantize(y.columns)[7].isfinite().any()
