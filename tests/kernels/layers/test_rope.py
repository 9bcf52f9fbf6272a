import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.dispatch import Tier, tier
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.layers.rope import Rotary, ends_product, rope_backward, rope_in_place, rope_of_product
from galore_fp8.ops.operands import product
from tests.support.accuracy import randn
from tests.support.forms import EVERY_FORM, assert_forms
from tests.support.offline import compile_for, shuffles_stack_pointer, spilled_bytes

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


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(
    ("sequences", "depth", "turned", "width"),
    [(1, 128, 256, 384), (31, 200, 896, 1280), (181, 512, 1152, 1664)],
)
def test_as_the_end_of_the_gemm_it_gives_the_same_bits(head_size, sequences, depth, turned, width):
    if tier(torch.device("cuda")) < Tier.HOPPER:
        pytest.skip("needs Hopper")
    angles = 3 * randn(LENGTH, head_size // 2, device="cuda")
    rotary = Rotary(angles.cos().half(), angles.sin().half())
    x = quantize(randn(sequences * LENGTH, depth, device="cuda"))
    weights = quantize(randn(width, depth, seed=1, device="cuda"), SQUARE_BLOCK)
    assert ends_product(x, width, rotary)
    found, expected = rope_of_product(x, weights, rotary, turned), product(x, weights, torch.bfloat16)
    rope_in_place(expected[:, :128], expected[:, 128:turned], rotary)
    assert torch.equal(found, expected)
    exact = dequantize(x).double() @ dequantize(weights).double().T
    exact[:, :turned] = exact_rotation(exact[:, :turned].contiguous(), angles)
    assert (found - exact).norm() <= 0.004 * exact.norm()


@pytest.mark.parametrize("head_size", [64, 128])
def test_that_gemm_compiles_without_spills(head_size):
    x, weights = (
        Quantized.empty((8192, 4096), ROW_BLOCK, "cpu"),
        Quantized.empty((6144, 4096), SQUARE_BLOCK, "cpu"),
    )
    rotary = Rotary(*torch.empty(2, 2048, head_size // 2, dtype=torch.float16))
    with compile_for(90) as kernels:
        assert ends_product(x, 6144, rotary) and not ends_product(x.narrow(0, 0, 16), 384, rotary)
        assert not ends_product(x, 6144, Rotary(*torch.empty(2, 2048, 40)))
        rope_of_product(x, weights, rotary, 5120)
    (kernel,) = kernels
    assert not spilled_bytes(kernel) and not shuffles_stack_pointer(kernel)
