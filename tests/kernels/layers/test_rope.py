import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.layers.rope import Rotary, rope_backward, rope_in_place
from tests.support.accuracy import randn
from tests.support.forms import EVERY_FORM, assert_forms

LENGTH = 45


def exact_rotation(x, angles):
    """Each pair as a complex number."""
    real, imaginary = (
        x.double().view(-1, LENGTH, x.shape[1] // angles.shape[1] // 2, 2, angles.shape[1]).unbind(3)
    )
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles.double())[:, None]
    return torch.stack([turned.real, turned.imag], 3).view(x.shape)


@pytest.mark.parametrize(
    ("head_size", "heads", "kv_heads", "dtype", "wanted"),
    [
        (128, 2, 1, torch.bfloat16, Form.ROWS | Form.COLUMNS),
        (64, 3, 3, torch.bfloat16, Form.ROWS),
        (80, 4, 2, torch.float32, EVERY_FORM),
        (128, 2, 1, torch.bfloat16, EVERY_FORM),
        (6, 1, 1, torch.float32, Form.PLAIN),
    ],
)
def test_both_passes_match_fp64(device, head_size, heads, kv_heads, dtype, wanted):
    angles = 3 * randn(LENGTH, head_size // 2, device=device)
    rotary = Rotary(angles.cos(), angles.sin())
    q_width, k_width = heads * head_size, kv_heads * head_size
    joined = randn(3 * LENGTH, 640, device=device, dtype=dtype)
    expected = joined.double()
    for part in (slice(0, q_width), slice(384, 384 + k_width)):
        expected[:, part] = exact_rotation(joined[:, part], angles)
    rope_in_place(joined[:, :q_width], joined[:, 384 : 384 + k_width], rotary)
    assert_forms(Forms(joined), Form.PLAIN, expected)

    grads = [
        randn(3 * LENGTH, n, seed=i, device=device, dtype=dtype)
        for i, n in enumerate((q_width, k_width, k_width))
    ]
    parts = exact_rotation(grads[0], -angles), exact_rotation(grads[1], -angles), grads[2].double()
    expected = torch.cat([F.pad(part, (0, -part.shape[1] % 128)) for part in parts], 1)
    assert_forms(rope_backward(grads, rotary, wanted), wanted, expected)
