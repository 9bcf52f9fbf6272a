import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import forms_of, quantize, quantize_groups, widen
from galore_fp8.kernels.fp8.quantized import Quantized, dequantize
from galore_fp8.kernels.gemm.grouped import group_blocks
from tests.support.accuracy import relative_error
from tests.support.blockwise import (
    ROWS,
    SQUARES,
    captured,
    compiled,
    exact,
    operand,
    quantized,
    spread,
    uneven,
)

both_blocks = pytest.mark.parametrize("block", [ROWS, SQUARES], ids=["1x128", "128x128"])
SHAPE = (144, 272)  # off the blocks; shared, since each kind of shape compiles anew on a GPU


def block_maxima(x, block):
    rows = x.double().abs().split(block[0], -2)
    return torch.stack([torch.stack([t.amax((-2, -1)) for t in r.split(128, -1)], -1) for r in rows], -2)


def assert_rounded(q, x):
    """Each value is the nearest E4M3: half a step off at most, which is 2⁻⁴ of its power of two."""
    scale = spread(q.scale.double(), q.block, *x.shape[-2:])
    scaled = x.double() / scale
    half_step = 2 ** (scaled.abs().clamp(min=2**-6).log2().floor() - 4)
    assert ((q.data.float() - scaled).abs() <= half_step * (1 + 1e-5)).all()


def assert_quantizes(q, x, block):
    assert (q.data.dtype, q.scale.dtype, q.shape, q.block) == (
        torch.float8_e4m3fn,
        torch.float32,
        x.shape,
        block,
    )
    torch.testing.assert_close(q.scale.double(), block_maxima(x, block) / 448, rtol=2**-23, atol=2**-126)
    assert_rounded(q, x)


def assert_same_bits(q, other):
    assert torch.equal(q.data.view(torch.uint8), other.data.view(torch.uint8))
    assert torch.equal(q.scale, other.scale)


@both_blocks
@pytest.mark.parametrize("shape", [(1, 128), (107, 83), (3, 1376), (2, 5461), (3, *SHAPE), (2, 2, 3, 130)])
def test_any_shape(device, block, shape):
    x = uneven(*shape, device=device).bfloat16()
    q = quantize(x, block)
    assert_quantizes(q, x, block)
    assert_same_bits(q, quantized(x, block))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_any_dtype(device, dtype):
    x = uneven(*SHAPE, device=device).to(dtype)
    assert_quantizes(quantize(x), x, ROWS)


@both_blocks
@pytest.mark.parametrize("shape", [(0, 256), (5, 0), (0, 4, 128)])
def test_empty(device, block, shape):
    assert dequantize(quantize(torch.empty(shape, device=device), block)).shape == shape


@both_blocks
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1:, 3:], lambda x: x[::2, ::3]])
def test_any_strides(device, block, view):
    x = view(uneven(*SHAPE, device=device).bfloat16())
    assert_quantizes(quantize(x, block), x, block)


@both_blocks
def test_zeros_stay_exact_with_finite_scales(device, block):
    x = uneven(*SHAPE, device=device)
    x[:128, 128:256] = x[130] = 0
    for values in (x, torch.zeros_like(x)):
        q = quantize(values, block)
        assert q.scale.isfinite().all() and (q.scale > 0).all()
        assert (dequantize(q)[values == 0] == 0).all()


@both_blocks
@pytest.mark.parametrize("size", [1e-30, 1e-20, 1e30])
def test_error_does_not_depend_on_size(device, block, size):
    x = uneven(*SHAPE, device=device)
    at_one = relative_error(dequantize(quantize(x, block)), x)
    assert at_one < 2**-5
    assert relative_error(dequantize(quantize(x * size, block)), x * size) == pytest.approx(at_one, rel=1e-3)


