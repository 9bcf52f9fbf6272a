"""A stack of experts steps as its matrices would, each with a subspace of its own."""

import copy

import pytest
import torch
from torch import nn

from galore_fp8 import GaLoreAdamW
from galore_fp8.kernels.fp8.coded import CodedMatrix
from galore_fp8.kernels.rounding import Seeds
from galore_fp8.kernels.update.coded import coded_update
from galore_fp8.kernels.update.moments import Moments, load_moments, store_moments
from galore_fp8.optim.rules import RULES
from tests.support.accuracy import randn, relative_error

EXPERTS = 3
OPTIONS = {
    **{rule: {"rule": rule, "carry_moments": True} for rule in RULES},
    "left": {"proj_type": "left", "rule": "muon"},
    "residual": {"residual": True},
    "stripes": {"residual": True, "residual_share": 0.25, "rule": "orthogonal"},
    "8-bit moments": {"moments": "8bit", "carry_moments": True},
    "8-bit momentum": {"moments": "8bit", "rule": "muon", "carry_moments": True},
    "full rank": {"rank": "full", "rule": "muon"},
    "adamw": {"rank": None},
}


def optimizer_for(params, **options):
    settings = {"rank": 8, "update_proj_gap": 2, "stochastic_rounding": False, "weight_decay": 0.1}
    return GaLoreAdamW(params, lr=0.01, **settings | options)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_stack_steps_as_its_matrices_do(real_device, name, monkeypatch):
    for rule in RULES.values():
        monkeypatch.setattr(rule, "chunk_elements", 2 * 32 * 8)  # two experts at a time
    start = randn(EXPERTS, 32, 16, device=real_device)
    stack, matrices = nn.Parameter(start.clone()), [nn.Parameter(each.clone()) for each in start]
    optimizers = [optimizer_for(params, refresh="svd", **OPTIONS[name]) for params in ([stack], matrices)]
    for step in range(5):
        stack.grad = randn(*stack.shape, seed=step + 1, device=real_device)
        for matrix, grad in zip(matrices, stack.grad, strict=True):
            matrix.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    bound = 1e-4 if real_device.type == "cpu" else 1e-2  # There, Newton-Schulz runs in fp16.
    assert relative_error(stack - start, torch.stack(matrices) - start) < bound


def test_the_update_kernels_take_a_stack_whole(device):
    stack = nn.Parameter(randn(EXPERTS, 32, 16, device=device))
    matrices = [nn.Parameter(each.detach().clone()) for each in stack]
    stack.grad = randn(*stack.shape, seed=1, device=device)
    for matrix, grad in zip(matrices, stack.grad, strict=True):
        matrix.grad = grad.clone()
    for options in ({"rank": "full"}, {"residual": True}):
        for params in ([stack], matrices):
            optimizer_for(params, refresh="svd", **options).step()
    assert relative_error(stack, torch.stack(matrices)) < 1e-6


def test_so_do_those_of_8_bit_weights_and_moments(device):
    directions, stacks = randn(EXPERTS, 4, 192, seed=1, device=device), []
    seeds = Seeds(5, torch.arange(EXPERTS, dtype=torch.int32, device=device))
    for is_whole in (True, False):
        stacks.append(coded := CodedMatrix.zeros(directions.shape, device))
        coded.store(randn(*coded.shape))
        coded_update(
            coded if is_whole else [coded[i] for i in range(EXPERTS)], directions, step_size=0.1, seeds=seeds
        )
    assert torch.equal(stacks[0].to_float(), stacks[1].to_float())

    moments = Moments.zeros(directions.shape, "8bit", device)
    store_moments(moments, directions, directions.square(), None)
    for expert, (first, second) in enumerate(zip(*load_moments(moments), strict=True)):
        assert relative_error(first, directions[expert]) < 0.02
        assert torch.equal(second, moments[expert].to_float()[1])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_expert_finds_its_own_basis_and_an_idle_one_keeps_a_sound_one(real_device, rule, side):
    stack = nn.Parameter(randn(9, 24, 20, device=real_device))  # more than one batch of the solver
    optimizer = optimizer_for([stack], rank=16, expert_rank=4, rule=rule, proj_type=side, carry_moments=True)
    history = []
    for step, idle in enumerate([0, 1, 1]):  # The first and the last refresh.
        factors = (randn(9, size, 4, seed=step + size, device=real_device) for size in (24, 20))
        stack.grad = next(factors) @ next(factors).mT
        stack.grad[idle] = 0
        optimizer.step()
        basis = optimizer.state[stack][side].clone()
        history.append(basis.mT if side == "left" else basis)
    for rows in history:
        assert torch.allclose(rows @ rows.mT, torch.eye(4, device=real_device), atol=1e-5)
    grad = stack.grad.mT if side == "left" else stack.grad
    assert relative_error(grad @ history[2].mT @ history[2], grad) < 1e-4
    assert torch.equal(history[2][1], history[0][1])
    assert stack.isfinite().all()


@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if rule.runs])
@pytest.mark.parametrize("rank", [8, "full"])
def test_an_idle_expert_does_not_follow_its_stale_momentum(real_device, rule, rank):
    stack = nn.Parameter(randn(EXPERTS, 32, 16, device=real_device))
    optimizer = optimizer_for([stack], rank=rank, rule=rule, weight_decay=0.0)
    for step, is_idle in enumerate([False, True, True, False]):
        stack.grad, before = randn(*stack.shape, seed=step + 1, device=real_device), stack.detach().clone()
        stack.grad[1] *= not is_idle
        optimizer.step()
        assert (stack != before).flatten(1).any(1).tolist() == [True, not is_idle, True]


def test_a_skipped_refresh_changes_nothing_and_a_saved_state_goes_on_exactly():
    stack = nn.Parameter(randn(EXPERTS, 32, 16).bfloat16())
    options = {"moments": "8bit", "carry_moments": True, "stochastic_rounding": True, "max_grad_norm": 1.0}
    optimizer = optimizer_for([stack], **options)

    def step(param, optimizer, seed, factor=1.0):
        param.grad = randn(*param.shape, seed=seed).bfloat16() * factor
        optimizer.step()

    step(stack, optimizer, 1)
    step(stack, optimizer, 2)
    before, weights = copy.deepcopy(optimizer.state_dict()["state"][0]), stack.detach().clone()
    step(stack, optimizer, 3, torch.nan)
    saved = copy.deepcopy(optimizer.state_dict())
    assert all(torch.equal(x, saved["state"][0][key]) for key, x in before.items() if key != "step")
    assert torch.equal(stack, weights)

    twin = nn.Parameter(weights)
    resumed = optimizer_for([twin], **options)
    resumed.load_state_dict(saved)
    for seed in (4, 5):
        step(stack, optimizer, seed)
        step(twin, resumed, seed)
    assert torch.equal(stack, twin)
    with pytest.raises(ValueError, match="saved with expert_rank=None"):
        optimizer_for([twin], expert_rank=2, **options).load_state_dict(saved)


def test_a_stack_cannot_go_straight_into_the_momentum():
    with pytest.raises(ValueError, match="into_momentum does not take stacks of experts"):
        optimizer_for([nn.Parameter(randn(2, 4, 4))], rank="full", rule="muon", into_momentum=True)
