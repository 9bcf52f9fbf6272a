import dataclasses
import re
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.cli.config import CONFIG_DIR, PRESETS, load_config
from galore_fp8.cli.main import main
from galore_fp8.training.build import model_config
from galore_fp8.training.config import KEY_TYPES, Config, choose_defaults

GROUPS = ("model", "data", "optim", "precision", "parallel", "logger", "experiment")
CHOICES = [f"{group}={file.stem}" for group in GROUPS for file in sorted((CONFIG_DIR / group).glob("*.yaml"))]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_and_survives_a_round_trip(choice):
    config = load_config([choice, "data.path=text.txt"])
    assert model_config(config, 257).vocab_size >= 257
    assert Config.from_dict(yaml.safe_load(yaml.safe_dump(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("size", "steps", "rank", "lr", "gap", "clip"),
    [
        ("60m", 10_000, 128, 0.01, 200, None),
        ("130m", 20_000, 256, 0.01, 200, None),
        ("350m", 60_000, 256, 0.01, 200, None),
        ("1b", 100_000, 512, 0.01, 200, None),
        ("7b", 150_000, 1024, 0.005, 500, 1.0),
    ],
)
def test_c4_experiments_have_the_papers_settings(size, steps, rank, lr, gap, clip):
    config = load_config([f"experiment=c4_{size}", "optim=galore_paper"])
    optim, train = config.optim, config.train
    assert (train.steps, optim.rank, optim.lr, optim.update_proj_gap, train.clip) == (
        steps,
        rank,
        lr,
        gap,
        clip,
    )
    assert (optim.scale, optim.schedule, optim.warmup, optim.final_lr_ratio) == (0.25, "cosine", 0.1, 0.1)
    assert {train.sequences(ranks) * train.seq_len for ranks in (1, 2, 8)} == {512 * 256}


@pytest.mark.parametrize("experiment", ["bench_1b", "bench_7b", "7b_24gb"])
def test_benchmarks_are_offline_and_take_32768_tokens_a_step(experiment):
    config = load_config([f"experiment={experiment}"])
    assert config.train.sequences(1) * config.train.seq_len == 32_768
    assert (config.data.path, config.logger.backend, config.model.dtype) == ("random:32000", "none", "bf16")


def test_muon_keeps_its_full_rank_under_an_experiment_unless_another_is_given():
    assert load_config(["experiment=c4_60m", "optim=muon"]).optim.rank == "full"
    assert load_config(["experiment=c4_60m", "optim=muon", "optim.rank=64"]).optim.rank == 64


def test_an_experiments_rank_does_not_turn_adamw_into_galore():
    optim = load_config(["experiment=c4_60m", "optim=adamw"]).optim
    assert (optim.rank_for(512), optim.projected, optim.scale) == (None, False, 0.02)


@pytest.mark.parametrize(("gradient", "share"), [("full", 1.0), ("projected", 0.25)])
def test_the_residual_works_with_either_gradient(gradient, share):
    config = load_config(["optim.residual=true", f"optim.gradient={gradient}"])
    assert config.optim.options(64)["residual_share"] == share


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "unknown key optim.lrr; did you mean optim.lr?"),
        ("optim.rule=lion", "optim.rule must be adam or muon or orthogonal"),
        ("steps=1", "did you mean train.steps?"),
        ("+train.stepz=1", "unknown key train.stepz"),
        ("optim=sgd", "optim=sgd does not exist; choose from adamw, galore"),
        ("precision=fp16", "choose from bf16, fp32, fp8"),
        ("train.steps=-1", "train.steps must be greater than or equal to 1, not -1"),
        ("train.steps=true", "train.steps must be a whole number, not True"),
        ("model.hidden_size=1000000", "model.hidden_size must be less than or equal to 65536"),
        ("model.num_hidden_layers=100000000", "model.num_hidden_layers must be less than or equal to 1024"),
        ("data.path=[]", "data.path must be text or a longer list"),
        ("seed=x", "seed must be a whole number, not 'x'"),
        ("train.cuda_graph=maybe", "train.cuda_graph must be true or false or auto"),
        ("optim.lr=nan", "optim.lr must be"),
        ("optim.betas=[0.9]", "optim.betas has too few values"),
        ("model.num_attention_heads=5", "model.num_attention_heads=5 does not divide"),
        ("model.num_key_value_heads=3", "model.num_key_value_heads=3 does not divide"),
        ("optim.refresh=svd", "needs optim.gradient=full"),
        ("optim.residual=true optim.proj_type=full", "needs optim.residual=false"),
        ("precision=fp32 model.dtype=bf16", "needs model.dtype=fp32"),
        ("experiment=quality_60m", "give it as data.path=VALUE"),
        ("optim.lr=1,2", "add -m"),
        ("text.txt", "data.path='my text.txt'"),
        ("run_dir=${nothing}", "run_dir"),
        ("run_dir=", "run_dir is empty"),
        ("data.sample_by=word", "data.sample_by must be document, paragraph or line"),
        ("data=texts/mine.txt", "choose from c4, moby_dick, random, or set data.path=texts/mine.txt"),
        ("model=someone/llama", "or set model.pretrained=someone/llama"),
    ],
)
def test_a_mistake_gets_one_line(overrides, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        load_config(overrides.split())
    assert "\n" not in str(caught.value)


@given(st.text("aé中 ,=:[]{}()*?\\/'\"#-.019", min_size=1).filter(lambda text: text[0] not in "'\"["))
def test_any_path_arrives_as_typed(path):
    assert load_config([f"data.path={path}"]).data.path == path


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("[a.txt, my é.txt]", ("a.txt", "my é.txt")),
        ("['a,b.txt',c.txt]", ("a,b.txt", "c.txt")),
        ("[[ab]*.txt,7]", ("[ab]*.txt", "7")),
        ("[ab]*.txt", "[ab]*.txt"),
        ("[ab]*.[ch]", "[ab]*.[ch]"),
    ],
)
def test_brackets_around_it_all_make_a_list_and_any_others_a_glob(typed, path):
    data = load_config([f"data.path={typed}", f"data.validation_path={typed}", "data.columns=[1,text]"]).data
    assert (data.path, data.validation_path, data.columns) == (path, path, ("1", "text"))


