import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8 import GaLoreAdamW
from galore_fp8.kernels.rounding import Seeds, noise_reference, round_reference, step_key
from tests.support.accuracy import randn


def seeds(step, *streams):
    return Seeds(step, torch.tensor(streams, dtype=torch.int32))


@given(st.integers(-(2**70), 2**70), st.integers(-(2**31), 2**31 - 1), st.integers(-60, 60))
def test_the_result_is_a_neighbour(step, stream, exponent):
    values = randn(512) * 2.0**exponent
    rounded = round_reference(values, torch.bfloat16, seeds(step, stream))
    toward_zero = values.view(torch.int32) >> 16
    assert set((rounded.view(torch.int16) - toward_zero).tolist()) == {0, 1}
    assert 0 <= step_key(seeds(step, stream)) < 2**31


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.9])
def test_unbiased_over_elements_and_over_steps(fraction):
    values = torch.full((1 << 16,), -(1 + fraction / 128))
    over_elements = round_reference(values, torch.bfloat16, seeds(0, 0))
    over_steps = torch.cat([round_reference(values[:4], torch.bfloat16, seeds(t, 0)) for t in range(1000)])
    for rounded in (over_elements, over_steps):
        deviation = (fraction * (1 - fraction) / len(rounded)) ** 0.5
        assert (rounded != -1).double().mean().item() == pytest.approx(fraction, abs=4 * deviation)


def test_noise_is_uncorrelated_across_steps_streams_purposes_and_neighbours():
    like = torch.empty(1 << 16)
    noise = noise_reference(like, seeds(1, 1), 0)
    others = [noise_reference(like, seeds(t, s), p) for t, s, p in [(2, 1, 0), (1, 2, 0), (1, 1, 1)]]
    shifted = [noise.roll(distance) for distance in (1, 2, 128, 4096)]
    correlations = torch.stack([noise, *others, *shifted]).double().corrcoef()[0, 1:]
    assert correlations.abs().max() < 0.02


def test_exact_and_non_finite_values_are_kept():
    values = torch.tensor([0.0, -0.0, 1.5, float("inf"), -float("inf")]).repeat(100)
    assert torch.equal(round_reference(values, torch.bfloat16, seeds(3, 0)).float(), values)
    payloads = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).repeat(100)
    assert round_reference(payloads.view(torch.float32), torch.bfloat16, seeds(3, 0)).isnan().all()


@given(st.integers(0, 2**40), st.integers(-30, 13))
def test_an_fp16_result_is_a_neighbour(step, exponent):
    values = randn(512) * 2.0**exponent
    rounded, nearest = round_reference(values, torch.float16, seeds(step, 0)), values.half()
    other = nearest.nextafter(((values - nearest).sign() * 65504).half())
    assert ((rounded == nearest) | (rounded == other)).all()


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.9])
@pytest.mark.parametrize(
    ("start", "spacing"),
    [(1, 2**-10), (-2 + 2**-10, -(2**-10)), (0, 2**-24), (0, -(2**-24)), (2**-14 - 2**-24, 2**-24)],
    ids=["normal", "into the next power of two", "from zero", "below zero", "out of the subnormals"],
)
def test_fp16_is_unbiased(start, spacing, fraction):
    values = torch.full((1 << 16,), start + fraction * spacing)
    moved = (round_reference(values, torch.float16, seeds(0, 0)).double() - start) / spacing
    assert set(moved.tolist()) == {0, 1}
    assert moved.mean().item() == pytest.approx(fraction, abs=4 * (fraction * (1 - fraction)) ** 0.5 / 256)


def test_every_fp16_value_is_kept():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    rounded = round_reference(values.float(), torch.float16, seeds(3, 0))
    torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rank", [8, None], ids=["projected", "plain"])
def test_the_optimizer_moves_fp16_weights_as_it_does_fp32_ones(real_device, rank):
    """At this rate each update is a hundredth of the spacing of the weights."""
    grad = randn(128, 8, seed=1, device=real_device) @ randn(8, 128, seed=2, device=real_device)

    def travel(dtype):
        weight = torch.nn.Parameter(torch.full((128, 128), 1.5, dtype=dtype, device=real_device))
        optimizer = GaLoreAdamW([{"params": [weight]} | ({"rank": rank} if rank else {})], lr=1e-5)
        for _ in range(40):
            weight.grad = grad.to(dtype, copy=True)
            optimizer.step()
        return weight.detach().double() - 1.5

    half, exact = travel(torch.float16), travel(torch.float32)
    assert ((half * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.1)
