"""In FP8, a stripe of whole blocks is copied. That must give what multiplying by the identity gives."""

from unittest import mock

import pytest

from galore_fp8.kernels.fp8.quantize import widen
from galore_fp8.ops import linear
from galore_fp8.training.step import Stepper
from tests.support.accuracy import relative_error
from tests.support.ranks import run_ranks
from tests.support.small_runs import FSDP, assert_identical, joined, saved_state, small_run, train_and_resume

# Two of three blocks a step, so the second step's stripe wraps around.
STRIPED = {
    "precision": "fp8", "model.hidden_size": 384, "model.intermediate_size": 512,
    "model.num_hidden_layers": 1, "model.num_attention_heads": 6, "model.num_key_value_heads": 6,
    "optim.rank": 128, "optim.residual": True, "optim.residual_share": 0.666, "optim.rule": "orthogonal",
    "optim.lr": 0.01, "train.batch_size": 4,
}  # fmt: skip
on_each_device = pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def gradients_both_ways(settings):
    """Each of four steps' gradients with and without copying, and how often a stripe was copied."""
    run = small_run(settings)
    stepper, clip, steps = Stepper(run), run.optimizer.clip_grad_norm_, []

    def gradients():
        return joined(run, dict(run.optimizer.named_gradients(run.model)))

    def compare_and_clip(limit):
        taken = gradients()
        run.optimizer.zero_grad(set_to_none=False)
        with mock.patch.object(linear, "_alike_stripes", return_value=[]):
            stepper._run_eagerly()
        steps.append((taken, gradients()))
        return clip(limit)

    run.optimizer.clip_grad_norm_ = compare_and_clip
    with mock.patch.object(linear, "widen", side_effect=widen) as copies:
        for step in range(1, 5):
            stepper(step)
    return steps, copies.call_count


@on_each_device
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(0, {}), (0, {"model.num_key_value_heads": 3}), (0, {"model.fused": False}), (2, FSDP)],
    ids=str,
)
def test_the_gradients_are_those_of_the_identity(gpu, ranks, settings):
    steps, copies = run_ranks(ranks, gradients_both_ways, STRIPED | settings, gpu=gpu)[0]
    assert copies > 0
    for copied, multiplied in steps:
        for name, gradient in copied.items():
            # The product rounds the stripe to BF16 first, which moves a few values to the next E4M3.
            assert relative_error(gradient, multiplied[name]) < 2e-2, name


def test_a_resume_goes_on_from_the_same_stripe(tmp_path):
    settings = STRIPED | {"train.steps": 4, "checkpoint.every": 2, "deterministic": True}
    run_ranks(0, train_and_resume, tmp_path, settings)
    assert_identical(saved_state(tmp_path / "resumed"), saved_state(tmp_path / "whole"))
