import pytest
import torch

from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments

SHAPE = (37, 41)  # The last block is short, and the last program has blocks to spare.


def values(device):
    first, second = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    return first, second.square() + 0.1


def test_it_agrees_with_torch_and_leaves_the_neighbours_alone(device):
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
