"""`model.dtype=8bit`, beside the same run on floats."""

import copy
from dataclasses import replace

import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.ops.weight import Role
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.training.build import describe
from galore_fp8.training.checkpoint import Checkpoints, find_checkpoint
from galore_fp8.training.guards import huge_weights
from galore_fp8.training.step import Stepper
from tests.support.accuracy import randn, relative_error
from tests.support.codes import exact, spacing
from tests.support.small_runs import assert_identical, local_state, losses, small_run

CODED = {"precision": "bf16", "model.dtype": "8bit", "model.num_hidden_layers": 1}
LOW_RANK = {"optim.method": "galore", "optim.rank": 8, "optim.rule": "adam", "optim.residual": False}
DRIFT = {"optim.track_drift": True}
METHODS = {
    "adam": {},
    "orthogonal": {"optim.rule": "orthogonal", "optim.moments": "8bit"},
    "orthogonal_adam": {"optim.rule": "orthogonal_adam"},
    "muon": {"optim.rule": "muon", "optim.rank": "full"},
    "into momentum": {"optim.rule": "muon", "optim.rank": "full", "optim.gradient": "momentum"},
    "adamw": {"optim.method": "adamw", "optim.rule": "orthogonal"},
    "both sides": {"optim.proj_type": "full"},
    "stripes": {"optim.residual": True},
    "residual": {"optim.residual": True, "optim.gradient": "full"},
}


def matrices(run):
    return [weight for weight in run.model.weights() if weight.role is Role.MATRIX]


def pair(settings):
    """A run in 8 bits, and one with the same values in fp32."""
    ours, floats = small_run(CODED | settings), small_run(CODED | settings | {"model.dtype": "fp32"})
    for mine, theirs in zip(ours.model.weights(), floats.model.weights(), strict=True):
        theirs.fill(mine.param if mine.coded is None else exact(mine.coded))
    return ours, floats


def step_on_noise(run, seed):
    """The same gradients for any run, exact in BF16."""
    for index, weight in enumerate(matrices(run)):
        grad = randn(*weight.shape, seed=100 * seed + index, dtype=torch.bfloat16)
        weight.param.grad = grad.to(weight.param)
    run.optimizer.clip_grad_norm_(1.0)
    run.optimizer.step()
    run.optimizer.zero_grad()


