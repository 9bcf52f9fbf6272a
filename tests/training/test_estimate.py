import gc
import re

import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.smoke import preflight, probe
from galore_fp8.training.build import build
from galore_fp8.training.estimate import OVERHEAD, Sizes, estimate, model_without_data, peak_bytes
from galore_fp8.training.step import Stepper
from tests.support.optimizers import ADAM, RESIDUAL, STRIPES
from tests.support.runs import planned

# A gap of 4, so that five steps refresh every cohort.
BASE = "model=llama_60m model.num_hidden_layers=4 data=random data.path=random:4096 optim.update_proj_gap=4"
BATCH = "train.seq_len=256 train.micro_batch_size=16"
EXPERTS = "model.model_type=qwen3_moe model.num_experts=16 model.num_experts_per_tok=4"
EXPERTS += " model.moe_intermediate_size=256"
CASES = [
    ADAM,
    f"{ADAM} model.dtype=bf16 train.grad_accum=2",
    f"{ADAM} precision=bf16 model.num_key_value_heads=4 model.tie_word_embeddings=true",
    "optim=galore",
    "model.model_type=qwen3 model.vocab_size=151936 model.dtype=bf16",
    f"{STRIPES} model.dtype=bf16",
    RESIDUAL,
    "optim=muon model.dtype=bf16",
    "optim=adamw precision=bf16",
    "model.dtype=8bit optim.moments=8bit optim.lean=true optim.track_drift=true train.reuse_weights=false",
    f"{ADAM} model.activation_checkpointing=true optim.moments=8bit train.reuse_weights=false",
    f"{EXPERTS} model.dtype=bf16",
    f"{EXPERTS} model.dtype=bf16 model.num_hidden_layers=8 model.num_experts=64 optim.expert_rank=8",
    f"{EXPERTS} model.dtype=8bit model.activation_checkpointing=true train.reuse_weights=false",
]


def total(*overrides):
    config = planned(*overrides)
    return sum(estimate(config, model_without_data(config)).values())


def train_over_a_gap(config):
    stepper = Stepper(build(config))
    for step in range(1, 6):
        stepper(step)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real allocator is tested instead")
@pytest.mark.parametrize("case", CASES)
def test_it_is_within_a_tenth_of_what_the_trainer_allocates(case):
    pytest.importorskip("triton")
    from tests.support.dry_run import dry_run

    overrides = f"{BASE} {BATCH} {case} train.cuda_graph=false".split()
    with dry_run() as allocations:
        train_over_a_gap(load_config(overrides))
    assert total(*overrides) - OVERHEAD == pytest.approx(allocations.peak, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["false", "true"])
def test_it_is_within_a_tenth_of_what_the_gpu_reserves(graph):
    overrides = f"{BASE} train.seq_len=256 train.micro_batch_size=256 train.cuda_graph={graph}".split()
    overrides += [*STRIPES.split(), "train.eval_sequences=0"]
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    train_over_a_gap(load_config(overrides))
    assert total(*overrides) == pytest.approx(torch.cuda.max_memory_reserved() - before, rel=0.1)


@pytest.mark.parametrize(
    "case",
    [
        "optim=adamw optim.moments=bf16",
        "optim=muon optim.moments=8bit",
        "model.dtype=8bit optim.moments=8bit optim.lean=true optim.track_drift=true",
        f"{RESIDUAL} model.tie_word_embeddings=true",
        f"{ADAM} optim.moments=8bit model.dtype=bf16",
        f"{ADAM} optim.proj_type=full model.num_key_value_heads=2",
    ],
)
def test_the_state_is_counted_as_the_optimizer_holds_it(case):
    config = load_config(["data=random", "data.path=random:64", "train.micro_batch_size=1", *case.split()])
    run = build(config)
    Stepper(run)(1)
    sizes = Sizes(config, run.model_config)
    assert sizes.held["weights"] == sum(weight.nbytes for weight in run.model.weights())
    assert sizes.held["gradients"] == sum(grad.nbytes for _, grad in run.optimizer.named_gradients(run.model))
    state, _ = run.optimizer.export_state(run.model)
    assert sizes.held["moments"] + sizes.held["bases"] == sum(t.nbytes for t in state.values())


@pytest.mark.parametrize(("overrides", "gib"), [([], 23), (["optim.rank=256"], 18)])
def test_the_24_gb_preset_fits_its_budget(overrides, gib):
    assert total("experiment=7b_24gb", *overrides, f"train.memory_limit_gib={gib}") < gib * 2**30


