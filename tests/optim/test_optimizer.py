import copy
import importlib
import importlib.util
import sys
import types

import pytest
import torch
from torch import nn

from galore_fp8 import GaLoreAdamW, galore_param_groups, project_gradients
from galore_fp8.optim.rules import RULES
from tests.optim.toy import QUALITY, assert_same, backward, build, everything, matrices, toy, train
from tests.support.accuracy import randn, relative_error

SHAPES = [(24, 16), (16, 24), (24, 16), (16, 16), (24, 16)]


@pytest.fixture
def galore_torch(monkeypatch):
    """Its optimizer, loaded past the package's __init__, which needs bitsandbytes."""
    spec = importlib.util.find_spec("galore_torch") or pytest.skip("galore-torch is not installed")
    package = types.ModuleType("galore_torch")
    package.__path__ = spec.submodule_search_locations
    monkeypatch.setitem(sys.modules, "galore_torch", package)
    return importlib.import_module("galore_torch.adamw").AdamW


@pytest.mark.parametrize("correct_bias", [True, False])
@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right", "full"])
def test_equals_galore_torch_with_a_scheduler_and_missing_gradients(
    real_device, galore_torch, proj_type, correct_bias
):
    results = []
    for kind, extra in ((galore_torch, {}), (GaLoreAdamW, {"refresh": "svd"})):
        params = [nn.Parameter(randn(*shape, device=real_device)) for shape in [*SHAPES, (7,), (5, 3), ()]]
        low_rank = {
            "params": params[:5],
            "rank": 4,
            "update_proj_gap": 3,
            "scale": 0.25,
            "proj_type": proj_type,
        }
        optimizer = kind(
            [{"params": params[5:]}, low_rank], 0.05, weight_decay=0.1, correct_bias=correct_bias,
            no_deprecation_warning=True, **extra,
        )  # fmt: skip
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(9):
            for i, param in enumerate(params):
                absent = (step, i) in {(0, 2), (3, 0), (4, 6)}
                param.grad = None if absent else randn(*param.shape, seed=10 * step + i, device=real_device)
            optimizer.step()
            scheduler.step()
        results.append(
            [[p, *(optimizer.state[p][key] for key in ("exp_avg", "exp_avg_sq", "step"))] for p in params]
        )
    assert_same(results[1], results[0], atol=1e-5)


def test_plain_groups_follow_torch_with_scale_on_the_rate(real_device):
    ours, theirs = toy(real_device), toy(real_device)
    train(ours, GaLoreAdamW([{"params": ours.parameters(), "scale": 0.5}], lr=0.02, eps=1e-12), range(5))
    train(theirs, torch.optim.Adam(theirs.parameters(), lr=0.01, eps=1e-12), range(5))
    assert_same(ours.state_dict(), theirs.state_dict(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"residual": True}, QUALITY])
def test_clipping_equals_scaling_the_gradients(options):
    # Under a small eps Adam would hardly notice the gradients' scale.
    (ours, optimizer), (theirs, reference), (automatic, clipping) = (
        build(eps=1e-3, max_grad_norm=norm, **options) for norm in (None, None, 0.05)
    )
    for step in range(3):
        backward(ours, step), backward(theirs, step)
        before = [p.grad.clone() for p in ours.parameters()]
        norm = optimizer.clip_grad_norm_(0.05)
        assert_same([p.grad for p in ours.parameters()], before)
        assert norm > 0.05
        torch.testing.assert_close(
            norm, nn.utils.clip_grad_norm_(theirs.parameters(), 0.05), rtol=1e-4, atol=0
        )
        for each in (optimizer, reference):
            each.step(), each.zero_grad()
    train(automatic, clipping, range(3))
    assert_same(ours.state_dict(), theirs.state_dict(), atol=1e-5)
    assert_same(automatic.state_dict(), ours.state_dict())


def test_the_norm_of_bf16_gradients_is_summed_in_fp32(real_device):
    weight = nn.Parameter(torch.zeros(300, 300, device=real_device, dtype=torch.bfloat16))
    weight.grad = randn(300, 300, device=real_device, dtype=torch.bfloat16)
    assert relative_error(GaLoreAdamW([weight]).clip_grad_norm_(1.0), weight.grad.double().norm()) < 1e-5


