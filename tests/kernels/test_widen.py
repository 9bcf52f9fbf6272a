import pytest
import torch

from galore_fp8.kernels.fp8.quantize import widen
from galore_fp8.kernels.fp8.quantized import dequantize
from tests.support.blockwise import ROWS, captured, exact, operand, spread, uneven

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
    maxima = torch.stack([block.abs().amax(1) for block in expected.split(128, 1)], 1)
    torch.testing.assert_close(result.scale.double(), maxima / 448, rtol=2**-22, atol=0)
    least = spread(result.scale.double(), ROWS, *expected.shape) * 2**-6
    assert ((exact(result) - expected).abs() <= 2**-4 * expected.abs().maximum(least) * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("starts", "rank", "width", "dtype"),
    [
        ([128], 128, 128, torch.bfloat16),
        ([256], 128, 256, torch.float32),
        ([0, 256, 128], 256, 256, torch.bfloat16),
    ],
)
def test_each_projection_gets_its_own_stripe(device, starts, rank, width, dtype):
    x = operand(HEIGHT, 384, device=device)
    projected = uneven(HEIGHT, len(starts) * rank, seed=1, device=device).to(dtype)
    assert_widens(widen(projected, x, scalars(starts, device), width), projected, x, starts, width)


def test_x_may_be_part_of_a_wider_matrix(device):
    x = operand(HEIGHT, 640, device=device).narrow(1, 128, 384)
    projected = uneven(HEIGHT, 128, seed=1, device=device).bfloat16()
    assert_widens(widen(projected, x, scalars([256], device), 256), projected, x, [256], 256)


def test_values_that_are_not_finite_show_and_do_not_spread(device):
    x, projected = operand(HEIGHT, 384, device=device), uneven(HEIGHT, 128, device=device).bfloat16()
    projected[3, 5], x.data.view(torch.uint8)[140, 130] = torch.inf, 0x7F
    result = dequantize(widen(projected, x, scalars([128], device), 128))
    assert result.isnan().nonzero().tolist() == [[5, 3], [130, 140]]


def test_no_rows(device):
    x, projected = operand(0, 128, device=device), torch.empty(0, 128, device=device)
    assert widen(projected, x, scalars([0], device), 128).shape == (256, 0)


@pytest.mark.gpu
def test_a_graph_reads_the_start_anew():
    x, projected = operand(HEIGHT, 384, device="cuda"), uneven(HEIGHT, 128, device="cuda").bfloat16()
    starts = scalars([0], "cuda")
    graph, result = captured(lambda: widen(projected, x, starts, 128))
    starts[0].fill_(256)
    graph.replay()
    assert_widens(result, projected, x, [256], 128)
