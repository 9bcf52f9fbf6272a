"""Updates of 8-bit weights, against the same sums in fp64."""

from itertools import pairwise

import pytest
import torch

from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.fp8.coded import CodedMatrix
from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.coded import coded_update
from tests.support.accuracy import randn
from tests.support.codes import coded, exact, spacing


def seeds(step, count, device):
    return Seeds(step, torch.arange(count, dtype=torch.int32, device=device))


@pytest.mark.parametrize("step_size", [0.003, 0.1, 50])
@pytest.mark.parametrize("shape", [(64, 256), (37, 201)])
def test_each_weight_ends_within_a_rounding_of_the_exact_result(device, shape, step_size):
    weights = [coded(randn(*shape, seed=seed, device=device)) for seed in range(2)]
    directions = randn(2, *shape, seed=2, device=device, dtype=torch.bfloat16)
    expected = [(exact(w) - step_size * n.double()) * 0.75 for w, n in zip(weights, directions, strict=True)]
    old = [spacing(weight) * 0.75 for weight in weights]
    coded_update(weights, directions, step_size=step_size, decay=0.25, seeds=seeds(1, 2, device))
    for weight, values, before in zip(weights, expected, old, strict=True):
        rescaled = (spacing(weight) / before - 1).abs() > 1e-6
        errors = (exact(weight) - values) / (before + rescaled * spacing(weight))
        assert errors.abs().max() < 1.001 and errors.mean().abs() < 0.02
        assert (weight.codes[:, :128].abs().amax(1) >= 104).all()


def test_a_step_of_a_hundredth_of_a_code_survives_on_average_and_keeps_the_scales(device):
    weight = coded(randn(256, 256, device=device))
    codes, scales = weight.codes.clone(), weight.scales.clone()
    coded_update([weight], spacing(weight).float()[None], step_size=-0.01, seeds=seeds(3, 1, device))
    moves = (weight.codes - codes).double()
    assert set(moves.unique().tolist()) == {0, 1}
    assert moves.mean().item() == pytest.approx(0.01, abs=4 * (0.01 / moves.numel()) ** 0.5)
    assert torch.equal(weight.scales, scales)


def test_turning_the_noise_keeps_a_steady_walk_closer_to_its_sum_than_fresh_noise_does(device):
    """Independent roundings of 21 steps of 0.3 codes would end with a variance of 21 · 0.3 · 0.7."""
    start = randn(32, 128, device=device).clamp(-2, 2)
    start[:, 0] = 4  # It stands still, so that no block needs a new scale.
    weight = coded(start)
    codes, direction = (
        weight.codes.clone(),
        spacing(weight).float()[None] * (torch.arange(128) > 0).to(device),
    )
    for step in range(21):
        coded_update([weight], direction, step_size=-0.3, seeds=seeds(3, 1, device), turns=step)
    errors = (weight.codes - codes)[:, 1:].double() - 21 * 0.3
    assert errors.mean().abs() < 0.03 and errors.var() < 21 * 0.3 * 0.7 / 10


def test_without_seeds_every_turn_rounds_to_nearest(device):
    weight = coded(randn(8, 128, device=device))
    codes = weight.codes.clone()
    for step in range(5):
        coded_update([weight], spacing(weight).float()[None], step_size=0.4, turns=step)
    assert torch.equal(weight.codes, codes)


def test_a_sequence_that_takes_its_roundings_back_equals_one_step(device):
    start = randn(32, 200, device=device)
    walked, leapt = coded(start), coded(start)
    sums = (randn(9, 1, 32, 200, seed=1, device=device) * 0.005).cumsum(0)
    sums[0] = 0
    for before, after in pairwise(sums):
        coded_update([walked], after, applied=before, step_size=1.0, seeds=seeds(5, 1, device))
    coded_update([leapt], sums[-1], step_size=1.0, seeds=seeds(5, 1, device))
    assert torch.equal(walked.codes, leapt.codes) and not torch.equal(leapt.codes, coded(start).codes)


@pytest.mark.parametrize("turns", [0, 1, 10**9])
def test_the_noise_is_that_of_the_reference(device, turns):
    start, directions = randn(2, 40, 130, device=device), randn(2, 40, 130, seed=1, device=device)
    ours, reference = coded(start), coded(start)
    options = {"step_size": 0.2, "seeds": seeds(7, 2, device), "turns": turns}
    coded_update([ours[0], ours[1]], directions, **options)
    with force_tier(Tier.REFERENCE):
        coded_update([reference[0], reference[1]], directions, **options)
    assert (ours.codes != reference.codes).float().mean() < 1e-3  # where fp32 rounds a threshold otherwise
    torch.testing.assert_close(ours.scales, reference.scales, rtol=1e-6, atol=0)


def test_zeros_stay_zero_and_can_grow(device):
    weight, directions = CodedMatrix.zeros((4, 130), device), 1e-6 * randn(1, 4, 130, device=device)
    coded_update([weight], directions * 0, step_size=1.0, seeds=seeds(0, 1, device))
    assert not exact(weight).any()
    coded_update([weight], directions, step_size=-1.0, seeds=seeds(1, 1, device))
    assert ((exact(weight) - directions[0]).abs() <= spacing(weight)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_skipped_step_changes_nothing_and_any_other_shows_a_bad_direction(device, bad):
    weight, directions = coded(randn(4, 256, device=device)), randn(1, 4, 256, seed=1, device=device)
    before = exact(weight)
    directions[0, 2, 5] = bad
    coded_update([weight], directions, step_size=0.1, decay=0.1, gain=torch.tensor(bad, device=device))
    assert torch.equal(exact(weight), before)
    coded_update([weight], directions, step_size=0.1, gain=torch.ones((), device=device))
    assert (~weight.scales.isfinite()).nonzero().tolist() == [[2, 0]]


def test_mismatched_shapes_are_refused():
    weight, other = coded(randn(4, 8)), coded(randn(4, 9))
    with pytest.raises(ValueError, match="each direction"):
        coded_update([weight], randn(1, 4, 9), step_size=1.0)
    with pytest.raises(ValueError, match="each weight"):
        coded_update([weight, other], randn(2, 4, 8), step_size=1.0)