@pytest.mark.parametrize("cause", ["nan", "inf", "veto"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("full", {"residual": True, "carry_moments": True}),
        ("managed", {"moments": "8bit", "carry_moments": True}),
        ("hooked", {**QUALITY, "carry_moments": True}),
        ("managed", {"rank": "full", "rule": "muon", "moments": "8bit"}),
        ("managed", {"rule": "orthogonal_adam", "carry_moments": True}),
    ],
)
def test_a_skipped_refresh_step_changes_nothing(real_device, mode, options, cause):
    model, optimizer = build(real_device, mode=mode, gap=2, weight_decay=0.1, **options)
    train(model, optimizer, range(2))
    before = everything(model, optimizer)
    assert optimizer.refresh_due == ("rank" not in options)
    backward(model, 2, factor=1.0 if cause == "veto" else float(cause))
    norm = optimizer.clip_grad_norm_(None)
    if cause == "veto":
        optimizer.skip_unless(norm < 0)
    optimizer.step(), model.zero_grad()
    assert_same(everything(model, optimizer), before)
    train(model, optimizer, range(3, 6), clip=1.0)
    after = everything(model, optimizer)
    assert all(after[name].isfinite().all() for name in after)
    assert not any(torch.equal(after[name], before[name]) for name in model.state_dict())


@pytest.mark.parametrize("options", [{}, {"residual": True}, QUALITY])
def test_a_zero_gradient_leaves_the_weights_and_gives_a_basis(real_device, options):
    model, optimizer = build(real_device, proj_type="right", **options)
    backward(model, 0, factor=0.0)
    optimizer.step()
    assert_same(model.state_dict(), toy(real_device).state_dict())
    basis = optimizer.state[matrices(optimizer)[0]]["right"]
    assert_same(basis @ basis.T, torch.eye(4, device=real_device), atol=1e-5)


@pytest.mark.parametrize("group", [{}, {"rank": 2}])
def test_small_bf16_updates_survive_on_average(real_device, group):
    weight = nn.Parameter(torch.ones(256, 128, device=real_device, dtype=torch.bfloat16))
    exact = nn.Parameter(weight.detach().float())
    for param in (weight, exact):
        optimizer = GaLoreAdamW([{"params": [param], **group}], lr=1e-5 if not group else 1e-4, eps=1e-3)
        for _ in range(30):
            param.grad = torch.full_like(param, 0.01)
            optimizer.step()
    assert (1 - weight.float()).mean().item() == pytest.approx((1 - exact).mean().item(), rel=0.3)


def test_tf32_stays_close_and_leaves_torch_s_setting_alone(real_device):
    exact, fast = (train(*build(real_device, allow_tf32=allow), range(4)) for allow in (False, True))
    assert fast == pytest.approx(exact, rel=1e-3)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_cohorts_take_turns_evenly():
    model, optimizer = build(gap=6, cohorts=3)
    find_bases, refreshed = optimizer.find_bases, []
    positions = {weight: i for i, weight in enumerate(matrices(optimizer))}

    def recording(request):
        refreshed[-1].update(positions[weight.param] for weight in request.weights)
        return find_bases(request)

    optimizer.find_bases = recording
    for step in range(9):
        refreshed.append(set())
        due = optimizer.refresh_due
        train(model, optimizer, [step])
        assert due == bool(refreshed[-1])
    assert {step: due for step, due in enumerate(refreshed) if due} == {
        0: set(range(6)), 2: {2, 3}, 4: {4, 5}, 6: {0, 1}, 8: {2, 3},
    }  # fmt: skip


@pytest.mark.parametrize("mode", ["full", "managed"])
def test_the_chunk_size_does_not_show(monkeypatch, mode):
    results = []
    for elements in (2**25, 1):
        monkeypatch.setattr(RULES["adam"], "chunk_elements", elements)
        model, optimizer = build(dtype=torch.bfloat16, mode=mode, gap=2, cohorts=6, moments="8bit")
        train(model, optimizer, range(4))
        results.append(everything(model, optimizer))
    assert_same(*results)


