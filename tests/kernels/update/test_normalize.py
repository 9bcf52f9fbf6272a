import pytest
import torch

from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.full_rank import full_rank_update
from galore_fp8.kernels.update.momentum import CodedMomentum, add_to_momentum, unit_nesterov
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


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scaled", [(), (1,), (2,), (1, 2)])
def test_the_update_at_full_rank_scales_as_it_goes(device, shape, scaled):
    stack, _ = sliced(shape, device, torch.float16)
    scales = {dim: randn(shape[0], shape[dim], seed=dim, device=device) for dim in scaled}
    weights, direction = randn(*shape, seed=3, device=device), stack.double()
    for dim, scale in scales.items():
        direction *= scale.unsqueeze(3 - dim)
    expected = (weights.double() - 0.5 * direction) * 0.75
    full_rank_update(list(weights), stack, scales.get(1), scales.get(2), step_size=0.5, decay=0.25)
    assert relative_error(weights, expected) < 1e-6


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


def operands(device, rows=37, columns=131, dtype=torch.bfloat16):
    grad = randn(2, rows + 16, columns + 16, device=device, dtype=dtype)[:, :rows, :columns]
    grad[1] *= 100
    return grad, randn(2, rows, columns, seed=1, device=device, dtype=dtype)


@pytest.mark.parametrize("shape", [(64, 256), (37, 131), (1, 1)])
@pytest.mark.parametrize(
    ("stored", "result", "gain"), [(torch.bfloat16, torch.float16, 0.5), (torch.float32, torch.float32, None)]
)
def test_nesterov_against_fp64(device, shape, stored, result, gain):
    grad, momentum = operands(device, *shape, stored)
    clipped = grad.double() * (gain or 1)
    advanced = 0.9 * momentum.double() + 0.1 * clipped
    direction = 0.9 * advanced + 0.1 * clipped
    unit = unit_nesterov(grad, momentum, result, beta=0.9, gain=gain and torch.tensor(gain, device=device))
    expected = direction / direction.norm(dim=(1, 2), keepdim=True)
    assert unit.dtype == result
    assert relative_error(unit, expected) < 4 * torch.finfo(result).eps
    assert relative_error(momentum, advanced) < torch.finfo(stored).eps


def test_a_shard_is_divided_by_the_norm_of_the_whole(device):
    unit = unit_nesterov(*operands(device), torch.float32, beta=0.9, join_norms=lambda norms: 4 * norms)
    assert unit.double().norm(dim=(1, 2)).tolist() == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize("gain", [float("nan"), float("inf")])
def test_a_skipped_step_leaves_the_momentum(device, gain):
    grad, momentum = operands(device)
    before = momentum.clone()
    unit_nesterov(grad, momentum, torch.float16, beta=0.9, gain=torch.tensor(gain, device=device))
    assert torch.equal(momentum, before)


@pytest.mark.parametrize("size", [0, 1e-23, 1e-20])
def test_a_vanishing_momentum_never_exceeds_unit_norm(device, size):
    momentum = torch.full((1, 32, 128), size, dtype=torch.float32, device=device)
    assert unit_nesterov(torch.zeros_like(momentum), momentum, torch.float32, beta=0.9).norm() <= 1


def coded_zeros(shape, across, device):
    lines = [1 if dim == across else size for dim, size in enumerate(shape)]
    return CodedMomentum(
        torch.zeros(shape, dtype=torch.int8, device=device), torch.zeros(lines, device=device), across
    )


@pytest.mark.parametrize("across", [1, 2])
def test_an_8_bit_momentum_is_within_one_code_even_beside_an_outlier(device, across):
    grad, _ = sliced((2, 37, 131), device)
    grad[:, 0, 0] = 300
    momentum = coded_zeros(grad.shape, across, device)
    for step in range(2):
        exact = momentum.to_float().double().lerp(grad.double(), 0.1)
        seeds = Seeds(step, torch.arange(2, dtype=torch.int32, device=device))
        unit = unit_nesterov(grad, momentum, torch.float32, beta=0.9, seeds=seeds)
        direction = exact.lerp(grad.double(), 0.1)
        assert relative_error(unit, direction / direction.norm(dim=(1, 2), keepdim=True)) < 1e-6
        peaks = exact.abs().amax(across, keepdim=True)
        assert relative_error(momentum.scales, peaks) < 1e-6
        errors = momentum.codes - 127 * exact.sign() * (exact.abs() / peaks).sqrt()
        assert errors.abs().max() < 1.001 and (errors * exact.sign()).mean().abs() < 0.02
    before = momentum.to_float()
    unit_nesterov(grad, momentum, torch.float32, beta=0.9, gain=torch.tensor(torch.nan, device=device))
    assert torch.equal(momentum.to_float(), before)


@pytest.mark.parametrize("across", [None, 1, 2])
def test_a_gradient_added_in_parts_fades_the_momentum_once(device, across):
    grad, momentum = operands(device, dtype=torch.float32)
    if across:
        momentum, start = coded_zeros(grad.shape, across, device), momentum
        momentum.store(start, None, None)
    read = momentum.to_float if across else momentum.clone
    for fades in (True, False):
        exact = (0.9 if fades else 1) * read().double() + 0.1 * grad.double()
        add_to_momentum(grad, momentum, beta=0.9, fades=fades)
        spacing = 2 / 127 * exact.abs().amax(across, keepdim=True) if across else 1e-6 * exact.abs().max()
        assert ((read() - exact).abs() <= spacing).all()
