import pytest
import torch

from galore_fp8.kernels.update.normalize import line_norms, rescale
from tests.support.accuracy import randn, relative_error

SHAPES = [(2, 64, 256), (3, 37, 131), (1, 1, 5), (2, 5, 1)]


def sliced(shape, device, dtype=torch.bfloat16):
    """A stack, and the wider one that it lies in."""
    count, rows, columns = shape
    whole = randn(count, rows + 16, columns + 16, device=device, dtype=dtype)
    return whole[:, 16:, 16:], whole


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dim", [1, 2])
def test_norms(device, shape, dim):
    stack, _ = sliced(shape, device)
    weights = randn(shape[0], shape[dim], seed=1, device=device)
    assert relative_error(line_norms(stack, dim), stack.double().norm(dim=dim)) < 1e-6
    weighted = stack.double() * weights.unsqueeze(3 - dim)
    assert relative_error(line_norms(stack, dim, weights), weighted.norm(dim=dim)) < 1e-6


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_scaling_in_place_touches_only_the_slice(device, shape, dtype, bound):
    stack, whole = sliced(shape, device, dtype)
    down, across = (randn(shape[0], shape[dim], seed=dim, device=device) for dim in (1, 2))
    before, expected = whole.clone(), stack.double() * down[:, :, None] * across[:, None, :]
    rescale(stack, stack, down, across)
    assert relative_error(stack, expected) < bound
    before[:, 16:, 16:] = stack
    assert torch.equal(whole, before)


def test_without_scales_it_casts(device):
    out, _ = sliced(SHAPES[1], device)
    source = randn(*out.shape, seed=1, device=device, dtype=torch.float16)
    rescale(source, out)
    assert torch.equal(out, source.bfloat16())


def test_layouts_that_the_kernels_would_misread_are_refused():
    stack = torch.ones(2, 3, 4)
    with pytest.raises(ValueError, match="contiguous rows"):
        line_norms(stack.mT, 1)
    with pytest.raises(ValueError, match=r"float32 \[2, 3\]"):
        rescale(stack, stack, torch.ones(2, 4))
