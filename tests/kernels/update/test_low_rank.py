import pytest
import torch
import torch.nn.functional as F

from galore_fp8.kernels.product.kernel import IdentityBand
from galore_fp8.kernels.rounding import Seeds, round_reference
from galore_fp8.kernels.update.low_rank import low_rank_update, residual_terms
from tests.support.accuracy import randn, relative_error


def problem(count, M, N, rank, device, dtype=torch.float32, weight_dtype=torch.float32):
    weights = [randn(M, N, seed=seed, device=device, dtype=weight_dtype) for seed in range(count)]
    left = randn(count, M, rank, seed=20, device=device, dtype=dtype)
    return weights, left, randn(count, rank, N, seed=21, device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 107, 233, 83), (1, 128, 160, 16), (2, 1, 5, 1)])
def test_matches_fp64(device, dtype, shape):
    weights, left, right = problem(*shape, device, dtype)
    expected = (torch.stack(weights).double() - 0.5 * left.double() @ right.double()) * 0.9
    low_rank_update(weights, left, right, step_size=0.5, decay=0.1)
    assert relative_error(torch.stack(weights), expected) < 2e-6


def test_transposed_factors_of_two_types_and_weights_inside_a_buffer(device):
    _, left, right = problem(2, 48, 33, 32, device)
    left, right = left.bfloat16().mT.contiguous().mT, right.mT.contiguous().mT
    buffer = torch.zeros(3300, device=device)
    weights = [buffer[1700:3284].view(48, 33), buffer[3:1587].view(33, 48).mT]
    low_rank_update(weights, left, right, step_size=-1.0)
    assert relative_error(torch.stack(weights), left.double() @ right.double()) < 2e-6
    assert not torch.cat([buffer[:3], buffer[1587:1700], buffer[3284:]]).any()