def test_energy_kept_is_the_share_in_the_present_bases():
    model, optimizer = build(proj_type="right")
    train(model, optimizer, [0])
    assert optimizer.energy_kept() is None
    backward(model, 1)
    kept = sum((w.grad @ optimizer.state[w]["right"].T).square().sum() for w in matrices(optimizer))
    assert (
        relative_error(
            optimizer.energy_kept(), kept / sum(w.grad.square().sum() for w in matrices(optimizer))
        )
        < 1e-5
    )


def test_a_group_can_be_added_later_and_a_bad_one_leaves_no_trace():
    model = toy()
    low_rank, plain = galore_param_groups(model, 4)
    optimizer = GaLoreAdamW([plain])
    train(model, optimizer, range(2))
    with pytest.raises(ValueError, match="sideways"):
        optimizer.add_param_group({**low_rank, "proj_type": "sideways"})
    optimizer.add_param_group(low_rank)
    project_gradients(model, optimizer)
    train(model, optimizer, range(3))
    assert [optimizer.state[group["params"][0]]["step"] for group in optimizer.param_groups] == [5, 3]


def test_a_closure_and_a_deep_copy_take_the_same_step():
    model, optimizer = build()
    train(model, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    assert [twin_optimizer.step(lambda: backward(twin, 2))] == train(model, optimizer, [2])
    assert_same(everything(twin, twin_optimizer), everything(model, optimizer))


@pytest.mark.filterwarnings("error")
def test_a_rank_stops_at_a_weights_smaller_side():
    model = toy()
    groups = [{"params": [w], "rank": 99} for w in galore_param_groups(model, 99)[0]["params"]]
    optimizer = GaLoreAdamW(groups, residual=True)
    train(model, optimizer, range(2))
    assert optimizer.state[groups[0]["params"][0]]["right"].shape == (16, 16)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", -1), ("lr", float("nan")), ("betas", (0.9, 1.0)), ("rank", 0), ("rank", 0.25),
        ("update_proj_gap", 0), ("refresh", "qr"), ("moments", "4bit"), ("cohorts", 0), ("rule", "lion"),
        ("proj_type", "top"), ("residual", "no"), ("residual_share", 0),
    ],
)  # fmt: skip
def test_a_bad_option_is_named_at_construction(key, value):
    with pytest.raises(ValueError, match=f"{key} must be") as error:
        GaLoreAdamW([{"params": [nn.Parameter(torch.ones(8, 8))], "rank": 2, key: value}])
    assert repr(value) in str(error.value)


def test_unusable_parameters_are_named():
    with pytest.raises(ValueError, match=r"mlp.0.0.bias .* \(24,\)"):
        GaLoreAdamW([{"params": toy().named_parameters(), "rank": 2}])
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="sparse"):
        GaLoreAdamW(table.parameters()).step()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "options"), [("full", {"residual": True}), ("managed", {}), ("managed", QUALITY)]
)
def test_no_step_waits_for_the_device_not_even_a_refresh(mode, options):
    model, optimizer = build("cuda", mode=mode, gap=2, carry_moments=True, **options)
    train(model, optimizer, range(3), clip=1.0)
    for step in range(3, 5):
        backward(model, step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.skip_unless(optimizer.clip_grad_norm_(1.0) < 100)
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[matrices(optimizer)[0]]["step"] == 5


def test_a_group_cannot_set_the_clipping():
    with pytest.raises(ValueError, match="max_grad_norm is an argument of the optimizer"):
        GaLoreAdamW([{"params": [torch.zeros(2, requires_grad=True)], "max_grad_norm": 1.0}])


@pytest.mark.parametrize("rank", [None, 2])
def test_fp16_parameters_step_as_fp64_adam_does_where_the_square_underflows(real_device, rank):
    param = torch.zeros(3, 3, dtype=torch.float16, device=real_device, requires_grad=True)
    exact = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
    ours = GaLoreAdamW([{"params": [param], "rank": rank, "refresh": "svd"}], lr=1e-3, eps=1e-8)
    for weight, optimizer in ((param, ours), (exact, torch.optim.Adam([exact], lr=1e-3, eps=1e-8))):
        for _ in range(20):
            weight.grad = torch.diag(torch.tensor([2e-3, 1e-3, 0])).to(weight)
            optimizer.step()
    assert (param.cpu() - exact).abs().max() <= 20 * 2**-11 * exact.abs().max()  # a rounding each step