@pytest.mark.parametrize(
    ("experiment", "gib"),
    [
        ("7b_16gb", 15),
        ("7b_12gb", 11),
        ("32b_80gb", 76),
        ("70b_h200", 136),
        ("moe_7b_42gb", 42.5),
        ("30b_a3b_80gb", 76),
    ],
)
def test_the_8_bit_experiments_fit_their_budgets(experiment, gib):
    assert total(f"experiment={experiment}") < gib * 2**30


@pytest.mark.skipif(torch.cuda.is_available(), reason="the allocations are counted on a CPU")
@pytest.mark.parametrize("rank", [1024, 256])
def test_the_preflight_fits_beside_the_model_wherever_training_does(rank, monkeypatch):
    pytest.importorskip("triton")
    from tests.support.dry_run import dry_run

    def take_the_memory_only(self, measure=probe.Probe.error):
        measure(self)
        return 0.0

    monkeypatch.setattr(probe, "CPU_TOKENS", probe.GPU_TOKENS)
    monkeypatch.setattr(
        probe.Inputs, "normal", lambda _, *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype)
    )
    monkeypatch.setattr(probe.Probe, "error", take_the_memory_only)
    overrides = ["experiment=7b_24gb", f"optim.rank={rank}", "model.num_hidden_layers=2"]
    with dry_run() as allocations:
        run = build(planned(*overrides))
        preflight(run.model_config, "fp8", run.world.device)
    assert allocations.peak < total(*overrides) - OVERHEAD


def test_the_command_reads_no_data_and_its_parts_add_up(tmp_path, capsys):
    arguments = ["model=llama_7b", f"data.path={tmp_path}/absent.txt", "data.tokenizer=bpe:32000"]
    assert main(["estimate", *arguments, "train.memory_limit_gib=8"]) == 0
    printed = capsys.readouterr().out
    *parts, peak = map(float, re.findall(r"([\d.]+) GiB$", printed, re.MULTILINE))
    assert "6,738,415,616 parameters" in printed  # Llama 2 7B's count
    assert parts[0] == round(4 * 6_738_415_616 / 2**30, 2)
    assert sum(parts) == pytest.approx(peak, abs=0.05)
    assert "above train.memory_limit_gib=8" in printed


def test_fsdp_keeps_no_copies_of_the_weights_whatever_is_asked():
    asked, declined = (
        total(*BASE.split(), "parallel=fsdp", f"train.reuse_weights={x}") for x in ("true", "false")
    )
    assert asked == declined


def test_fsdp_counts_what_it_gathers_and_8_bit_weights_only_once():
    config = load_config(["experiment=70b_h200", "parallel=fsdp"])
    model = model_without_data(config)
    assert not any("gather" in part for part in estimate(config, model))
    # However many ranks there are, each has the embedding and the head whole, and two layers.
    sizes, layer = Sizes(config, model), 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    assert peak_bytes(sizes, 10**6) > 2 * 2 * 128256 * 8192 + 2 * layer
    assert 2 * peak_bytes(sizes, 2) - peak_bytes(sizes, 1) > peak_bytes(sizes, 10**6) + 2 * layer


def test_it_says_which_presets_and_ranks_fit_a_card(capsys):
    assert main(["estimate", "experiment=bench_7b", "--card", "24"]) == 0
    printed = capsys.readouterr().out
    limit = re.search(r"each with (\S+):", printed)[1]
    rows = re.findall(r"^(optim=.*?) +([\d.]+) +(yes|no) ", printed, re.MULTILINE)
    assert len(rows) == 7 and {fits for *_, fits in rows} == {"yes", "no"}
    for choice, peak, fits in rows[5:]:
        expected = total("experiment=bench_7b", *choice.split(), limit) / 2**30
        assert float(peak) == round(expected, 1) and fits == "yes"


def test_a_card_that_no_choice_fits_gets_advice(capsys):
    assert main(["estimate", "model=llama_7b", "train.seq_len=2048", "--card", "16"]) == 0
    assert "it would fit with model.dtype=8bit" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("given", ["model=moe_tiny", "parallel=fsdp", "optim.rule=adam"])
def test_the_choices_for_a_card_leave_out_the_one_that_is_refused(given, capsys):
    assert main(["estimate", given, "--card", "8"]) == 0
    rows = re.findall(r"^optim=.*", capsys.readouterr().out, re.MULTILINE)
    assert len(rows) == 6 and not any("momentum" in row for row in rows)
