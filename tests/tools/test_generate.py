"""`galore-fp8 generate` and `train.sample_prompts`, with transformers as the reference."""

import logging
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from galore_fp8.cli.main import main
from galore_fp8.training.loop import train
from galore_fp8.training.samples import NEW_TOKENS, Sampler
from tests.support.ranks import run_ranks
from tests.support.runs import small_config
from tests.support.small_runs import DDP, FSDP, small_run

PROMPT = "the white, wh"
TEMPLATE = (
    "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %} the whi{% endif %}"
)
# More rows than tokens, tied, and heads that are not the width over their number.
QWEN3 = [
    "model.model_type=qwen3",
    "model.vocab_size=320",
    "model.tie_word_embeddings=true",
    "model.head_dim=24",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With a `run`, and its export in `model`."""
    home = tmp_path_factory.mktemp("generate")
    train(
        small_config(
            home,
            *QWEN3,
            "model.sliding_window=9",
            "train.steps=100",
            "optim=adamw",
            "optim.lr=0.01",
            "optim.scale=1",
        )
    )
    assert main(["export", str(home / "run"), str(home / "model")]) == 0
    return home


def greedy(folder, text, count):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def generate(capsys, *arguments):
    capsys.readouterr()
    assert main(["generate", *map(str, arguments)]) == 0
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step_00000100", "model"])
def test_it_prints_the_continuation(home, source, capsys):
    text = generate(capsys, home / source, PROMPT, "--max-new-tokens", 12)
    assert text == greedy(home / "model", PROMPT, 12) and len(text) == 12


def test_a_temperature_that_would_overflow_the_logits_is_greedy(home, capsys):
    text = generate(capsys, home / "model", PROMPT, "--max-new-tokens=12", "--temperature=1e-45")
    assert text == greedy(home / "model", PROMPT, 12)


def test_a_temperature_samples_and_an_empty_prompt_starts_a_text(home, capsys):
    torch.manual_seed(0)
    texts = {generate(capsys, home / "model", "", "--max-new-tokens=12", "--temperature=2") for _ in range(2)}
    assert len(texts) == 2


@pytest.fixture
def chat_model(home, tmp_path):
    """It has a template, and a space ends its turn."""
    folder = shutil.copytree(home / "model", tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    GenerationConfig(eos_token_id=[ord(" ")]).save_pretrained(folder)
    return folder


def test_the_chat_template_and_the_models_stop_tokens_are_used(chat_model, capsys):
    assert generate(capsys, chat_model, "sea") == greedy(chat_model, "<sea> the whi", 256) == "te "


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model a --temperature=-1", "--temperature"),
        ("model a --max-new-tokens=0", "--max-new"),
        ("cache a", "config.json"),
    ],
)
def test_a_mistake_is_named(home, arguments, message, capsys):
    assert main(["generate", f"{home}/{arguments.split()[0]}", *arguments.split()[1:]]) == 2
    assert message in capsys.readouterr().err


def test_a_model_returns_from_a_run_and_an_export_unchanged(home, tmp_path):
    train(small_config(tmp_path, f"model.pretrained={home}/model", "train.steps=1", "optim.lr=0"))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    before, after = (load_file(folder / "model/model.safetensors") for folder in (home, tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert after["model.embed_tokens.weight"].shape == (320, 32)
    assert (tmp_path / "model/config.json").read_text() == (home / "model/config.json").read_text()


def test_samples_are_logged_at_each_evaluation_and_change_nothing(home, tmp_path, caplog):
    settings = (f"model.pretrained={home}/model", "train.steps=3", "train.eval_every=2")
    with caplog.at_level(logging.INFO, "galore_fp8"):
        sampled = train(small_config(tmp_path, *settings, f"train.sample_prompts=['{PROMPT}']"))
    lines = [line for line in caplog.messages if " -> " in line]
    assert [line.partition(":")[0] for line in lines] == ["step 0", "step 2", "step 3"]
    assert lines[0] == f"step 0: {PROMPT!r} -> {greedy(home / 'model', PROMPT, NEW_TOKENS)!r}"
    assert "attention=sdpa with a mask (slower)" in caplog.text
    assert sampled["val_loss"] == train(small_config(tmp_path / "plain", *settings))["val_loss"]


def test_samples_reach_wandb_as_a_table_with_no_held_out_text_too(chat_model, tmp_path):
    wandb = pytest.importorskip("wandb")
    settings = [
        "train.steps=3",
        "train.eval_every=2",
        "train.log_every=9",
        "train.eval_sequences=0",
        "logger=wandb",
    ]
    with mock.patch.multiple(
        wandb, setup=mock.DEFAULT, teardown=mock.DEFAULT, login=mock.DEFAULT, init=mock.DEFAULT
    ):
        train(
            small_config(tmp_path, f"model.pretrained={chat_model}", "train.sample_prompts=[sea]", *settings)
        )
        logged = {call.kwargs["step"]: call.args[0] for call in wandb.init.return_value.log.call_args_list}
    assert {step: row["samples"].data for step, row in logged.items()} == {
        step: [["sea", "te "]] for step in (2, 3)
    }


def sample_under_each_strategy(folder):
    model = {"model.pretrained": str(folder), "model.vocab_size": None, "train.sample_prompts": ["sea"]}
    return [Sampler(small_run(model | strategy), folder)() for strategy in (DDP, FSDP)]


def test_ranks_sample_together(chat_model):
    assert run_ranks(2, sample_under_each_strategy, chat_model) == [[[("sea", "te ")]] * 2, [[], []]]


def test_samples_need_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="sample_prompts needs a tokenizer"):
        train(small_config(tmp_path, "data.path=random:64", "train.sample_prompts=[a]"))
