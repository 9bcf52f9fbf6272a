import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.layers.cross_entropy import cross_entropy_in_fp8, cross_entropy_in_place
from tests.support.accuracy import randn
from tests.support.forms import assert_forms


@pytest.mark.parametrize(("vocabulary", "dtype"), [(257, torch.float32), (50_257, torch.bfloat16)])
def test_loss_and_gradient_match_fp64(device, vocabulary, dtype):
    logits = 4 * randn(5, vocabulary, device=device, dtype=dtype)
    logits[1] += 30
    targets = torch.tensor([0, 3, -100, vocabulary - 1, 200], device=device)
    exact_logits = logits.double().requires_grad_()
    exact = F.cross_entropy(exact_logits, targets, reduction="none")
    exact.sum().backward()

    losses = torch.full((5,), torch.nan, device=device)
    cross_entropy_in_place(logits, targets, losses, with_gradient=False)
    assert torch.equal(logits.double(), exact_logits)
    cross_entropy_in_place(logits, targets, losses, with_gradient=True)
    torch.testing.assert_close(losses.double(), exact, rtol=1e-6, atol=1e-5)
    assert_forms(Forms(logits), Form.PLAIN, exact_logits.grad)


@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype"),
    [(5, 257, torch.float32), (144, 264, torch.bfloat16), (5, 8336, torch.bfloat16)],
)
def test_loss_and_fp8_gradient_match_fp64(device, rows, vocabulary, dtype):
    logits = 4 * randn(rows, vocabulary, device=device, dtype=dtype)
    logits[1] += 30
    logits[3] -= 200  # A zero from past the edge would be far the likeliest token.
    targets = torch.tensor([0, 3, -100, vocabulary - 1, 200] * 30, device=device)[:rows]
    exact_logits = logits.double().requires_grad_()
    exact = F.cross_entropy(exact_logits, targets, reduction="none")
    exact.sum().backward()

    losses = torch.full((rows,), torch.nan, device=device)
    gradient = cross_entropy_in_fp8(logits, targets, losses)
    torch.testing.assert_close(losses.double(), exact, rtol=1e-6, atol=3e-5)
    assert_forms(gradient, Form.ROWS | Form.COLUMNS, exact_logits.grad)


def test_a_nan_logit_or_a_stray_target_gives_a_nan_loss(device):
    logits, losses = randn(4, 257, device=device), torch.zeros(4, device=device)
    logits[0, 9] = torch.nan
    cross_entropy_in_place(logits, torch.tensor([1, 257, -1, 1], device=device), losses, with_gradient=True)
    assert losses.isnan().tolist() == [True, True, True, False]
