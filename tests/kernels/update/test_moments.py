import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments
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


SHAPE = (37, 41)  # The last block is short, and the last program has blocks to spare.


def values(device):
    first, second = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    return first, second.square() + 0.1


def test_recoding_agrees_with_torch_and_leaves_the_neighbours_alone(device):
    stack, expected = Moments.zeros((3, *SHAPE), "8bit", device), Moments.zeros(SHAPE, "8bit", device)
    store_moments(stack[1], *values(device), torch.ones((), device=device))
    expected.store(*values(device))
    assert torch.equal(stack[1].second, expected.second) and torch.equal(stack[1].headers, expected.headers)
    torch.testing.assert_close(stack[1].scales, expected.scales)
    # A GPU's quick division can tip a value that lies halfway between two codes.
    assert (stack[1].first.int() - expected.first.int()).abs().sum() <= 2
    assert not any(part[::2].any() for part in stack.tensors().values())
    torch.testing.assert_close(load_moments(stack[1]), stack[1].to_float())


@pytest.mark.parametrize("storage", ["8bit", torch.bfloat16])
def test_a_skipped_step_stores_nothing(storage, device):
    moments = Moments.zeros(SHAPE, storage, device)
    store_moments(moments, *values(device), torch.full((), torch.nan, device=device))
    assert not any(part.any() for part in moments.tensors().values())