def test_stochastic_rounding_is_the_references_and_keeps_nan(device):
    weights, left, right = problem(2, 107, 233, 16, device, torch.bfloat16, torch.bfloat16)
    left, right = left.round(), right.round()  # The product is exact in any order.
    left[1, 5, 0] = float("nan")
    seeds = Seeds(11, torch.tensor([8, 3], dtype=torch.int32, device=device))
    exact = torch.stack(weights).float() - 2**-12 * (left.double() @ right.double()).float()
    low_rank_update(weights, left, right, step_size=2**-12, seeds=seeds)
    expected = round_reference(exact, torch.bfloat16, seeds)
    torch.testing.assert_close(torch.stack(weights), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.stack(weights).isnan().sum() == 233


def test_fp16_rounding_is_the_references_from_the_subnormals_up(device):
    weights, left, right = problem(2, 40, 72, 16, device, torch.float16, torch.float16)
    sizes = 2.0 ** torch.arange(-27, 13, device=device)[:, None]
    weights, left, right = [(weight * sizes).half() for weight in weights], left.round(), right.round()
    weights[0][0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    seeds = Seeds(11, torch.tensor([8, 3], dtype=torch.int32, device=device))
    exact = torch.stack(weights).float() - 2**-28 * (left.double() @ right.double()).float()
    low_rank_update(weights, left, right, step_size=2**-28, seeds=seeds)
    expected = round_reference(exact, torch.float16, seeds)
    torch.testing.assert_close(torch.stack(weights), expected, rtol=0, atol=0, equal_nan=True)


def test_a_gain_only_decides_whether_to_step(device):
    weights, left, right = problem(2, 32, 48, 16, device)
    before = torch.stack(weights)
    for gain in (float("nan"), float("inf")):
        low_rank_update(weights, left, right, step_size=1, decay=0.5, gain=torch.tensor(gain, device=device))
        assert torch.equal(torch.stack(weights), before)
    low_rank_update(weights, left, right, step_size=1, gain=torch.tensor(0.1, device=device))
    assert relative_error(torch.stack(weights), before - left.double() @ right.double()) < 2e-6


@pytest.mark.parametrize("side", ["left", "right"])
def test_residual_is_normalised_and_applied(device, side):
    grads, left, right = problem(2, 107, 75, 8, device)
    grads[0][3] = left[0, 3] = 0
    weights = [torch.zeros_like(grad) for grad in grads]
    product = left.double() @ right.double()
    missed = torch.stack(grads) - product
    first, second = (1, 2) if side == "right" else (2, 1)
    normalised = F.normalize(F.normalize(missed, dim=first), dim=second) * missed.shape[second] ** 0.5

    residual = residual_terms(grads, left, right, side=side, boost=3.0)
    low_rank_update(weights, left, right, step_size=0.5, residual=residual)
    assert relative_error(torch.stack(grads), missed) < 2e-6
    assert relative_error(torch.stack(weights), -0.5 * (product + 3 * normalised)) < 2e-6


def banded(count, shape, rank, band, device, dtype):
    weights, left, right = problem(count, *shape, rank + band.width, device, dtype, dtype)
    lines = shape[band.dim]
    identity = torch.eye(lines, device=device).roll(-band.start, 0)[: band.width]
    (left.mT, right)[band.dim][:, rank:] = identity
    return weights, left, right


@pytest.mark.parametrize(
    ("dtype", "dim", "start", "width"),
    [
        *((torch.bfloat16, dim, *band) for dim in (0, 1) for band in [(0, 128), (256, 256)]),
        (torch.float32, 0, 0, 128),
        (torch.float32, 1, 256, 256),
        (torch.bfloat16, 0, 64, 128),  # These two are off the tiles, and are multiplied out.
        (torch.bfloat16, 1, 128, 96),
    ],
)
def test_a_band_of_the_identity_changes_nothing(device, dtype, dim, start, width):
    band = IdentityBand(dim, start, width)
    weights, left, right = banded(2, (48, 384) if dim else (384, 48), 128, band, device, dtype)
    expected = torch.stack(weights).double() - 0.5 * left.double() @ right.double()
    multiplied = [weight.clone() for weight in weights]
    low_rank_update(multiplied, left, right, step_size=0.5)
    low_rank_update(weights, left, right, step_size=0.5, band=band)
    assert torch.equal(torch.stack(weights), torch.stack(multiplied))
    assert relative_error(torch.stack(weights), expected) < (2e-6 if dtype == torch.float32 else 2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("shape", "dim"), [((11008, 4096), 1), ((4096, 11008), 0)])
def test_a_band_at_the_sizes_of_a_model_is_skipped(count, shape, dim):
    band = IdentityBand(dim, 3584, 1024)
    weights, left, right = banded(count, shape, 1024, band, "cuda", torch.bfloat16)
    multiplied = [weight.clone() for weight in weights]
    low_rank_update(multiplied, left, right, step_size=0.03)
    (left.mT, right)[dim][:, 1024:, 512:3584] = torch.nan  # Zeros of the band, which no tile reads.
    low_rank_update(weights, left, right, step_size=0.03, band=band)
    assert torch.equal(torch.stack(weights), torch.stack(multiplied))


def test_mistakes_are_named():
    weights, left, right = problem(2, 8, 6, 4, "cpu")
    with pytest.raises(ValueError, match="1 weights need factors"):
        low_rank_update(weights[:1], left, right, step_size=1)
    with pytest.raises(ValueError, match="right must be"):
        low_rank_update(weights, left, right[:, :3], step_size=1)
    with pytest.raises(ValueError, match="each weight must be"):
        low_rank_update([weights[0], weights[1].half()], left, right, step_size=1)
    with pytest.raises(ValueError, match="side"):
        residual_terms(weights, left, right, side="up", boost=1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 4096, 4096, 1024), (3, 2048, 5461, 512), (3, 5461, 2048, 512)])
def test_model_sizes(shape):
    weights, left, right = problem(*shape, "cuda", torch.bfloat16, torch.bfloat16)
    expected = torch.stack(weights).double() - 0.03 * left.double() @ right.double()
    seeds = Seeds(0, torch.arange(3, dtype=torch.int32, device="cuda"))
    low_rank_update(weights, left, right, step_size=0.03, seeds=seeds)
    assert ((torch.stack(weights) - expected).abs() <= expected.abs() * 2**-7 + 1e-4).all()


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_in_a_cuda_graph_whether_or_not_the_table_exists(warm):
    weights, left, right = problem(2, 32, 48, 16, "cuda")
    low_rank_update(weights if warm else weights[::-1], left, right, step_size=0.0)
    expected = torch.stack(weights) - 2 * left.double() @ right.double()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        low_rank_update(weights, left, right, step_size=1.0)
    graph.replay()
    graph.replay()
    assert relative_error(torch.stack(weights), expected) < 2e-6


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    weight = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    left, right = weight.new_ones(1, 524_416, 16), weight.new_ones(1, 16, 4096)
    left[0, -1] = 2
    low_rank_update([weight], left, right, step_size=-1.0)
    assert weight[:-1].amin() == weight[:-1].amax() == 16
    assert (weight[-1] == 32).all()
