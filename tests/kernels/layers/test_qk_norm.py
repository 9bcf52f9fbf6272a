import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.layers import qk_norm
from galore_fp8.kernels.layers.qk_norm import norm_and_rotate, norm_and_rotate_backward
from galore_fp8.kernels.layers.rope import Rotary
from tests.kernels.layers.test_rope import LENGTH, exact_rotation
from tests.support.accuracy import randn
from tests.support.forms import assert_forms


@pytest.mark.parametrize(
    ("size", "heads", "dtype"), [(128, 2, torch.bfloat16), (80, 3, torch.float32), (6, 1, torch.float32)]
)
def test_both_passes_match_fp64(device, size, heads, dtype, monkeypatch):
    monkeypatch.setattr(qk_norm, "multiprocessors", lambda device: 1)  # so that a program takes several tiles
    angles, weight = (
        3 * randn(LENGTH, size // 2, device=device),
        randn(size, seed=1, device=device, dtype=dtype),
    )
    rotary, columns = Rotary(angles.cos(), angles.sin()), slice(128, 128 + heads * size)
    x = randn(2 * LENGTH, 512, seed=2, device=device, dtype=dtype)[:, columns]
    x[3] = 0
    grad, joined = randn(*x.shape, seed=3, device=device, dtype=dtype), x.new_zeros(len(x), 640)

    y = norm_and_rotate(x, weight, 0.1, rotary)
    grad_weight = norm_and_rotate_backward(grad, x, weight, 0.1, rotary, joined[:, columns])

    leaves = [each.double().requires_grad_() for each in (x, weight)]
    exact = exact_rotation(
        F.rms_norm(leaves[0].reshape(-1, size), (size,), leaves[1], 0.1).view(x.shape), angles
    )
    exact_x, exact_weight = torch.autograd.grad(exact, leaves, grad.double())
    assert_forms(Forms(y), Form.PLAIN, exact)
    assert_forms(Forms(joined), Form.PLAIN, F.pad(exact_x, (128, 640 - columns.stop)))
    assert_forms(Forms(grad_weight[None]), Form.PLAIN, exact_weight[None])
