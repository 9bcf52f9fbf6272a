"""`galore-fp8 export` and `eval` on real runs, with transformers as the reference."""

import dataclasses
import json
import math
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

from galore_fp8.cli.main import main
from galore_fp8.models import Decoder
from galore_fp8.tools import evaluate as perplexity
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.checkpoint.saved import Checkpoint
from galore_fp8.training.folder import Divergence, read_run, write_run
from tests.data.documents import prose

TEXT = "Call me Ishmael, at the café 🐋."
RUNS = {
    "bytes": [],
    # Neither the MLP nor the keys and values are whole blocks wide.
    "bpe": [
        "data.tokenizer=bpe:300",
        "model.intermediate_size=192",
        "model.num_key_value_heads=2",
        "model.tie_word_embeddings=true",
        "model.mlp_bias=true",
    ],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "corpus.txt").write_text("\n".join(prose(60)))
    (folder / "other, text.txt").write_text(prose(1, words=60, seed=1)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GALORE_FP8_CACHE", str(folder / "cache"))
        yield folder


def train(home, run_dir, *overrides):
    settings = "precision=fp32 logger=none train.steps=3 train.seq_len=32 train.micro_batch_size=4"
    data = [f"data.path={home / 'corpus.txt'}", "data.sample_by=line", "train.preflight=false"]
    assert main(["train", f"run_dir={run_dir}", *settings.split(), *data, *overrides]) == 0
    return run_dir


@pytest.fixture(scope="module", params=RUNS)
def run_dir(request, home):
    return train(home, home / request.param, *RUNS[request.param])


def export(run_dir, out_dir, *flags):
    assert main(["export", str(run_dir), str(out_dir), *flags]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(
        out_dir, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(out_dir)


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments)]) == 2
    return capsys.readouterr().err


def assert_transformers_4_can_read(folder):
    """4.57 fails on a class of 5, on a list for a mapping, and on token_type_ids in `generate`."""
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] != "TokenizersBackend"
    assert isinstance(settings.get("extra_special_tokens", {}), dict)
    if settings["tokenizer_class"] == "PreTrainedTokenizerFast":
        assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def our_logits(run_dir, tokens):
    model = Decoder(read_run(run_dir).model).requires_grad_(False)
    weights = find_checkpoint(run_dir).weights
    for name, param in model.named_parameters():
        param.copy_(weights[name])
    return model(tokens)