@pytest.mark.parametrize("drift", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_moves_the_weights_as_it_moves_floats(method, drift):
    rates = {"optim.lr": 0.01, "optim.scale": 1.0, "optim.weight_decay": 5.0, "optim.update_proj_gap": 100}
    runs = pair(LOW_RANK | rates | METHODS[method] | {"optim.track_drift": drift, "optim.eps": 1e-3 / 4})
    roundings = 3 * (1 + (drift and method in ("stripes", "residual")))  # The residual is rounded apart.
    starts = [exact(weight.coded) for weight in matrices(runs[0])]
    for run in runs:
        for seed in range(3):
            step_on_noise(run, seed)
    for start, ours, floats in zip(starts, *map(matrices, runs), strict=True):
        # Roundings of at most half a code in RMS, and BF16's in bases and directions.
        allowed = roundings**0.5 * 0.5 * spacing(ours.coded).norm() + 2**-6 * (floats.param - start).norm()
        assert (exact(ours.coded) - floats.param).norm() < allowed < 0.3 * (floats.param - start).norm()


def test_the_drift_keeps_tiny_steps_from_adding_up_to_noise():
    errors = {}
    for drift in (False, True):
        tiny = {"optim.lr": 5e-5, "optim.scale": 1.0, "optim.update_proj_gap": 100, "optim.cohorts": 1}
        runs = pair(LOW_RANK | tiny | {"optim.track_drift": drift, "optim.betas": [0.0, 0.9]})
        for run in runs:
            for seed in range(40):
                step_on_noise(run, seed)
        both = zip(*map(matrices, runs), strict=True)
        codes = [((exact(a.coded) - b.param) / spacing(a.coded)).flatten() for a, b in both]
        errors[drift] = torch.cat(codes).square().mean()
    assert errors[True] < 0.25 and errors[False] > 4 * errors[True]  # One rounding has at most 1/4.


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_accumulated_gradients_are_those_of_the_same_values_as_floats(precision, fused):
    settings = {"precision": precision, "model.fused": fused, "optim.method": "adamw"}
    runs = pair(settings | {"model.activation_checkpointing": True, "train.reuse_weights": fused})
    for run in runs:
        with run.parallel.step(), torch.autocast(run.world.device.type, torch.bfloat16):
            for sequences in run.loader.batch(0).split(4):
                run.model(*run.batch(sequences).to(run.world.device)).backward()
    for ours, floats in zip(*map(matrices, runs), strict=True):
        # One's residual stream is in BF16 and the other's in fp32, which flips some of E4M3's roundings.
        assert relative_error(ours.param.grad, floats.param.grad) < (2**-3 if precision == "fp8" else 2**-6)


def test_memory_and_checkpoints_hold_one_byte_a_weight_and_its_share_of_a_scale(tmp_path):
    run = small_run(CODED | {"model.hidden_size": 128, "model.intermediate_size": 256})
    losses(Stepper(run), [1])
    store = Checkpoints(tmp_path, run.parallel)
    store.save(1, {})
    store.wait()
    saved = find_checkpoint(tmp_path)
    for weight in matrices(run):
        assert weight.param.untyped_storage().nbytes() == 2
        assert weight.nbytes == weight.shape.numel() * (1 + 4 / 128)
        assert saved.read(weight.name).dtype == torch.int8
        assert torch.equal(saved.weights[weight.name], exact(weight.coded).float().cpu())


@pytest.mark.parametrize("steps_before", [3, 4])  # The step after the latter refreshes.
def test_a_skipped_step_changes_nothing(steps_before):
    lean = {
        "optim.moments": "8bit",
        "optim.lean": True,
        "optim.rule": "orthogonal",
        "optim.weight_decay": 0.1,
    }
    run = small_run(CODED | LOW_RANK | DRIFT | lean)
    stepper = Stepper(run)
    losses(stepper, range(1, steps_before + 1))
    before = local_state(run)
    stepper.forward_backward()
    run.optimizer.clip_grad_norm_(1.0)
    run.optimizer.skip_unless(torch.tensor(False, device=run.world.device))
    run.optimizer.step()
    assert_identical(local_state(run), before)


def test_the_guards_see_the_codes():
    run = small_run(CODED)
    assert huge_weights(run) is None
    matrices(run)[2].coded.scales[3] = torch.nan
    assert "not finite" in huge_weights(run)


def test_a_copy_of_the_model_has_codes_of_its_own():
    run = small_run(CODED)
    twin, tokens = copy.deepcopy(run.model), torch.arange(8, device=run.world.device)[None]
    logits = run.model(tokens)
    matrices(run)[2].coded.codes.zero_()
    assert torch.equal(twin(tokens), logits) and not torch.equal(run.model(tokens), logits)


@pytest.mark.parametrize("method", ["adam", "adamw", "muon", "stripes"])
def test_a_fine_tune_is_warned_of_updates_that_the_drift_does_not_cover(method, caplog):
    run = small_run(CODED | LOW_RANK | METHODS[method])
    run.config = replace(run.config, model=replace(run.config.model, pretrained="some/model"))
    describe(run)
    assert ("afresh at each step" in caplog.text) == (method != "adam")


def test_a_group_without_a_rank_refuses_them():
    model = small_run(CODED).model
    with pytest.raises(ValueError, match="8-bit weights need a group with a rank"):
        GaLoreAdamW(model.parameters())


@pytest.mark.parametrize(
    ("keys", "tracks"),
    [
        ("model.dtype=8bit", False),
        ("model.pretrained=some/model", False),
        ("model.dtype=8bit model.pretrained=some/model", True),
        ("model.dtype=8bit model.pretrained=some/model optim.track_drift=false", False),
    ],
)
def test_a_fine_tune_tracks_its_drift_unless_told_not_to(keys, tracks):
    assert load_config(keys.split()).optim.track_drift is tracks


def test_without_fp8_no_matrix_is_kept_in_16_bits():
    run, kept = small_run(CODED | {"train.reuse_weights": True}), []
    run.model.after_layer_backward = lambda _: kept.extend(weight._kept for weight in matrices(run))
    Stepper(run)(1)
    assert kept and not any(kept)
