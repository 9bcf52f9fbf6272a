"""`optim.gradient=momentum`: backward adds straight into the momentum."""

import math

import pytest
import torch

from galore_fp8 import GaLoreAdamW, project_gradients
from galore_fp8.training.step import Stepper
from tests.support.accuracy import relative_error
from tests.support.ranks import run_ranks
from tests.support.small_runs import (
    DDP,
    FSDP,
    assert_identical,
    local_state,
    losses,
    saved_state,
    small_config,
    small_run,
    train_and_resume,
)

STRAIGHT = {"optim.rule": "muon", "optim.rank": "full", "optim.gradient": "momentum"}
STORAGES = pytest.mark.parametrize("moments", ["param", "8bit"])


def test_it_is_plain_momentum_orthogonalised():
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.zeros(24, 8))
    options = {"rule": "orthogonal", "rank": "full", "betas": (0.8, 0.9), "into_momentum": True}
    optimizer = GaLoreAdamW([param], lr=0.1, **options)
    momentum, expected = torch.zeros(2, 24, 8, dtype=torch.float64)
    for grad in torch.randn(3, 24, 8):
        param.grad = grad.clone()
        optimizer.step()
        momentum = 0.8 * momentum + 0.2 * grad
        left, values, right = torch.linalg.svd(momentum / momentum.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected -= 0.1 * 0.25 * math.sqrt(24) * (left * values) @ right
    assert relative_error(optimizer.state[param]["exp_avg"], momentum) < 1e-6
    assert relative_error(param, expected) < 1e-4


def test_micro_batches_add_up_to_the_stored_gradient_and_none_is_held():
    straight, stored = (
        small_run(STRAIGHT),
        small_run(STRAIGHT | {"optim.gradient": "full", "train.clip": None}),
    )
    for run in (straight, stored):
        Stepper(run)(1)
    found, expected = local_state(straight), local_state(stored)
    keys = [key for key in found if key.endswith("proj.weight/exp_avg")]
    assert len(keys) == 21 and max(relative_error(found[key], expected[key]) for key in keys) < 1e-5
    matrices = [matrix.param for matrix in straight.optimizer.matrices()]
    assert all(matrix.grad is None for matrix in matrices)
    saved = stored.optimizer.footprint() - straight.optimizer.footprint()
    assert saved == {"gradients": sum(matrix.nbytes for matrix in matrices)}


@STORAGES
@pytest.mark.parametrize("spoilt", [0, 3])
def test_a_step_that_turns_non_finite_halfway_changes_nothing(moments, spoilt):
    run = small_run(STRAIGHT | {"optim.moments": moments})
    stepper = Stepper(run)
    losses(stepper, [1, 2])
    before, factors = local_state(run), iter(math.nan if i == spoilt else 1 for i in range(4))

    def spoil_backward(module, inputs, outputs):
        factor = next(factors)
        for output in outputs:
            output.register_hook(lambda grad: grad * factor)

    with run.model.model.layers[1].register_forward_hook(spoil_backward):
        assert not stepper(3).read()["applied"]
    assert_identical(local_state(run), before)
    assert stepper(4).read()["applied"]


@STORAGES
def test_a_resume_is_bit_exact(moments, tmp_path):
    settings = {"optim.moments": moments, "train.steps": 4, "checkpoint.every": 2}
    train_and_resume(tmp_path, STRAIGHT | settings)
    assert_identical(saved_state(tmp_path / "whole"), saved_state(tmp_path / "resumed"))


def observe(settings):
    run = small_run(STRAIGHT | settings)
    return losses(Stepper(run), range(1, 6)), local_state(run)


def test_two_ranks_train_as_one():
    (first, state), (_, other) = run_ranks(2, observe, DDP)
    assert first == pytest.approx(run_ranks(0, observe, {})[0][0], abs=1e-4)
    assert_identical(state, other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"optim.rank": 8}, "optim.rank=full"), ({"optim.rule": "adam"}, "rule=muon"), (FSDP, "parallel=ddp")],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(ValueError, match=f"optim.gradient=momentum needs .*{message}"):
        small_config(STRAIGHT | settings)


@pytest.mark.parametrize("options", [{"rank": "full", "into_momentum": True}, {"rank": "full"}, {"rank": 4}])
def test_a_layer_that_a_step_does_not_use_stands_still(options):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(8, 16, bias=False) for _ in range(2))
    optimizer = GaLoreAdamW(layers.parameters(), lr=0.1, rule="muon", **options)
    project_gradients(layers, optimizer)
    for used in (2, 1, 1, 2):
        before = [layer.weight.detach().clone() for layer in layers]
        sum(layer(torch.randn(32, 8)).square().mean() for layer in layers[:used]).backward()
        optimizer.step()
        moved = [not torch.equal(layer.weight, old) for layer, old in zip(layers, before, strict=True)]
        assert moved == [True, used == 2]
