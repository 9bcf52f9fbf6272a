import importlib.util
import json
from types import SimpleNamespace

import pytest
import torch

from galore_fp8.cli.bench import plan_jobs
from galore_fp8.cli.main import main
from galore_fp8.tools.bench.timing import speed
from galore_fp8.tools.bench.training import ours, peers, results, torchao_experts
from galore_fp8.tools.bench.training.jobs import CONTENDERS, WORKLOADS, Job, measure_jobs
from galore_fp8.tools.bench.training.profile import breakdown
from galore_fp8.training.build import build, model_config, outline_model
from galore_fp8.training.estimate import Sizes
from galore_fp8.training.floors import Ceilings, floors
from galore_fp8.training.step import Stepper
from tests.support.runs import small_config

SMALL = ["model.hidden_size=32", "model.intermediate_size=64", "train.seq_len=8"]


def job(*words, profile=False):
    (only,) = plan_jobs(list(words), 2, profile)
    return only


def test_the_refreshes_are_spread_over_the_gap():
    row = speed(1000, plain=[1.0, 1.0, 9.0], refreshing=[2.0], frequency=8 / 200)
    assert row["tokens_per_s"] == pytest.approx(200 * 1000 / (192 * 1.0 + 8 * 2.0))
    assert row["refresh_share"] == pytest.approx(8 / 208)
    assert row["plain_tokens_per_s"] == 1000


def test_every_workload_and_contender_composes():
    every = f"1b:{','.join(CONTENDERS)}"
    jobs = plan_jobs(["data.path=random:99", *(f"{name}:default" for name in WORKLOADS), every], 4, False)
    assert {job.contender for job in jobs} == set(CONTENDERS)
    assert len(jobs) == len(WORKLOADS) + len(CONTENDERS) - 1


def test_an_override_goes_to_the_case_before_it_or_else_to_all():
    first, second = plan_jobs(["seed=3", "1b:default", "optim.rank=64", "7b:torchao"], 4, False)
    assert (first.workload, first.config.seed, first.config.optim.rank) == ("1b seed=3 optim.rank=64", 3, 64)
    assert (second.workload, second.config.seed, second.config.optim.rank) == ("7b seed=3", 3, "auto")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["8b"], "workload '8b'"),
        (["tiny:ours"], "contender 'ours'"),
        (["tiny", "optim.rnk=1"], "optim.rnk"),
        (["tiny", "optim.rule=absent"], "optim.rule"),
        (["--whole", "tiny:compiled", "model.pretrained=folder"], "loads no model.pretrained"),
        (["--whole", "tiny:torchao_muon", "data.mask_documents=true"], "data.mask_documents"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(words, named, tmp_path, capsys):
    assert main(["bench", "training", *words, "--out", str(tmp_path / "out")]) == 2
    assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("gap", "cohorts"), [(10, 2), (2, 8)])
def test_ours_times_a_refresh_and_counts_as_many_as_a_real_run_has(gap, cohorts):
    chosen = job("tiny:default", *SMALL, f"optim.update_proj_gap={gap}", f"optim.cohorts={cohorts}")
    row = ours.measure(chosen)
    stepper, due = Stepper(build(chosen.config)), []
    for step in range(1, gap + 1):
        stepper(step)
        due.append(stepper.run.optimizer.refresh_due)
    assert row["refresh_frequency"] == sum(due) / gap
    assert row["refresh_seconds"]
    assert row["tokens_per_step"] == 2 * 2 * 8


@pytest.mark.skipif(importlib.util.find_spec("galore_torch") is None, reason="galore-torch is not installed")
def test_galore_torch_does_one_svd_a_shape_and_learns(monkeypatch):
    from galore_fp8.tools.bench.training import peers

    shapes, svd = [], torch.linalg.svd
    monkeypatch.setattr(torch.linalg, "svd", lambda x, **options: shapes.append(x.shape) or svd(x, **options))
    row = peers.measure(job("tiny:galore_torch", "model.hidden_size=160", "train.seq_len=8"))
    assert sorted(shape for shape in shapes if 160 in shape) == [(160, 160), (160, 384), (384, 160)]
    assert row["tokens_per_s"] < row["plain_tokens_per_s"]
    assert row["loss"] < 5.5  # ln 256, from which it starts


