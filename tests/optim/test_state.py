import io
import json

import pytest
import safetensors.torch
import torch

from tests.optim.toy import QUALITY, assert_same, backward, build, everything, matrices, train
from tests.support.accuracy import relative_error

VARIANTS = [
    {"mode": "full", "residual": True, "moments": "fp32"},
    {"mode": "managed", "moments": "8bit", "carry_moments": True, "proj_type": "full"},
    {"mode": "hooked", **QUALITY},
    {"mode": "managed", "rank": "full", "rule": "muon", "moments": "8bit"},
]


def through_torch(model, optimizer, new_model, new_optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    new_optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))


def through_safetensors(model, optimizer, new_model, new_optimizer):
    tensors, meta = optimizer.export_state(model)
    data = safetensors.torch.save(
        {name: tensor.contiguous().cpu().clone() for name, tensor in tensors.items()}
    )
    new_optimizer.import_state(new_model, safetensors.torch.load(data), json.loads(json.dumps(meta)))


@pytest.mark.parametrize("transfer", [through_torch, through_safetensors])
@pytest.mark.parametrize("stop", [0, 3, 4])
@pytest.mark.parametrize("options", VARIANTS, ids=lambda options: options["mode"])
def test_resumes_bit_for_bit(real_device, options, stop, transfer):
    first, second = (build(real_device, torch.bfloat16, cohorts=2, **options) for _ in range(2))
    train(*first, range(stop), clip=0.5)
    train(*second, range(20, 22))  # Whatever it held must not show.
    second[0].load_state_dict(first[0].state_dict())
    transfer(*first, *second)
    for run in (first, second):
        train(*run, range(stop, 7), clip=0.5)
    assert_same(everything(*second), everything(*first))


def test_a_full_rank_state_brings_no_bases_to_measure():
    model, optimizer = build(rank="full", rule="muon")
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    backward(model, 1)
    assert optimizer.energy_kept() is None


def test_loading_restores_the_rate_and_a_scheduler_still_reaches_it():
    model, optimizer = build(lr=0.5)
    optimizer.load_state_dict(build(lr=0.125)[1].state_dict())
    assert [group["lr"] for group in optimizer.param_groups] == [0.125, 0.125]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(model, optimizer, [0])
    assert_same(model.state_dict(), build()[0].state_dict())


def test_loading_its_own_state_as_accelerate_does_keeps_values_and_addresses():
    model, optimizer = build(mode="managed")
    train(model, optimizer, range(2))
    before, views = everything(model, optimizer), optimizer.export_state(model)[0]
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(everything(model, optimizer), before)
    train(model, optimizer, range(2, 6))
    assert_same(views, optimizer.export_state(model)[0])


def test_moments_wait_for_the_first_step_and_are_low_rank():
    model, optimizer = build(mode="managed")
    optimizer.initialize_bases(lambda: backward(model, 0))
    assert {name.split("/")[1] for name in optimizer.export_state(model)[0]} == {"left", "right"}
    train(model, optimizer, [0])
    assert [optimizer.state[w]["exp_avg"].shape for w in matrices(optimizer)[:3]] == [
        (24, 4),
        (4, 24),
        (16, 4),
    ]


@pytest.mark.parametrize("transfer", [through_torch, through_safetensors])
@pytest.mark.parametrize(
    "change", [{"rank": 2}, {"moments": "8bit"}, {"rule": "orthogonal"}, {"proj_type": "left"}]
)
def test_a_state_of_another_layout_is_refused(transfer, change):
    saved = build()
    train(*saved, [0])
    with pytest.raises(
        ValueError, match=next(iter(change)) if transfer is through_torch else r"mlp\.0\.0\.weight"
    ):
        transfer(*saved, *build(**change))


def test_foreign_newer_and_incomplete_states_are_refused_with_nothing_changed():
    model, optimizer = build()
    train(model, optimizer, [0])
    before, (tensors, meta) = everything(model, optimizer), optimizer.export_state(model)
    with pytest.raises(ValueError, match="not written by this optimizer"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="version 3"):
        optimizer.import_state(model, tensors, meta | {"version": 3})
    del tensors["head.bias/exp_avg"]
    with pytest.raises(ValueError, match=r"head\.bias/exp_avg"):
        optimizer.import_state(model, tensors, meta)
    assert_same(everything(model, optimizer), before)


def test_version_1_kept_the_orthogonal_rules_8_bit_momentum_in_bf16_and_still_loads():
    old, new = build(rule="orthogonal", moments="bf16"), build(rule="orthogonal", moments="8bit")
    train(*old, range(2))
    tensors, meta = old[1].export_state(old[0])
    train(*new, range(1))
    plain, plain_meta = new[1].export_state(new[0])  # The other parameters' moments were in 8 bits then too.
    for name, entry in plain_meta["parameters"].items():
        if "momentum_codes_v1" not in entry["fields"]:
            meta["parameters"][name] = entry
    with pytest.raises(ValueError, match="momentum_codes_v1"):
        new[1].import_state(new[0], plain | tensors, meta)
    new[1].import_state(new[0], plain | tensors, meta | {"version": 1})
    for before, after in zip(old[1].matrix_buckets, new[1].matrix_buckets, strict=True):
        assert relative_error(after.rule.coded.to_float(), before.rule.momentum) < 2**-7
        assert [slot.steps for slot in after.slots] == [2] * len(after.slots)