@both_blocks
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_shows_and_does_not_spread(device, block, value):
    x = uneven(*SHAPE, device=device)
    x[5, 200] = 0
    clean = dequantize(quantize(x, block))
    x[5, 200], clean[5, 200] = value, torch.nan
    torch.testing.assert_close(dequantize(quantize(x, block)), clean, rtol=0, atol=0, equal_nan=True)


@both_blocks
def test_power_of_two_scales_are_the_least_that_fit(device, block):
    x = uneven(*SHAPE, device=device)
    x[:128, :128] = 448 / 8
    q = quantize(x, block, power_of_two=True)
    assert (q.scale.frexp().mantissa == 0.5).all()
    headroom = q.scale.double() * 448 / block_maxima(x, block)
    assert ((headroom >= 1) & (headroom < 2)).all()
    assert_rounded(q, x)


@both_blocks
@pytest.mark.parametrize("shape", [SHAPE, (107, 83), (2, *SHAPE), (256, 384)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_both_forms_from_one_pass(device, block, shape, dtype):
    x = uneven(*shape, device=device).to(dtype)
    forms = forms_of(x, Form.ROWS | Form.COLUMNS, block)
    assert_quantizes(forms.rows, x, block)
    assert_quantizes(forms.columns, x.mT, block)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_transposed_form_may_have_square_blocks_of_its_own(device, dtype):
    x = uneven(*SHAPE, device=device).to(dtype)
    forms = forms_of(x, Form.ROWS | Form.COLUMNS | Form.SQUARE)
    assert_quantizes(forms.rows, x, ROWS)
    assert_quantizes(forms.columns, x.T, (128, 128))


def test_the_transposed_form_alone(device):
    x = uneven(*SHAPE, device=device).bfloat16()
    forms = forms_of(x, Form.COLUMNS | Form.PLAIN)
    assert forms.rows is None and forms.plain is x
    assert_quantizes(forms.columns, x.T, ROWS)


def test_groups_share_no_scale(device):
    x = uneven(*SHAPE, device=device).bfloat16()
    spans, block_offsets = group_blocks(torch.tensor([2, 3, 3, 140], device=device), len(x))
    assert block_offsets.tolist() == [0, 1, 1, 3]
    forms = quantize_groups(x, spans, Form.ROWS | Form.COLUMNS)
    assert_quantizes(Quantized(forms.rows.data[2:140], forms.rows.scale[2:140], ROWS), x[2:140], ROWS)
    padded = x.new_zeros(len(spans) * 128, x.shape[1])
    padded[:1], padded[128 : 128 + 137] = x[2:3], x[3:140]
    assert_quantizes(forms.columns, padded.T, ROWS)


@given(st.integers(1, 140), st.integers(1, 300), st.sampled_from([ROWS, SQUARES]), st.integers(-90, 90))
def test_a_power_of_two_changes_only_the_scales(device, height, width, block, exponent):
    x = uneven(height, width, seed=width, device=device)
    q, scaled = quantize(x, block), quantize(x * 2.0**exponent, block)
    assert_quantizes(q, x, block)
    assert_same_bits(scaled, Quantized(q.data, q.scale * 2.0**exponent, block))
    torch.testing.assert_close(dequantize(q), exact(q).float(), rtol=0, atol=0)


@both_blocks
def test_compiled(real_device, block):
    x = uneven(*SHAPE, device=real_device)
    assert_same_bits(compiled(lambda x: quantize(x, block), real_device)(x), quantize(x, block))


@pytest.mark.gpu
def test_a_graph_replays_on_new_values():
    x = uneven(*SHAPE, device="cuda")
    graph, q = captured(lambda: quantize(x))
    x.copy_(uneven(*SHAPE, seed=1, device="cuda"))
    graph.replay()
    assert_quantizes(q, x, ROWS)


@pytest.mark.gpu
@both_blocks
def test_more_than_2_31_elements(block):
    x = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-256:] = uneven(256, 4096, device="cuda")
    forms = forms_of(x, Form.ROWS | Form.COLUMNS, block)
    assert_same_bits(forms.rows.narrow(0, len(x) - 256, 256), quantized(x[-256:], block))
    assert_same_bits(forms.columns.narrow(1, len(x) - 256, 256), quantized(x[-256:].T, block))


@pytest.mark.parametrize(
    ("x", "block", "message"),
    [
        (torch.ones(4, 128), (1, 64), "block must be"),
        (torch.ones(128), ROWS, r"matrix or stack, not torch.float32 \[128\]"),
        (torch.ones(4, 128, dtype=torch.int32), ROWS, "floating-point"),
    ],
)
def test_bad_input(x, block, message):
    with pytest.raises(ValueError, match=message):
        quantize(x, block)


HEIGHT = 144  # off the blocks


def scalars(values, device):
    return [torch.tensor(value, dtype=torch.int32, device=device) for value in values]


def assert_widens(result, projected, x, starts, width):
    """Against the product with [Q; I] that it stands for, in fp64."""
    identity = torch.eye(x.shape[1], dtype=torch.float64, device=projected.device)
    parts = []
    for low_rank, start in zip(projected.double().chunk(len(starts), 1), starts, strict=True):
        parts += [low_rank, exact(x) @ identity.roll(-start, 0)[:width].T]
    expected = torch.cat(parts, 1).T
    maxima = block_maxima(expected, result.block)
    torch.testing.assert_close(result.scale.double(), maxima / 448, rtol=2**-22, atol=0)
    least = spread(result.scale.double(), result.block, *expected.shape) * 2**-6
    assert ((exact(result) - expected).abs() <= 2**-4 * expected.abs().maximum(least) * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("starts", "rank", "width", "dtype"),
    [
        ([128], 128, 128, torch.bfloat16),
        ([256], 128, 256, torch.float32),
        ([0, 256, 128], 256, 256, torch.bfloat16),
    ],
)
@both_blocks
def test_each_projection_gets_its_own_stripe(device, starts, rank, width, dtype, block):
    x, wanted = (
        operand(HEIGHT, 384, device=device),
        Form.COLUMNS | Form.SQUARE if block == SQUARES else Form.COLUMNS,
    )
    projected = uneven(HEIGHT, len(starts) * rank, seed=1, device=device).to(dtype)
    result = widen(projected, x, scalars(starts, device), width, wanted)
    assert result.block == block
    assert_widens(result, projected, x, starts, width)


def test_a_widened_x_may_be_part_of_a_wider_matrix(device):
    x = operand(HEIGHT, 640, device=device).narrow(1, 128, 384)
    projected = uneven(HEIGHT, 128, seed=1, device=device).bfloat16()
    assert_widens(widen(projected, x, scalars([256], device), 256, Form.COLUMNS), projected, x, [256], 256)


def test_widened_values_that_are_not_finite_show_and_do_not_spread(device):
    x, projected = operand(HEIGHT, 384, device=device), uneven(HEIGHT, 128, device=device).bfloat16()
    projected[3, 5], x.data.view(torch.uint8)[140, 130] = torch.inf, 0x7F
    result = dequantize(widen(projected, x, scalars([128], device), 128, Form.COLUMNS))
    assert result.isnan().nonzero().tolist() == [[5, 3], [130, 140]]


def test_widening_no_rows(device):
    x, projected = operand(0, 128, device=device), torch.empty(0, 128, device=device)
    assert widen(projected, x, scalars([0], device), 128, Form.COLUMNS).shape == (256, 0)


@pytest.mark.gpu
def test_a_graph_reads_the_start_anew():
    x, projected = operand(HEIGHT, 384, device="cuda"), uneven(HEIGHT, 128, device="cuda").bfloat16()
    starts = scalars([0], "cuda")
    graph, result = captured(lambda: widen(projected, x, starts, 128, Form.COLUMNS))
    starts[0].fill_(256)
    graph.replay()
    assert_widens(result, projected, x, [256], 128)
