"""Weights in 8 bits: what is stored, and the operands made of it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.fp8.coded import CodedMatrix, decode, decode_into
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK, dequantize
from tests.support.accuracy import randn, relative_error
from tests.support.codes import coded, exact, spacing

SHAPES = [(256, 256), (130, 201), (3, 16)]


@given(st.integers(1, 5), st.integers(1, 300), st.integers(-50, 50))
def test_a_value_is_stored_to_half_a_code_of_its_own_block(rows, columns, exponent):
    values = randn(rows, columns, seed=columns) * 2.0**exponent
    values[0, 0] *= 1000
    before, stored = values.clone(), coded(values)
    peaks = F.pad(values, (0, -columns % 128)).unflatten(1, (-1, 128)).abs().amax(2)
    torch.testing.assert_close(stored.scales, peaks / 120, rtol=1e-6, atol=0)
    assert ((exact(stored) - values).abs() <= 0.5001 * spacing(stored)).all()
    assert torch.equal(values, before)


@pytest.mark.parametrize("shape", [*SHAPES, (2, 20, 140)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_rounds_once(device, shape, dtype):
    stored = coded(randn(*shape, device=device))
    assert torch.equal(decode(stored, dtype), exact(stored).float().to(dtype))


@pytest.mark.parametrize("wanted", [Form.ROWS, Form.COLUMNS, Form.ROWS | Form.COLUMNS])
@pytest.mark.parametrize("shape", SHAPES)
def test_operands_are_the_values_in_e4m3_with_zeros_past_the_edges(device, shape, wanted):
    stored = coded(randn(*shape, device=device) * randn(shape[0], 1, seed=1, device=device))
    expected = F.pad(exact(stored), (0, -shape[1] % 128, 0, -shape[0] % 128))
    out = Forms.empty(expected.shape, wanted, stored.codes, SQUARE_BLOCK)
    decode_into(stored, out)
    for form, values in ((out.rows, expected), (out.columns, expected.T)):
        if form is not None:
            peaks = values.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3))
            torch.testing.assert_close(form.scale.double(), peaks / 448, rtol=1e-6, atol=0)
            # Half of E4M3's spacing, or of its subnormals'.
            limit = 2**-4 * values.abs() + (values != 0) * 2**-10 * form.scale.max()
            assert ((dequantize(form) - values).abs() <= limit).all()


def test_storage_adds_little_to_the_error_of_an_operand():
    values = randn(256, 256)
    through_codes, direct = (Forms.empty(values.shape, Form.ROWS, values, SQUARE_BLOCK) for _ in range(2))
    decode_into(coded(values), through_codes)
    direct.fill_reference(values)
    ours, theirs = (relative_error(dequantize(form.rows), values) for form in (through_codes, direct))
    assert ours < 1.05 * theirs


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_block_alone(device, bad):
    values = randn(4, 256, device=device)
    values[1, 130], values[2] = bad, 0
    stored = coded(values)
    decoded = decode(stored, torch.float32)
    assert decoded[1, 128:].isnan().all() and decoded.isnan().sum() == 128
    assert not decoded[2].any()
    out = Forms.empty(values.shape, Form.ROWS, values, SQUARE_BLOCK)
    decode_into(stored, out)
    assert not dequantize(out.rows)[1, 128:].isfinite().any()


def test_zeros_are_zero(device):
    assert not decode(CodedMatrix.zeros((5, 130), device), torch.bfloat16).any()
