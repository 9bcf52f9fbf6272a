import logging
import re

import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.errors import TrainingError
from galore_fp8.training import loop, plan, resume
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.estimate import estimate, model_without_data
from galore_fp8.training.folder import read_run
from galore_fp8.training.plan import PLANNED_KEYS, differences, fastest, least_change, spell
from tests.support.runs import planned

LARGE = ("experiment=bench_7b", "model.num_hidden_layers=8")
# A step's activations take more memory here than the weights and the allocator.
SMALL = (
    "data=random data.path=random:64 model.hidden_size=32 model.intermediate_size=2048 precision=fp32 "
    "train.seq_len=32 train.batch_size=16 train.steps=4 train.eval_sequences=0 train.preflight=false "
    "optim.update_proj_gap=2 checkpoint.every=2 logger=none"
)


def gib(config):
    return sum(estimate(config, model_without_data(config)).values()) / 2**30


def small(folder, *overrides):
    return load_config([*SMALL.split(), f"run_dir={folder}", *overrides])


def between_the_extremes(folder):
    most, least = (gib(small(folder, f"train.micro_batch_size={size}")) for size in (16, 1))
    return f"train.memory_limit_gib={(most + least) / 2}"


def test_less_memory_takes_more_savings_and_changes_neither_batch_nor_method():
    plans = {limit: planned(*LARGE, f"train.memory_limit_gib={limit}") for limit in (60, 16, 11, 9)}
    for limit, config in plans.items():
        assert gib(config) < limit and config.train.sequences(1) == 16
        assert differences(load_config(LARGE), config).keys() <= {*PLANNED_KEYS, "train.memory_limit_gib"}
    assert [config.model.activation_checkpointing for config in plans.values()] == [False, False, False, True]
    assert [config.train.reuse_weights for config in plans.values()] == [True, True, False, False]
    assert plans[60].train.micro_batch_size == 16 > plans[16].train.micro_batch_size


@pytest.mark.parametrize(
    "given",
    [
        "train.micro_batch_size=2",
        "train.grad_accum=3",
        "train.reuse_weights=false",
        "model.activation_checkpointing=true model.checkpoint_span=3",
    ],
)
def test_what_the_user_gave_stays(given):
    overrides = [*LARGE, *given.split(), "train.memory_limit_gib=60"]
    asked, config = load_config(overrides), planned(*overrides)
    assert config.given() == asked.given() and asked.given().keys.items() <= config.flat().items()
    assert config.train.sequences(1) == asked.train.sequences(1)


def test_a_card_without_fp8_gets_the_plan_of_bf16(monkeypatch):
    overrides = ["experiment=bench_1b", "train.memory_limit_gib=21"]
    in_fp8, in_bf16 = planned(*overrides), planned(*overrides, "precision=bf16")
    monkeypatch.setattr(plan, "supports_fp8", lambda device: False)
    config = planned(*overrides)
    assert differences(config, in_bf16) == {"precision": "bf16"} != differences(in_fp8, in_bf16)
    assert config.given() == in_fp8.given()


def test_ranks_share_the_batch_and_under_fsdp_the_memory():
    assert planned(*LARGE, "train.memory_limit_gib=60", ranks=8).train.micro_batch_size == 2
    sharded = [*LARGE, "parallel=fsdp", "train.memory_limit_gib=6"]
    assert planned(*sharded, ranks=8).train.sequences(8) == 16
    with pytest.raises(ValueError, match="too little"):
        planned(*sharded)


@pytest.mark.parametrize(
    ("given", "limit", "named"),
    [
        ("", 7.6, ["optim.moments"]),
        ("model.dtype=fp32", 10, ["model.dtype"]),
        ("train.micro_batch_size=16", 9, ["train.micro_batch_size"]),
    ],
)
def test_where_nothing_fits_it_names_the_least_change_that_does(given, limit, named):
    overrides = [*LARGE, *given.split(), f"train.memory_limit_gib={limit}"]
    with pytest.raises(ValueError, match="too little") as caught:
        planned(*overrides)
    advice = str(caught.value).partition("it would fit with ")[2].split()
    assert [word.partition("=")[0] for word in advice] == named
    assert gib(planned(*overrides, *advice)) < limit


def test_experts_with_a_rank_of_their_own_are_advised_a_lower_one():
    overrides = ["experiment=30b_a3b_80gb", "model.num_hidden_layers=24", "train.memory_limit_gib=25"]
    with pytest.raises(ValueError, match=r"it would fit with optim.expert_rank=\d+$") as caught:
        planned(*overrides)
    assert gib(planned(*overrides, str(caught.value).split()[-1])) < 25


def test_a_resume_is_told_where_the_advice_takes_a_new_run():
    for limit, given, is_new in [(10, "model.dtype=fp32", True), (9, "train.micro_batch_size=16", False)]:
        config = load_config([*LARGE, given, f"train.memory_limit_gib={limit}"])
        with pytest.raises(ValueError, match="it would fit with") as caught:
            plan.fit_to_memory(config, model_without_data(config), 1, resumed=True)
        assert ("only as a new run" in str(caught.value)) == is_new