def test_kernels_are_told_apart_by_name_and_by_place():
    order = [
        ("add_rms_norm_kernel", "norm"),
        ("fp8_gemm_hopper", "layer GEMMs"),
        ("cudnn_sdpa_fprop", "attention"),
        ("nvjet_tst_128x256", "layer GEMMs"),
        ("add_rms_norm_kernel", "norm"),
        ("nvjet_tst_128x256", "head GEMMs"),
        ("cross_entropy_kernel", "cross-entropy"),
        ("cutlass_gemm", "head GEMMs"),
        ("elementwise", "other"),
        ("rms_norm_backward_kernel", "norm"),
        ("quantize_kernel", "quantize"),
        ("decode_kernel", "quantize"),
        ("spin_kernel(long)", "optimizer"),
        ("nvjet_tst_128x256", "optimizer"),
    ]
    profile = breakdown([(name, 2.0**i) for i, (name, _) in enumerate(order)], 2.0**15, {"norm": 1.0})
    expected = {family: sum(2.0**i for i, (_, f) in enumerate(order) if f == family) for _, family in order}
    assert {row["family"]: row["seconds"] for row in profile["families"]} == expected
    assert profile["busy"] == pytest.approx(0.5, abs=1e-3)
    assert profile["kernels"][0]["family"] == "optimizer"


def test_the_gemm_floors_of_full_gradients_are_six_flops_a_parameter():
    config = job("7b:muon").config
    model = model_config(config, 32000)
    least = floors(Sizes(config, model), Ceilings(1.0, 1.0, 1.0))
    assert least["layer GEMMs"] + least["head GEMMs"] == 32768 * outline_model(
        config, model, "fp8"
    ).flops_per_token(0)


@pytest.mark.parametrize("key", ["model.checkpoint_span=1", "model.checkpoint_span=2", "model.fused=false"])
def test_the_gemm_floor_grows_by_what_checkpointing_really_recomputes(on_the_cpu, key):
    def counted_and_floor(*keys):
        run = build(job("tiny:muon", "precision=bf16", *keys).config)
        stepper = Stepper(run)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True
        ) as seen:
            stepper(1)
        least = floors(Sizes(run.config, run.model_config), Ceilings(1.0, 1.0, 1.0))
        return sum(each.flops for each in seen.events() if each.name.endswith("mm")), least["layer GEMMs"]

    plain, lean = counted_and_floor(), counted_and_floor("model.activation_checkpointing=true", key)
    assert lean[0] - plain[0] == lean[1] - plain[1] > 0


def test_those_of_a_mixture_count_the_experts_that_a_token_meets():
    config = job("moe_7b:muon").config
    model = model_config(config, 32000)
    least, routers = floors(Sizes(config, model), Ceilings(1.0, 1.0, 1.0)), 6 * 16 * 64 * 2048
    counted = outline_model(config, model, "fp8").flops_per_token(0) - routers
    assert least["layer GEMMs"] + least["head GEMMs"] == 65536 * counted
    assert counted == 6 * 2048 * (16 * (4 * 2048 + 8 * 3 * 1024) + 32000)


def test_the_peer_of_a_mixture_trains_every_weight_on_grouped_gemms(monkeypatch):
    monkeypatch.setattr(peers, "_compile", lambda model: peers._own_loss)
    sizes = ["model=moe_tiny", "data.path=random:64", "train.batch_size=4", "train.memory_limit_gib=null"]
    trainer = peers._Trainer(job("moe_7b:grouped", *sizes, *SMALL))
    trainer.make_optimizer()
    before = [param.detach().clone() for param in trainer.model.parameters()]
    trainer.find_gradients()
    trainer.update(100)
    assert trainer.model.config._experts_implementation == "grouped_mm"
    router, groups = trainer.model.model.layers[0].mlp.gate.weight, trainer.optimizers[0].param_groups
    shares = [group["share"] for group in groups if any(param is router for param in group["params"])]
    assert shares == [trainer.config.optim.router_scale]
    assert not any(map(torch.equal, before, trainer.model.parameters()))


@pytest.mark.parametrize("tokens", [1, 16, 37])
def test_the_padding_for_torchao_leaves_a_mixture_and_its_gradients_as_they_are(tokens):
    torch.manual_seed(tokens)
    shapes = [(tokens, 8), (tokens, 2), (5, 12, 8), (5, 8, 6)]
    x, weights, gate_up, down = leaves = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    chosen = torch.rand(tokens, 4).topk(2).indices  # The last expert is idle.

    def product(rows, weight, ends):
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        assert all(size > 0 and size % 16 == 0 for size in sizes)
        return torch.cat([part @ w.T for part, w in zip(rows.split(sizes), weight, strict=True)])

    found = torchao_experts.mix(
        SimpleNamespace(gate_up_proj=gate_up, down_proj=down), x, chosen, weights, product
    )
    gate, up = torch.einsum("td,tkwd->tkw", x, gate_up[chosen]).chunk(2, 2)
    expected = torch.einsum("tkw,tkdw,tk->td", gate * gate.sigmoid() * up, down[chosen], weights)
    grad = torch.randn_like(x)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, grad)] for y in (found, expected)))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_qlora_trains_adapters_in_every_layer_over_half_a_byte_a_weight(family):
    pytest.importorskip("peft")
    trainer = peers._Trainer(job("tiny:qlora", f"model.model_type={family}", "model.num_hidden_layers=3"))
    trainer.make_optimizer()
    before = {name: param.detach().clone() for name, param in trainer.model.named_parameters()}
    trainer.find_gradients()
    trainer.update(100)
    moved = {name for name, param in trainer.model.named_parameters() if not torch.equal(param, before[name])}
    assert moved == {name for name in before if "lora_B" in name} and len(moved) == 3 * 7
    matrices = [m for name, m in trainer.model.named_modules() if name.endswith("_proj")]
    assert all(2 * m.base_layer.weight.nbytes == m.in_features * m.out_features for m in matrices)