def test_text_may_be_quoted_null_or_interpolated():
    config = load_config(["data.path='a b'", "data.text_column=7", "data.name=null", "run_dir=runs/${seed}"])
    assert (config.data.path, config.data.text_column, config.data.name) == ("a b", "7", None)
    assert config.run_dir == "runs/0"


def test_a_folder_of_ones_own_adds_choices(tmp_path):
    folder = tmp_path / "my configs"
    (folder / "model").mkdir(parents=True)
    shutil.copy(CONFIG_DIR / "model" / "llama_60m.yaml", folder / "model" / "mine.yaml")
    (folder / "model" / "misspelt.yaml").write_text("hiden_size: 64")
    (folder / "model" / "broken.yaml").write_text("hidden_size: [")
    assert load_config(["model=mine"], folder).model.hidden_size == 512
    with pytest.raises(ValueError, match=r"did you mean model\.hidden_size"):
        load_config(["model=misspelt"], folder)
    with pytest.raises(ValueError, match=r"broken\.yaml"):
        load_config(["model=broken"], folder)


def test_every_shipped_preset_is_known_as_one():
    unlisted = [c for c in CHOICES if c.partition("=")[2] not in PRESETS[c.partition("=")[0]].split()]
    assert not unlisted, "add them to PRESETS, or they count as the user's own files"


def test_the_docs_list_every_key():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in KEY_TYPES if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("overrides", "divisor"),
    [
        ("optim=adamw", 4**0.125),
        ("optim=galore", 2),
        ("optim=muon", 2),
        ("optim=galore_paper", 1),
        ("optim.rule=adam", 2),
        ("optim.method=adamw", 4),
    ],
)
def test_the_matrices_rate_follows_the_width_unless_it_is_given(overrides, divisor):
    tiny, narrow, wide = (load_config([overrides, f"model={m}"]) for m in ("tiny", "llama_60m", "llama_1b"))
    assert tiny.optim == dataclasses.replace(narrow.optim, head_scale=1.0)
    assert wide.optim.scale == narrow.optim.scale / divisor
    assert load_config([overrides, "model=llama_1b", "optim.scale=0.3"]).optim.scale == 0.3
    assert Config.from_dict(wide.to_dict()) == wide == choose_defaults(wide)


@pytest.mark.parametrize(
    ("experiment", "scale"), [("quality_60m", 0.0625), ("quality_1024", 0.0625), ("quality_2048", 0.03125)]
)
def test_the_adam_rule_defaults_to_its_best_measured_rate(experiment, scale):
    command = [f"experiment={experiment}", "data.path=corpus.jsonl", "optim.rule=adam"]
    assert load_config(command).optim.scale == scale
    assert load_config([*command, "optim.width_exponent=0"]).optim.scale == load_config([]).optim.scale


@pytest.mark.parametrize("key", ["optim.method=galore", "optim.rule=adam"])
@pytest.mark.parametrize("model", ["tiny", "llama_1b"])
def test_a_rate_that_is_already_adams_is_kept(key, model):
    baseline = ["optim=adamw", f"model={model}"]
    assert load_config([*baseline, key]).optim.scale == load_config(baseline).optim.scale


@pytest.mark.parametrize(
    ("overrides", "share"),
    [
        ("", 1 / 16),
        ("optim=adamw", 1 / 16),
        ("optim=galore_paper", 1),
        ("optim.lr=0.01", 1 / 16),
        ("optim.scale=1", 1 / 16),
        ("optim.lr=0.01 optim.scale=1", 1),
        ("model.pretrained=folder", 1),
        ("optim.head_scale=2", 2),
        ("optim.lean=true", 1 / 64),
        ("optim.lean=true optim.head_scale=2", 2),
    ],
)
def test_the_heads_rate_follows_the_width_unless_it_is_given(overrides, share):
    assert load_config(["model=llama_1b", *overrides.split()]).optim.head_scale == share


def test_the_printed_config_has_the_rates_and_the_rank_in_use(capsys):
    overrides = ["experiment=c4_1b", "optim=muon", "optim.gradient=momentum"]
    assert main(["train", *overrides, "--cfg", "job"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)["optim"]
    assert (printed["rank"], printed["head_scale"]) == ("full", 1 / 16)
    assert printed["scale"] == load_config(overrides).optim.scale
