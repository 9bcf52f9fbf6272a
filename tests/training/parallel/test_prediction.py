"""The estimate's bytes against those that real ranks send, and its times against measured steps."""

import functools

import pytest

from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.training.estimate import Sizes, model_without_data
from galore_fp8.training.plan import fit_to_memory
from galore_fp8.training.prediction import predict, sent_bytes
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import DDP, FSDP, SMALL, losses, small_config, small_run

MUON = {"optim.rule": "muon", "optim.rank": "full"}
EXPERTS = {
    "model.model_type": "qwen3_moe", "model.num_experts": 4, "model.num_experts_per_tok": 2,
    "model.moe_intermediate_size": 16,
}  # fmt: skip
BLOCKS = {"precision": "fp8", "model.dtype": "bf16", "model.hidden_size": 256, "model.intermediate_size": 128}
METHODS = {
    "default": {},
    "muon": MUON,
    "adamw": {"optim.method": "adamw"},
    "stripe": {"optim.residual": True, "optim.residual_share": 0.25},
    "experts": EXPERTS,
}
CASES = {f"{name} {s['parallel.strategy']}": s | each for name, each in METHODS.items() for s in (DDP, FSDP)}
CASES |= {"momentum": DDP | MUON | {"optim.gradient": "momentum"}, "fp8": FSDP | BLOCKS}
SPANS = {"model.activation_checkpointing": True, "model.checkpoint_span": 2, "model.num_hidden_layers": 8}
CASES["spans"] = FSDP | SPANS


def count_each():
    counts, gap = {}, SMALL["optim.update_proj_gap"]
    for name, settings in CASES.items():
        stepper = Stepper(small_run(settings))
        losses(stepper, [1])
        before = stepper.run.parallel.bytes_sent
        losses(stepper, range(2, 2 + gap))
        counts[name] = (stepper.run.parallel.bytes_sent - before) / gap
    return counts


@functools.cache
def counted():
    return run_ranks(2, count_each)[0]


def sizes_of(config):
    return Sizes(config, model_without_data(config))


def predicted(settings, ranks, bytes_per_s):
    config = load_config(settings.split())
    return predict(config, model_without_data(config), ranks, bytes_per_s)


@pytest.mark.parametrize("case", CASES)
def test_the_bytes_are_those_that_two_ranks_send(case):
    """It leaves out the sums of norms, which only a model this small notices."""
    expected = sent_bytes(sizes_of(small_config(CASES[case])), 2, orthogonal_bytes=4)
    assert expected == pytest.approx(counted()[case], rel=0.03)


@pytest.mark.parametrize(
    ("settings", "tokens_per_s"),
    [
        ("experiment=bench_7b", 26_129),
        ("experiment=bench_7b optim=galore_c4", 27_020),
        ("experiment=bench_7b optim.rank=1024 optim.rule=adam optim.gradient=full", 20_709),
        ("experiment=bench_1b", 93_065),
        ("experiment=bench_1b optim=galore_c4", 109_143),
        ("experiment=7b_12gb", 18_334),
        ("experiment=7b_16gb", 13_506),
        ("experiment=7b_24gb", 18_398),
    ],
)
def test_one_gpu_is_within_a_tenth_of_the_measured_speed(settings, tokens_per_s):
    step = predicted(settings, 1, 1.0)
    assert step.quickest == step.slowest == pytest.approx(step.tokens / tokens_per_s, rel=0.1)


def test_the_ranks_share_a_fixed_batch_and_a_slow_wire_bounds_the_step():
    alone, eight, many = (predicted("experiment=bench_1b train.batch_size=128", n, 1e8) for n in (1, 8, 64))
    assert (alone.tokens, eight.tokens, many.tokens) == (128 * 2048, 128 * 2048, 64 * 8 * 2048)
    assert eight.quickest == eight.sent_bytes / 1e8
    assert alone.slowest / 8 < eight.slowest - eight.quickest < alone.slowest / 6


def test_under_a_limit_the_ranks_get_the_plan_that_they_would_train_with():
    settings = "experiment=7b_24gb parallel=fsdp"
    config = load_config(settings.split())
    running = sizes_of(fit_to_memory(config, model_without_data(config), 8))
    step = predicted(settings, 8, 1.0)
    assert step.sent_bytes == sent_bytes(running, 8) and step.peak_bytes < 23 * 2**30
    assert predicted(settings, 64, 1.0).tokens == 64 * 2048


def test_the_command_marks_it_as_a_prediction(capsys):
    assert main(["estimate", "model=llama_60m", "parallel=fsdp", "--bandwidth", "37"]) == 0
    _, table = capsys.readouterr().out.split("A prediction, not a measurement")
    rows = {line.split()[0]: line.split() for line in table.splitlines()}
    assert rows["8"][4] == rows["64"][4] == "37"
    assert main(["estimate", "--bandwidth", "0"]) != 0