def test_new_figures_replace_old_ones_but_a_crash_does_not():
    old = {"device": "A", "workload": "7b", "contender": "torchao", "status": "ok", "tokens_per_s": 1}
    new, elsewhere = old | {"tokens_per_s": 2}, old | {"device": "B"}
    assert results.merge([old, elsewhere], new) == [elsewhere, new]
    assert results.merge([old], old | {"status": "failed: x"}) == [old]
    assert results.merge([old | {"whole": True}], new) == [old | {"whole": True}, new]
    assert results.by_workload([old, elsewhere]) == {"7b": [elsewhere]}


def test_the_best_peer_trains_every_weight():
    speeds = {"default": 600, "trl_lora": 400, "trl_adamw": 200}
    rows = [
        {"contender": name, "status": "ok", "tokens_per_s": each, "plain_tokens_per_s": each}
        for name, each in speeds.items()
    ]
    assert "3.00" in results.table("8b_chats", rows).splitlines()[1]


def test_a_job_that_hangs_is_given_up():
    ((_, row),) = measure_jobs([job("tiny:default")], wave=1, timeout=0.01)
    assert row == {"status": "timed out"}


def test_the_command_adds_to_earlier_figures_and_outlives_a_failure(tmp_path, capsys):
    earlier = {"workload": "tiny", "contender": "liger", "status": "not installed"}
    results.write_rows(tmp_path, [earlier])
    # No check of the config opens the data, so this fails only in the job's own process.
    cases = ["tiny:default", f"data.path={tmp_path / 'absent.txt'}", "tiny:muon", *SMALL]
    assert main(["bench", "training", *cases, "--steps", "1", "--out", str(tmp_path)]) == 1
    kept, failed, measured = json.loads((tmp_path / "training.json").read_text())["rows"]
    assert kept == earlier
    assert failed["status"].startswith("failed: ")
    assert "absent.txt" in failed["status"]
    assert f"{measured['tokens_per_s']:,.0f}" in capsys.readouterr().out
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_a_profile_finds_every_family():
    row = ours.measure(job("60m:default", "model.num_hidden_layers=2", profile=True))
    families = {family["family"]: family for family in row["profile"]["families"]}
    assert {
        "layer GEMMs",
        "attention",
        "head GEMMs",
        "norm",
        "swiglu",
        "rope",
        "optimizer",
    } <= families.keys()
    assert "floor" in results.profile_table(row | {"workload": "60m", "contender": "default"})


@pytest.mark.parametrize("peer", ["compiled", "torchao_muon"])
def test_a_peers_whole_run_ends_near_ours_under_the_same_settings(peer, tmp_path, monkeypatch):
    """Uncompiled and without torchao, which leaves the rates, the schedule and the data to compare."""
    build_model = peers._model
    monkeypatch.setattr(peers, "_model", lambda name, *others: build_model("plain", *others))
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *args, **options: None)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    preset = CONTENDERS[peer].overrides
    config = small_config(tmp_path, preset, "optim.rank=full", "optim.lr=0.01", "train.steps=12")
    theirs, own = (side.train(Job("tiny", peer, config, 1, False, True)) for side in (peers, ours))
    assert theirs["val_loss"] == pytest.approx(own["val_loss"], abs=0.25) and own["val_loss"] < 4
    assert theirs["run_seconds"] > 0


@pytest.mark.parametrize("side", [ours, peers])
def test_a_whole_run_takes_its_epochs_and_otherwise_repeats_no_text(side, tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "_compile", lambda model: peers._own_loss)
    (tmp_path / "a.txt").write_text("Call me Ishmael. " * 8)
    words = ["quality:compiled", f"data.path={tmp_path / 'a.txt'}", "data.tokenizer=bytes", *SMALL]
    words += ["model.num_hidden_layers=1", "train.micro_batch_size=4", "train.batch_size=4", "precision=fp32"]
    with pytest.raises(ValueError, match="passes over the text"):
        side.train(job(*words)._replace(whole=True))
    row = side.train(job(*words, "train.epochs=2")._replace(whole=True))
    assert row["run_seconds"] * row["tokens_per_s"] == pytest.approx(2 * 15 * 8, abs=4 * 8)
