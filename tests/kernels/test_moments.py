import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.update.moments import Moments
from tests.support.accuracy import randn


@given(st.lists(st.integers(1, 19), max_size=4), st.integers(-15, 15), st.floats(0, 1))
def test_8bit_round_trip_at_any_scale(shape, exponent, spread):
    root = 10.0**exponent * (spread * randn(*shape)).exp()
    first, second = root * randn(*shape, seed=1).clamp(-3, 3), root * root
    moments = Moments.zeros(shape, "8bit", "cpu")
    moments.store(first, second)
    stored_first, stored_second = moments.to_float()
    assert ((stored_second - second).abs() <= second / 16).all()
    assert ((stored_first - first).abs() <= root * 3.1 / 254 * 1.04).all()


def test_8bit_zeros_are_exact_and_tiny_values_stay_above_zero():
    second = torch.tensor([0.0, 1e-30, 1.0, 1e6])
    moments = Moments.zeros((4,), "8bit", "cpu")
    assert not any(part.any() for part in moments.to_float())
    moments.store(second.sqrt(), second)
    first, stored = moments.to_float()
    assert first[0] == stored[0] == 0
    assert stored[1] >= second[1]
    assert (first[1:] / stored[1:].sqrt()).max() <= 1.05


@pytest.mark.parametrize("storage", [torch.float32, torch.bfloat16, "8bit"])
def test_a_matrix_of_a_stack_is_a_view_that_shares_no_block(storage):
    stack, alone = Moments.zeros((3, 7, 43), storage, "cpu"), Moments.zeros((7, 43), storage, "cpu")
    first = randn(7, 43)
    for moments in (stack[1], alone):
        moments.store(first, first.square())
    for whole, own in zip(stack.to_float(), alone.to_float(), strict=True):
        assert torch.equal(whole[1], own)
        assert not whole[::2].any()


def test_8bit_takes_about_a_byte_a_moment():
    parts = Moments.zeros((512, 512), "8bit", "cpu").tensors().values()
    assert sum(part.nbytes for part in parts) < 2.04 * 512 * 512


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="4bit"):
        Moments.zeros((4,), "4bit", "cpu")
    with pytest.raises(ValueError, match="only a stack"):
        Moments.zeros((4, 4), "8bit", "cpu")[0]
    with pytest.raises(ValueError, match="cannot store"):
        Moments.zeros((4,), "8bit", "cpu").store(torch.ones(3), torch.ones(3))
