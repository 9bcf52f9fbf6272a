import pytest
import torch

from galore_fp8.kernels.update.normalize import unit_nesterov
from tests.support.accuracy import randn, relative_error


def operands(device, rows=37, columns=131, dtype=torch.bfloat16):
    grad = randn(2, rows + 16, columns + 16, device=device, dtype=dtype)[:, :rows, :columns]
    grad[1] *= 100
    return grad, randn(2, rows, columns, seed=1, device=device, dtype=dtype)


@pytest.mark.parametrize("shape", [(64, 256), (37, 131), (1, 1)])
@pytest.mark.parametrize(
    ("stored", "result", "gain"), [(torch.bfloat16, torch.float16, 0.5), (torch.float32, torch.float32, None)]
)
def test_against_fp64(device, shape, stored, result, gain):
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
