"""Chats, mixes and epochs through the recipe's commands."""

import json
import shutil
from unittest import mock

import pytest
from transformers import AutoTokenizer, GenerationConfig

from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.training.build import build
from galore_fp8.training.corpus import fit_to_data, load_data
from galore_fp8.training.folder import read_metrics, read_run
from galore_fp8.training.loop import train
from galore_fp8.training.step import Stepper
from tests.data.chats import by_markers, exchange, make_tokenizer, marked, plain, small_talk, write_records
from tests.data.documents import prose
from tests.support.runs import SMALL
from tests.support.small_runs import assert_identical, saved_state

OPEN = [key for key in SMALL if not key.startswith(("train.steps", "train.seq_len", "train.micro"))]


@pytest.fixture
def settings(tmp_path):
    """Forty conversations, for a base model's tokenizer."""
    make_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "chat.jinja").write_text(plain("chatml"))
    path = write_records(tmp_path / "chats.jsonl", small_talk(40))
    tokenizer = [f"data.tokenizer={tmp_path}/tokenizer", f"data.chat_template={tmp_path}/chat.jinja"]
    return [*OPEN, f"run_dir={tmp_path}/run", *tokenizer, f"data.path={path}"]


def test_chats_train_with_no_length_given_and_export_with_their_template(tmp_path, settings, capsys):
    result = train(load_config(settings))
    recorded, sequences = (
        read_run(tmp_path / "run").config.train,
        load_data(load_config(settings)).train_sequences,
    )
    assert (recorded.seq_len, recorded.micro_batch_size, recorded.steps) == (256, 1, 3 * sequences)
    assert result["val_loss"] < 4 and train(load_config(settings)) == read_metrics(tmp_path / "run")[-1]

    assert main(["eval", str(tmp_path / "run")]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result["val_loss"], rel=1e-5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == plain("chatml")
    assert (
        tokenizer.decode(GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id) == "<|im_end|></s>"
    )

    assert train(load_config([*settings, "train.epochs=4"]))["step"] == 4 * sequences


@pytest.mark.parametrize(("sequences", "steps"), [(5, 15), (10, 24), (31, 31), (800, 100)])
def test_chats_take_one_epoch_unless_that_is_too_few_steps(settings, sequences, steps):
    config = load_config(settings)
    corpus = load_data(config)
    with mock.patch.object(type(corpus), "train_sequences", sequences):
        assert fit_to_data(config, corpus, 1).train.steps == steps


def test_what_the_user_gives_and_what_a_run_recorded_stay(settings):
    given = load_config([*settings, "train.seq_len=128", "train.steps=300", "train.micro_batch_size=8"])
    assert fit_to_data(given, load_data(given), 1).train == given.train
    left = load_config(settings)
    assert fit_to_data(left, load_data(left, resumed=True), 1, resumed=True).train == left.train


def test_epochs_set_the_length_of_a_text_run(corpus_file):
    config = load_config([f"data.path={corpus_file}", "train.epochs=2.5"])
    corpus = load_data(config)
    assert fit_to_data(config, corpus, 2).train.steps == -(-5 * corpus.train_sequences // 32)
    with pytest.raises(ValueError, match="give one of them"):
        load_config(["train.epochs=1", "train.steps=300"])
    streamed = load_config([f"data.path={corpus_file}", "train.epochs=1", "data.streaming=true"])
    with pytest.raises(ValueError, match="length is not known"):
        fit_to_data(streamed, load_data(streamed), 1)


def test_a_short_and_a_long_answer_weigh_the_same_however_they_are_split(tmp_path, settings):
    records = [{"messages": exchange(" ship" * 290, "the")}, {"messages": exchange("a", " sea" * 298)}]
    write_records(tmp_path / "chats.jsonl", records)
    results = []
    for length, rows, passes in ((400, 2, 1), (400, 1, 2), (800, 1, 1)):
        shape = [f"train.seq_len={length}", f"train.micro_batch_size={rows}", f"train.grad_accum={passes}"]
        run = build(load_config([*settings, *shape, "data.validation_fraction=0", "train.steps=10"]))
        stepper = Stepper(run)
        steps = [stepper(step).read() for step in (1, 2)]
        assert run.corpus.totals()["counted"] == 303
        results.append([step[name] for step in steps for name in ("loss", "grad_norm")])
    assert results[1] == pytest.approx(results[0], rel=1e-4) and results[2] == pytest.approx(
        results[0], rel=1e-4
    )


def test_a_mix_logs_each_sources_loss_and_resumes_exactly(tmp_path, settings, write_jsonl, capsys):
    text = write_jsonl(prose(50))
    sources = f"data.mix=[{{path: {text}, weight: 3}}, {{path: {tmp_path}/chats.jsonl, weight: 1}}]"
    command = [*settings[:-1], sources, "train.steps=4", "train.micro_batch_size=2", "checkpoint.every=2"]
    result, whole = train(load_config(command)), saved_state(tmp_path / "run")
    assert result["val_loss"] == pytest.approx(
        0.75 * result["val_loss/corpus.jsonl"] + 0.25 * result["val_loss/chats.jsonl"]
    )
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step_00000004")
    (tmp_path / "run" / "result.json").unlink()
    train(load_config(command))
    assert_identical(whole, saved_state(tmp_path / "run"))
    assert main(["eval", str(tmp_path / "run")]) == 0
    assert json.loads(capsys.readouterr().out)["loss/chats.jsonl"] == pytest.approx(
        result["val_loss/chats.jsonl"]
    )


def test_the_data_command_shows_what_trains(tmp_path, settings, capsys):
    write_records(tmp_path / "chats.jsonl", [{"messages": (messages := exchange("the sea", "a\x1b whale"))}])
    ids, labels = by_markers(
        AutoTokenizer.from_pretrained(tmp_path / "tokenizer"), messages, marked("chatml")
    )
    assert main(["data", *settings, "train.seq_len=64", "--json", "--sequences", "5"]) == 0
    sequence, padding = json.loads(capsys.readouterr().out), 64 - len(ids)
    assert sequence == {
        "input_ids": ids + [1] * padding,
        "labels": labels + [-100] * padding,
        "offsets": [0, len(ids)],
    }
    assert main(["data", *settings]) == 0
    shown = capsys.readouterr().out
    assert (
        "assistant\n⟦a\\x1b whale<|im_end|>\n⟧" in shown
        and f"{len(ids)} tokens, {sum(x >= 0 for x in labels)} counted" in shown
    )
    assert not (tmp_path / "run").exists()


def test_the_data_command_shows_text(corpus_file, capsys):
    settings = [f"data.path={corpus_file}", "train.seq_len=512", "data.mask_documents=true"]
    assert main(["data", *settings, "--json", "--sequences", "1"]) == 0
    ids, labels, offsets = json.loads(capsys.readouterr().out).values()
    assert [ids] == load_data(load_config(settings)).train_loader(1).batch(0).tolist() and labels == [
        -100,
        *ids[1:],
    ]
    assert offsets == [0, *(place + 1 for place, token in enumerate(ids[:-1]) if token == 256), 513]