@pytest.mark.parametrize("shard_bytes", [10**9, 300_000])
def test_transformers_loads_the_same_model_and_tokenizer(run_dir, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr("galore_fp8.models.hf.SHARD_BYTES", shard_bytes)
    model, tokenizer = export(run_dir, tmp_path / "out")
    assert (len(list(tmp_path.glob("out/*.safetensors"))) > 1) == (shard_bytes < 10**9)
    assert len({path.stat().st_mode for path in tmp_path.glob("out/*")}) == 1
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    assert tokenizer.decode(tokens[0]) == TEXT
    assert (tokens[0].tolist() == list(TEXT.encode())) == (run_dir.name == "bytes")
    assert_transformers_4_can_read(tmp_path / "out")
    assert model.generation_config.eos_token_id == read_run(run_dir).eos_token_id
    expected = our_logits(run_dir, tokens)
    assert (model(tokens).logits - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_fp8_blocks_load_through_transformers_dequantizer(run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # its GPU kernels come from the Hub
    model, _ = export(run_dir, tmp_path / "out", "--fp8")
    loaded = model.state_dict()
    for name, weight in find_checkpoint(run_dir).weights.items():
        padded = torch.zeros_like(loaded[name])
        padded[tuple(map(slice, weight.shape))] = weight
        # Half a unit in E4M3's last place, or in that of its subnormals.
        assert ((loaded[name] - padded).abs() <= padded.abs() / 16 + padded.abs().max() / 448 / 1024).all(), (
            name
        )


def test_fp8_tensors_are_those_of_transformers_fp8_layers(run_dir, tmp_path):
    from transformers import AutoConfig, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    assert main(["export", str(run_dir), str(tmp_path), "--fp8"]) == 0
    config = AutoConfig.from_pretrained(tmp_path)
    fp8 = FineGrainedFP8Config.from_dict(config.quantization_config)
    model = AutoModelForCausalLM.from_config(config)
    torch.set_default_dtype(config.dtype)  # as `from_pretrained` does, for the biases
    try:
        replace_with_fp8_linear(model, fp8.modules_to_not_convert, fp8, pre_quantized=True)
    finally:
        torch.set_default_dtype(torch.float32)
    stored = load_file(tmp_path / "model.safetensors")
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in stored.items()} == {
        name: (param.shape, param.dtype) for name, param in model.named_parameters()
    }
    assert sum(name.endswith("scale_inv") for name in stored) == {"bytes": 14, "bpe": 10}[run_dir.name]


def test_8_bit_weights_are_exported_evaluated_and_loaded_again(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # transformers then dequantizes
    coded = ("precision=bf16", "model.dtype=8bit", "model.intermediate_size=192")
    run_dir = train(home, tmp_path / "run", *coded)
    trained, (model, _) = find_checkpoint(run_dir).weights, export(run_dir, tmp_path / "bf16")
    assert all(
        torch.equal(param, trained[name].bfloat16().float()) for name, param in model.named_parameters()
    )
    last = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert evaluate(capsys, run_dir)["loss"] == pytest.approx(last["val_loss"], rel=1e-6)
    assert evaluate(capsys, run_dir, "precision=fp32")["loss"] == pytest.approx(last["val_loss"], rel=2**-8)

    in_fp8, _ = export(run_dir, tmp_path / "fp8", "--fp8")
    tuned = train(home, tmp_path / "tuned", f"model.pretrained={tmp_path / 'fp8'}", *coded[:2], "optim.lr=0")
    loaded = find_checkpoint(tuned).weights
    for name, param in in_fp8.named_parameters():
        assert (loaded[name] - param).abs().max() <= param.abs().max() * (0.5 / 120 + 2**-9), name
        part = param[tuple(map(slice, trained[name].shape))]
        assert (part - trained[name]).norm() <= 2**-5 * part.norm(), name


def test_eval_repeats_the_runs_last_validation_loss(run_dir, capsys):
    last = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    result = evaluate(capsys, run_dir)
    assert result["step"] == 3 and result["loss"] == pytest.approx(last["val_loss"], rel=1e-6)
    assert evaluate(capsys, run_dir, "train.eval_sequences=2")["tokens"] == 64


def test_eval_on_other_text_matches_transformers(run_dir, home, tmp_path, capsys):
    model, tokenizer = export(run_dir, tmp_path / "out")
    path = home / "other, text.txt"
    tokens = torch.tensor([*tokenizer(path.read_text()).input_ids, tokenizer.eos_token_id]).unfold(0, 17, 16)
    expected = F.cross_entropy(model(tokens[:, :-1]).logits.mT.double(), tokens[:, 1:]).item()
    for source in (run_dir, tmp_path / "out"):
        result = evaluate(capsys, source, f"data.path={path}", "train.seq_len=16")
        assert result["tokens"] == 16 * len(tokens)
        assert result["perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)


@pytest.mark.parametrize("run_dir", ["bpe"], indirect=True)
def test_training_continues_from_an_export_with_its_tokenizer(run_dir, home, tmp_path, capsys):
    export(run_dir, tmp_path / "out")
    tuned = train(home, tmp_path / "tuned", f"model.pretrained={tmp_path / 'out'}", "optim.lr=0")
    assert evaluate(capsys, tuned) == pytest.approx(evaluate(capsys, run_dir), rel=1e-6)


@pytest.mark.parametrize("run_dir", ["bpe"], indirect=True)
def test_a_fine_tuned_run_outlives_its_base_model_and_keeps_its_stop_tokens(run_dir, home, tmp_path, capsys):
    export(run_dir, tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    tuned = train(home, tmp_path / "tuned", f"model.pretrained={tmp_path / 'base'}")
    shutil.rmtree(tmp_path / "base")
    last = json.loads((tuned / "result.json").read_text())["val_loss"]
    sequences = read_run(tuned).config.train.eval_sequences
    assert evaluate(capsys, tuned, f"train.eval_sequences={sequences}")["loss"] == pytest.approx(
        last, rel=1e-5
    )
    assert export(tuned, tmp_path / "out")[0].generation_config.eos_token_id == [0, 7]


def test_a_runs_tokenizer_keeps_the_class_that_its_models_config_chose(home, tmp_path, capsys):
    """transformers reads any tokenizer beside a Qwen2's config by Qwen2's rules, which split numbers."""
    (tmp_path / "years.txt").write_text("\n".join(f"{line} 1851 1851" for line in prose(60)))
    data = f"data.path={tmp_path / 'years.txt'}"
    export(
        train(home, tmp_path / "run", data, "data.tokenizer=bpe:300", "model.model_type=qwen2"),
        tmp_path / "base",
    )
    assert "gives other ids than the run's" in capsys.readouterr().err
    tuned = train(home, tmp_path / "tuned", data, f"model.pretrained={tmp_path / 'base'}")
    last = json.loads((tuned / "result.json").read_text())["val_loss"]
    assert evaluate(capsys, tuned)["loss"] == pytest.approx(last, rel=1e-5)
    export(tuned, tmp_path / "out")
    assert "other ids" not in capsys.readouterr().err
    assert (
        evaluate(capsys, tuned, data)["tokens"]
        == evaluate(capsys, tmp_path / "out", data, "train.seq_len=32")["tokens"]
    )


@pytest.mark.parametrize("run_dir", ["bpe"], indirect=True)
def test_another_tokenizer_for_a_pretrained_model_is_warned_of(run_dir, home, tmp_path, capsys):
    export(run_dir, tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    tuned = train(home, tmp_path / "tuned", f"model.pretrained={tmp_path / 'base'}", "data.tokenizer=bytes")
    assert "data.tokenizer=bytes replaces the tokenizer" in "".join(capsys.readouterr())
    assert export(tuned, tmp_path / "out")[0].generation_config.eos_token_id == 256


def test_eval_keeps_no_fp8_copies_if_the_run_kept_none(home, tmp_path, capsys):
    run_dir = train(home, tmp_path / "run", "precision=fp8", "train.reuse_weights=false")
    with mock.patch.object(perplexity, "keeping_operands", wraps=perplexity.keeping_operands) as scope:
        lean = evaluate(capsys, run_dir)
        scope.assert_called_once_with([])
        assert evaluate(capsys, run_dir, "train.reuse_weights=true") == lean
        assert scope.call_count == 2 and scope.call_args.args[0]


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
def test_mistakes_are_named_and_nothing_is_overwritten(run_dir, home, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("mine")
    assert "not an empty folder" in refusal(capsys, "export", run_dir, tmp_path)
    assert "not a run's folder" in refusal(capsys, "export", tmp_path, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    assert "give data.path" in refusal(capsys, "eval", tmp_path)
    assert "does not take optim.lr" in refusal(capsys, "eval", run_dir, "optim.lr=1")
    assert "train.seq_len must be" in refusal(capsys, "eval", run_dir, "train.seq_len=a")
    assert "cannot read 'train.seq_len=['" in refusal(capsys, "eval", run_dir, "train.seq_len=[")

    copy = shutil.copytree(run_dir, tmp_path / "copy")
    record = json.loads((copy / "run.json").read_text())
    record["config"]["data"]["path"], record["model"]["hidden_size"] = None, 192
    (copy / "run.json").write_text(json.dumps(record))
    assert "the data of" in refusal(capsys, "eval", copy)
    assert "multiple of 128" in refusal(capsys, "export", copy, tmp_path / "out", "--fp8")


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
@pytest.mark.parametrize("inside", ["tokenizer", "checkpoints"])
def test_an_export_stays_out_of_the_runs_own_folders(run_dir, inside, capsys):
    before = sorted(run_dir.rglob("*"))
    assert f"is inside {run_dir / inside}" in refusal(capsys, "export", run_dir, run_dir / inside / "out")
    assert sorted(run_dir.rglob("*")) == before


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
@pytest.mark.parametrize(
    ("name", "content"), [("tokenizer.json", "{"), ("tokenizer.json", "{}"), ("tokenizer_config.json", "")]
)
def test_a_damaged_tokenizer_file_is_named(run_dir, home, tmp_path, capsys, name, content):
    copy = shutil.copytree(run_dir, tmp_path / "copy")
    (copy / "tokenizer" / name).write_text(content)
    for command in (["export", copy, tmp_path / "out"], ["eval", copy, f"data.path={home / 'corpus.txt'}"]):
        (line,) = refusal(capsys, *command).splitlines()
        assert str(copy / "tokenizer" / name) in line
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
def test_a_diverged_run_is_exported_only_by_naming_a_checkpoint(run_dir, tmp_path, capsys):
    copy = shutil.copytree(run_dir, tmp_path / "copy")
    write_run(copy, dataclasses.replace(read_run(copy), diverged=Divergence(3, "the loss has risen")))
    assert "diverged" in refusal(capsys, "export", copy, tmp_path / "out")
    export(find_checkpoint(copy).path, tmp_path / "out")
    assert "the run diverged: the loss has risen" in capsys.readouterr().err


def test_a_run_of_release_0_1_is_exported_for_transformers_4_too(pytestconfig, tmp_path):
    (stored,) = (pytestconfig.rootpath / "tests/training/release_0_1").glob("*/run.json")
    model, tokenizer = export(stored.parent, tmp_path / "out")
    assert_transformers_4_can_read(tmp_path / "out")
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    torch.testing.assert_close(model(tokens).logits, our_logits(stored.parent, tokens))


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
def test_eval_takes_the_keys_that_say_how_to_read_a_file(run_dir, tmp_path, capsys):
    results = []
    for encoding in ("utf-8", "cp1250"):
        (tmp_path / "text.txt").write_text("Zażółć gęślą jaźń. " * 4, encoding=encoding)
        results.append(
            evaluate(capsys, run_dir, f"data.path=[{tmp_path}/text.txt]", f"data.encoding={encoding}")
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("run_dir", ["bytes"], indirect=True)
def test_weights_that_are_not_finite_are_not_exported_and_have_a_null_loss(
    run_dir, tmp_path, capsys, monkeypatch
):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments: read(*arguments) * math.nan)
    for flags in ([], ["--fp8"]):
        assert "is not finite" in refusal(capsys, "export", run_dir, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())
    result = evaluate(capsys, run_dir)
    assert (result["loss"], result["perplexity"], result["step"]) == (None, None, 3)


@pytest.mark.parametrize("run_dir", ["bpe"], indirect=True)
def test_a_tokenizers_own_files_are_exported(run_dir, home, tmp_path):
    source = shutil.copytree(run_dir / "tokenizer", tmp_path / "source")
    (source / "special_tokens_map.json").write_text('{"pad_token": "<|endoftext|>"}')
    settings = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|endoftext|>"]}
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    export(train(home, tmp_path / "run", f"data.tokenizer={source}"), tmp_path / "out")
    for file in source.iterdir():
        assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()

    (tmp_path / "other.jinja").write_text(other := "{{ messages[0] }}")
    keys = f"data.tokenizer={source}", f"data.chat_template={tmp_path / 'other.jinja'}"
    _, tokenizer = export(train(home, tmp_path / "other", *keys), tmp_path / "replaced")
    written = json.loads((tmp_path / "replaced" / "tokenizer_config.json").read_text())
    assert written["chat_template"] == tokenizer.chat_template == other


@pytest.mark.parametrize("run_dir", ["bpe"], indirect=True)
def test_a_tokenizer_that_transformers_5_saved_is_exported_for_4_too(run_dir, tmp_path):
    """Release 0.1.0 kept a pretrained tokenizer in this form."""
    copy = shutil.copytree(run_dir, tmp_path / "copy")
    saved = GPT2Tokenizer.from_pretrained(copy / "tokenizer", extra_special_tokens=["<|im_end|>"])
    saved.save_pretrained(copy / "tokenizer")
    _, tokenizer = export(copy, tmp_path / "out")
    assert_transformers_4_can_read(tmp_path / "out")
    assert tokenizer.encode(f"{TEXT}<|im_end|>") == saved.encode(f"{TEXT}<|im_end|>")
    assert set(tokenizer.all_special_tokens) == set(saved.all_special_tokens)


@pytest.mark.hub
def test_a_hub_tokenizer_that_names_no_class_keeps_its_own(home, tmp_path):
    try:
        original = AutoTokenizer.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("google-t5/t5-small is not available")
    small = ["model.hidden_size=16", "train.steps=1", "train.eval_sequences=1"]
    run_dir = train(home, tmp_path / "run", "data.tokenizer=google-t5/t5-small", *small)
    _, tokenizer = export(run_dir, tmp_path / "out")
    assert_transformers_4_can_read(tmp_path / "out")
    assert tokenizer.encode(TEXT) == original.encode(TEXT)
    assert (tokenizer.eos_token, tokenizer.pad_token) == (original.eos_token, original.pad_token)
    assert (tmp_path / "out" / "spiece.model").exists()