def test_the_papers_optimizer_is_advised_a_refresh_that_takes_projected_gradients():
    overrides = [*LARGE, "optim=galore_paper", "train.memory_limit_gib=7.6"]
    with pytest.raises(ValueError, match="too little") as caught:
        planned(*overrides)
    advice = str(caught.value).partition("it would fit with ")[2].split()
    assert {"optim.gradient=projected", "optim.refresh=subspace"} <= set(advice)
    assert gib(planned(*overrides, *advice)) < 7.6


@pytest.mark.parametrize("given", ["train.micro_batch_size=16", "train.grad_accum=2"])
def test_following_the_advice_keeps_the_global_batch(given):
    overrides = ["model=llama_60m", "train.seq_len=4096", given, "train.memory_limit_gib=1.2"]
    with pytest.raises(ValueError, match="too little") as caught:
        planned(*overrides)
    advice = str(caught.value).partition("it would fit with ")[2].split()
    assert planned(*overrides, *advice).train.sequences(1) == 16


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("optim=muon optim.gradient=momentum train.memory_limit_gib=5", "optim.gradient=projected"),
        ("model.vocab_size=128256 train.memory_limit_gib=8", "optim.lean=true"),
    ],
)
def test_the_advice_reaches_every_saving(overrides, named):
    with pytest.raises(ValueError, match="too little") as caught:
        planned(*LARGE, *overrides.split())
    advice = str(caught.value).partition("it would fit with ")[2].split()
    assert named in advice
    config = planned(*LARGE, *overrides.split(), *advice)
    assert gib(config) < config.train.memory_limit_gib


def test_a_fine_tune_is_advised_8_bit_weights_only_at_a_low_rank():
    settings = [*LARGE, "optim=muon", "optim.moments=8bit", "optim.gradient=momentum"]
    model = model_without_data(load_config(settings))
    room = 1.02 * fastest(load_config([*settings, "model.dtype=8bit"]), model, 1, 0)[1]
    assert "optim.rank" not in least_change(load_config(settings), model, 1, room)
    assert "optim.rank" in least_change(load_config([*settings, "model.pretrained=any"]), model, 1, room)


def test_graphs_that_an_earlier_plan_gave_up_come_back_with_room():
    config = load_config(["model=llama_60m", "train.cuda_graph=false"])
    assert fastest(config, model_without_data(config), 1, 80, fixed=())[0].train.cuda_graph == "auto"


def test_where_no_change_fits_it_says_so():
    with pytest.raises(ValueError, match="a smaller model, or parallel=fsdp"):
        planned("train.memory_limit_gib=0.01")


def test_the_24_gb_experiment_gets_the_settings_that_were_measured():
    config = planned("experiment=7b_24gb", "optim.rule=adam")
    assert (config.train.micro_batch_size, config.train.reuse_weights, config.optim.cohorts) == (1, False, 96)
    assert config.model.activation_checkpointing


def test_a_run_logs_and_records_its_plan_and_resumes_on_it_exactly(tmp_path, caplog, monkeypatch):
    limit, whole, cut = between_the_extremes(tmp_path), tmp_path / "whole", tmp_path / "cut"
    with caplog.at_level(logging.INFO):
        loop.train(small(whole, limit))
    chosen = differences(small(whole, limit), read_run(whole).config)
    assert chosen and spell(chosen) in caplog.text

    with monkeypatch.context() as patch:
        answers = iter([None, "SIGTERM"])
        patch.setattr(loop.StopSignals, "requested", lambda _: next(answers))
        assert loop.train(small(cut, limit)) is None
    monkeypatch.setattr(resume, "fit_to_memory", lambda *_: pytest.fail("a later release may plan otherwise"))
    loop.train(small(cut, limit))
    expected, found = (find_checkpoint(folder).weights for folder in (whole, cut))
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_a_run_that_goes_on_under_another_limit_is_planned_anew(tmp_path):
    loop.train(small(tmp_path, between_the_extremes(tmp_path), "train.steps=1"))
    loop.train(small(tmp_path, "train.memory_limit_gib=8", "train.steps=2"))
    record = read_run(tmp_path)
    assert record.config.train.micro_batch_size == record.batch_size == 16


def test_the_advice_after_running_out_of_memory_fits_what_it_says(tmp_path, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loop, "build", fail)
    asked = ["train.micro_batch_size=16", "train.seq_len=512"]
    with pytest.raises(TrainingError, match="out of GPU memory") as caught:
        loop.train(small(tmp_path, *asked))
    advice, room = re.search(r"; (.*) would fit in ([\d.]+) GiB", str(caught.value)).groups()
    advised = gib(small(tmp_path, *asked, *advice.split()))
    assert advised < float(room) + 0.05 and advised < 0.9 * gib(small(tmp_path, *asked))
