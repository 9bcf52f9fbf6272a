"""Each option's update against its formula, written out in fp64 for a projection on the right."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from galore_fp8 import GaLoreAdamW
from galore_fp8.optim.rules import RULES
from galore_fp8.optim.rules.orthogonal import orthogonalize
from galore_fp8.optim.rules.rule import Rule
from tests.optim.toy import QUALITY, build, train
from tests.support.accuracy import randn, relative_error

RANK, GAP, BETA1, BETA2, EPS = 4, 3, 0.9, 0.999, 1e-6
MUON = {"rule": "muon", "rank": "full", "moments": "8bit"}
FP16_BOUND = 2e-2  # On a GPU, Newton-Schulz runs in fp16.
QUINTICS = [(3.4445, -4.775, 2.0315)] * 5
NONICS = [
    (7.161, -63.227, 201.066, -250.234, 105.947),
    (7.091, -61.385, 191.401, -233.558, 96.957),
    (7.097, -46.664, 131.812, -152.928, 61.574),
]


def lifted(values, rounds):
    for coefficients in rounds:
        values = sum(each * values ** (2 * power + 1) for power, each in enumerate(coefficients))
    return values


def orthogonalized(momentum, rounds):
    left, values, right = torch.linalg.svd(momentum / momentum.norm(), full_matrices=False)
    return left * lifted(values, rounds) @ right


def expected_updates(grads, bases, *, rule="adam", residual=False, residual_share=1.0, carry_moments=False):
    rows, columns = grads[0].shape
    lines = mean = square = torch.zeros(rows, len(bases[0]), dtype=torch.float64)
    for done, (grad, basis) in enumerate(zip(grads, bases, strict=True)):
        low = grad @ basis.T
        if carry_moments and done and done % GAP == 0:
            overlap = bases[done - 1] @ basis.T
            unknown = (1 - overlap.square().sum(0)) * low.square().mean(0) * (1 - BETA2**done)
            mean, square = mean @ overlap, square @ overlap.square() + unknown
        mean, square = BETA1 * mean + (1 - BETA1) * low, BETA2 * square + (1 - BETA2) * low**2
        if rule == "adam":
            direction = (
                mean / (square.sqrt() + EPS) * (1 - BETA2 ** (done + 1)) ** 0.5 / (1 - BETA1 ** (done + 1))
            )
        elif rule == "orthogonal_adam":
            direction = orthogonalized(mean / (square.sqrt() + EPS), NONICS) * 0.2 * rows**0.5
        else:
            assert rule in ("orthogonal", "muon"), "a new rule needs its formula here"
            rounds = NONICS if rule == "muon" else QUINTICS
            direction = orthogonalized(BETA1 * mean + (1 - BETA1) * low, rounds) * 0.2 * rows**0.5
        if rule == "muon":
            lines = BETA2 * lines + (1 - BETA2) * direction.square().mean(1, keepdim=True)
            direction = direction / lines.sqrt() * direction.norm() / (direction / lines.sqrt()).norm()
        update = direction @ basis
        if residual:
            width = round(columns * residual_share)
            picked = (torch.arange(width) + done * width) % columns
            missed = (grad - low @ basis)[:, picked]
            update[:, picked] += 0.3 * width**0.5 * F.normalize(F.normalize(missed, dim=0), dim=1)
        yield update


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"carry_moments": True},
        {"residual": True},
        {"residual": True, "residual_share": 0.375},
        {"rule": "orthogonal", "residual": True, "carry_moments": True},
        QUALITY,
        {"rule": "muon", "carry_moments": True},
        {"rule": "orthogonal_adam", "carry_moments": True},
    ],
    ids=str,
)
def test_updates_follow_the_formulas(device, side, options):
    check_updates(device, side, (24, 16), RANK, options)


@pytest.mark.parametrize("side", ["right", "left"])
def test_so_does_a_stripe_of_whole_blocks(real_device, side):
    check_updates(real_device, side, (400, 384), 128, QUALITY | {"residual_share": 0.666})


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_runs_without_a_projection(device, side, rule):
    check_updates(device, side, (24, 16), "full", {"rule": rule})


def check_updates(device, side, shape, rank, options):
    as_right = (lambda x: x) if side == "right" else (lambda x: x.T.contiguous())
    weights = [nn.Parameter(as_right(torch.zeros(shape, device=device))) for _ in range(2)]
    group = {"params": weights, "rank": rank, "update_proj_gap": GAP, "scale": 0.5}
    optimizer = GaLoreAdamW([group], lr=0.1, residual_scale=0.3, orthogonal_rms=0.2, **options)
    grads, bases = [randn(*shape, seed=step) for step in range(5)], []
    for grad in grads:
        weights[0].grad = as_right(grad.flip(0).to(device) * 3)
        weights[1].grad = as_right(grad.to(device, copy=True))
        optimizer.step()
        basis = torch.eye(shape[1]) if rank == "full" else as_right(optimizer.state[weights[1]][side])
        bases.append(basis.double().cpu())
    expected = -0.05 * sum(expected_updates([grad.double() for grad in grads], bases, **options))
    bound = FP16_BOUND if device.type == "cuda" and options.get("rule", "adam") != "adam" else 1e-5
    assert relative_error(as_right(weights[1]), expected) < bound


SPECTRA = {
    "flat": lambda place: place**0,
    "1/k": lambda place: 1 / place,
    "1/k²": lambda place: place**-2,
    "geometric": lambda place: 1e-6 ** (place / len(place)),
    "spike": lambda place: (place == 1) + 1e-3,
    "rank one": lambda place: place == 1,
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("rule", "rank"), [("orthogonal", 16), ("orthogonal", 64), ("muon", 64)])
def test_gram_iteration_in_fp16_is_about_as_close_as_muons_in_bf16(real_device, spectrum, rule, rank, wide):
    left, right = (torch.linalg.qr(randn(rows, rank, seed=rows).double()).Q for rows in (256, rank))
    exact = left * SPECTRA[spectrum](torch.arange(1.0, rank + 1)) @ right
    exact /= exact.norm()
    muon = exact.bfloat16()
    for _ in range(5):
        gram = muon.T @ muon
        muon = torch.addmm(muon, muon, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), beta=3.4445)
    stack = (exact.T if wide else exact)[None].to(real_device, torch.float16).contiguous()
    result = orthogonalize(stack, RULES[rule].runs)[0].cpu().double()
    muons_error = relative_error(muon, orthogonalized(exact, QUINTICS))
    expected = orthogonalized(exact, NONICS if rule == "muon" else QUINTICS)
    # The nonics are steeper, and equal singular values all round the same way.
    bound = FP16_BOUND if (rule, spectrum) == ("muon", "flat") else muons_error
    assert relative_error(result.T if wide else result, expected) < bound
    assert torch.linalg.matrix_norm(result, 2) < 1.21


def test_the_rounds_reach_the_band_of_muons():
    values = lifted(
        torch.logspace(math.log10(0.0022), math.log10(1.005), 100_000, dtype=torch.float64), NONICS
    )
    assert values.min() > 0.7 and values.max() < 1.2


@pytest.mark.parametrize("rank", [1, 2, 4, 16])
def test_rounding_in_fp16_drives_no_singular_value_out_of_that_band(real_device, rank):
    """Matrices of few columns average out the least of it."""
    slopes = torch.linspace(0, 4, 512)[:, None, None]
    stack = (
        randn(512, 3 * rank, rank)
        * torch.arange(1, rank + 1) ** -slopes
        @ torch.linalg.qr(randn(rank, rank)).Q
    )
    unit = stack / torch.linalg.matrix_norm(stack, keepdim=True)
    result = orthogonalize(unit.to(real_device, torch.float16), RULES["muon"].runs)
    largest = torch.linalg.matrix_norm(result.cpu().double(), 2)
    assert largest.min() > 0.65 and largest.max() < 1.25


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_quality_rules_in_bf16_on_several_tiles(real_device, side):
    shape = (272, 160) if side == "right" else (160, 272)
    results = []
    for where, dtype in ((real_device, torch.bfloat16), ("cpu", torch.float32)):
        weights = [nn.Parameter(torch.zeros(shape, device=where, dtype=dtype)) for _ in range(2)]
        group = {"params": weights, "rank": 64, "refresh": "svd"}
        optimizer = GaLoreAdamW([group], stochastic_rounding=False, **QUALITY | {"residual_share": 0.4})
        for step in range(3):  # The third stripe wraps around.
            for i, weight in enumerate(weights):
                weight.grad = randn(*shape, seed=2 * step + i).bfloat16().to(where, dtype)
            optimizer.step()
        results.append(torch.stack(weights))
    assert relative_error(*results) < 2e-2


def test_moments_carried_on_both_sides_stand_for_the_same_full_matrix():
    weight = nn.Parameter(torch.zeros(12, 10))
    group = {"params": [weight], "rank": 3, "update_proj_gap": 1, "proj_type": "full"}
    optimizer = GaLoreAdamW([group], carry_moments=True)
    left, right = randn(12, 3), randn(3, 10)
    grads = [left @ randn(3, 3, seed=step) @ right for step in (1, 2)]
    for weight.grad in grads:
        optimizer.step()
    state = optimizer.state[weight]
    assert (
        relative_error(state["left"] @ state["exp_avg"] @ state["right"], 0.09 * grads[0] + 0.1 * grads[1])
        < 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"moments": "8bit"},
        {"moments": "bf16"},
        {"residual": True},
        QUALITY,
        MUON,
        MUON | {"rank": 4, "carry_moments": True},
        {"rule": "orthogonal_adam", "moments": "8bit"},
    ],
    ids=str,
)
def test_each_variant_learns_in_bf16(real_device, options):
    losses = train(*build(real_device, torch.bfloat16, gap=10, **options), [0] * 30, clip=1.0)
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1024, 1024), (2816, 1024), (1024, 2816)])
def test_the_symmetric_kernels_orthogonalize_as_fp64_does(shape):
    exact = randn(*shape).double() / torch.arange(1, shape[1] + 1) ** 0.7
    exact = (exact / exact.norm()).cuda()
    assert (
        relative_error(
            orthogonalize(exact[None].half(), RULES["muon"].runs)[0], orthogonalized(exact, NONICS)
        )
        < 2e-2
    )


@pytest.mark.parametrize("rank", [RANK, "full"])
@pytest.mark.parametrize("returning", [torch.sign, torch.Tensor.sign_])
def test_a_rule_may_return_its_direction(monkeypatch, rank, returning):
    def overwriting(grad):
        grad.sign_()

    results = []
    for function in (returning, overwriting):
        rule = type("Sign", (Rule,), {"direction": lambda self, grad, span, step, f=function: f(grad)})
        monkeypatch.setitem(RULES, "sign", rule)
        param = nn.Parameter(torch.zeros(16, 8))
        param.grad = randn(16, 8)
        GaLoreAdamW([param], lr=0.1, rank=rank, rule="sign").step()
        results.append(param.detach())
    assert results[0].any() and torch.equal(*results)
