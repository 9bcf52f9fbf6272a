"""Runs that start from trained weights."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from galore_fp8.cli.config import CONFIG_DIR, load_config
from galore_fp8.cli.main import main
from galore_fp8.models.hf import open_pretrained
from galore_fp8.training.build import model_config
from galore_fp8.training.command import find_run
from galore_fp8.training.config import Config, ModelConfig, choose_defaults
from galore_fp8.training.corpus import fit_to_data, load_data
from galore_fp8.training.folder import read_metrics, read_run
from galore_fp8.training.loop import train
from tests.support.runs import small_config

PRESETS = [f"optim={file.stem}" for file in sorted((CONFIG_DIR / "optim").glob("*.yaml"))]


def rates(config):
    return config.optim.lr, config.optim.scale


@pytest.mark.parametrize("preset", [*PRESETS, "experiment=c4_7b"])
def test_no_preset_brings_its_pretraining_rates(preset):
    assert rates(load_config([preset, "model.pretrained=some/model"])) == (5e-5, 1)


def test_nor_does_one_bring_its_tokenizer():
    assert load_config(["data=c4"]).data.tokenizer == "google-t5/t5-small"
    tuning = ["data=c4", "model.pretrained=some/model"]
    assert load_config(tuning).uses_pretrained_tokenizer
    assert load_config([*tuning, "data.tokenizer=bytes"]).data.tokenizer == "bytes"


def test_a_rate_that_the_user_gives_is_used_as_it_is(tmp_path):
    assert rates(load_config(["model.pretrained=some/model", "optim.lr=0.04"])) == (0.04, 1)
    assert rates(load_config(["model.pretrained=some/model", "optim.scale=4"])) == (5e-5, 4)
    (tmp_path / "optim").mkdir()
    (tmp_path / "optim" / "mine.yaml").write_text("defaults: [adamw, _self_]\nlr: 1e-3")
    assert rates(load_config(["model.pretrained=some/model", "optim=mine"], tmp_path)) == (1e-3, 1)
    assert rates(Config.from_dict({"model": {"pretrained": "a"}, "optim": {"lr": 0.01}})) == (0.01, 1)


def test_a_config_changed_in_python_gets_them_too():
    config = dataclasses.replace(load_config(), model=ModelConfig(pretrained="some/model"))
    assert rates(choose_defaults(config)) == rates(choose_defaults(Config(model=config.model))) == (5e-5, 1)


def test_the_printed_config_has_the_rates_that_would_be_used(capsys):
    assert main(["train", "model.pretrained=some/model", "--cfg", "job"]) == 0
    assert rates(Config.from_dict(yaml.safe_load(capsys.readouterr().out))) == (5e-5, 1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A pretrained model, and the result of its run."""
    home = tmp_path_factory.mktemp("base")
    trained = train(small_config(home, "model.rope_theta=500"))
    assert main(["export", str(home / "run"), str(home / "model")]) == 0
    return home / "model", trained


@pytest.mark.parametrize(("sequences", "steps"), [(16, 6), (80, 24), (800, 100), (8000, 300), (None, 300)])
def test_the_default_length_does_not_go_over_a_short_text_again_and_again(base, sequences, steps):
    tuning = [f"model.pretrained={base[0]}"]
    corpus = load_data(load_config(tuning))

    def length(settings, resumed=False):
        return fit_to_data(load_config(settings), corpus, 1, resumed).train.steps

    with mock.patch.object(type(corpus), "train_sequences", sequences):
        assert length(tuning) == steps
        assert length([]) == length([*tuning, "train.steps=300"]) == length(tuning, resumed=True) == 300


def test_a_given_key_is_applied_or_refused_and_a_presets_is_replaced(base, tmp_path):
    model, own = f"model.pretrained={base[0]}", open_pretrained(base[0]).config
    preset = load_config([model, "model=llama3_8b"])
    assert model_config(preset, 1) == model_config(Config.from_dict(preset.to_dict()), 1) == own
    with pytest.raises(ValueError, match=r"model\.hidden_size=64 does not fit .* have 32"):
        model_config(load_config([model, "model.hidden_size=64"]), 1)

    longer = ["model.rope_scaling={rope_type: linear, factor: 4}", "model.max_position_embeddings=8192"]
    for steps in (1, 2):
        train(small_config(tmp_path, model, *longer, f"train.steps={steps}"))
    scaling = {"rope_type": "linear", "factor": 4}
    wanted = dataclasses.replace(own, rope_scaling=scaling, max_position_embeddings=8192)
    repeated = Config.from_dict(yaml.safe_load((tmp_path / "run/config.yaml").read_text()))
    assert read_run(tmp_path / "run").model == model_config(repeated, 1) == wanted
    assert read_metrics(tmp_path / "run")[0]["val_loss"] != pytest.approx(base[1]["val_loss"], abs=1e-6)


def test_keys_that_the_release_ignored_stay_so_in_its_runs(base, tmp_path):
    train(small_config(tmp_path, f"model.pretrained={base[0]}", "train.steps=1"))
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    record["config"]["model"] |= {"rope_theta": 1e6, "hidden_size": 64}
    file.write_text(json.dumps(record | {"version": 1, "command": None}))
    ignored = (f"model.pretrained={base[0]}", "model.rope_theta=1e6", "model.hidden_size=64")
    for steps in (2, 3):
        assert train(small_config(tmp_path, *ignored, f"train.steps={steps}"))["step"] == steps
    assert read_run(tmp_path / "run").model == open_pretrained(base[0]).config


def test_the_loss_before_the_first_update_is_logged_once(base, tmp_path):
    (model, trained), folder = base, tmp_path / "tuned"
    settings = (f"model.pretrained={model}", f"run_dir={folder}")
    for steps in (2, 3):
        train(small_config(tmp_path, *settings, f"train.steps={steps}"))
    rows = read_metrics(folder)
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    assert rows[0]["val_loss"] == pytest.approx(trained["val_loss"], abs=1e-6)
    recorded = rates(read_run(folder).config)
    assert recorded == pytest.approx((5e-5, 200 * 0.02), rel=0.05)
    # A command may leave `model.pretrained` to the record, and still name a preset.
    assert rates(find_run(load_config([f"run_dir={folder}", "optim=galore_c4"]), 1)[1]) == (5e-5, 1)
    train(small_config(tmp_path, *settings, "train.steps=4", "optim=galore"))
    assert rates(read_run(folder).config) == recorded


@pytest.mark.parametrize(
    ("rms", "width", "given", "scale"),
    [
        (0.2, 32, "", 40),
        (0.02, 2048, "model.hidden_size=2048", 2),
        (0.1, 32, "optim.lr=1e-4", 1),
        (0.1, 32, "optim=adamw", 1),
    ],
)
def test_the_default_rate_follows_the_size_of_the_weights(rms, width, given, scale, tmp_path, caplog):
    caplog.set_level("INFO", "galore_fp8")
    sizes = {
        "hidden_size": width,
        "head_dim": 16,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=264, initializer_range=rms, **sizes))
    model.save_pretrained(tmp_path / "model")
    settings = [f"model.pretrained={tmp_path}/model", "data.tokenizer=bytes", *given.split()]
    for steps in (1, 2):
        train(small_config(tmp_path, *settings, f"train.steps={steps}"))
        assert read_run(tmp_path / "run").config.optim.scale == pytest.approx(scale, rel=0.05)
    assert "resuming" in caplog.text and "would differ" not in caplog.text


@pytest.mark.hub
def test_a_real_model_improves_with_no_rate_given(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        open_pretrained(name)
    except (OSError, ValueError) as error:
        pytest.skip(str(error))
    brief = "train.steps=2 train.seq_len=64 train.micro_batch_size=2 train.eval_sequences=8 precision=fp32"
    quiet = "train.preflight=false checkpoint.enabled=false logger=none"
    paths = [f"model.pretrained={name}", f"run_dir={tmp_path}/run", f"data.cache_dir={tmp_path}/cache"]
    train(load_config([*brief.split(), *quiet.split(), *paths]))
    first, last = read_metrics(tmp_path / "run")
    assert first["step"] == 0 and 3.2 < last["val_loss"] < first["val_loss"] < 3.9
