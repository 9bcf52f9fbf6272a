import errno
import gzip
import json
import math
import re
import shutil
import signal
import socket

import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.data import Loader
from galore_fp8.errors import TrainingError
from galore_fp8.training import loop
from galore_fp8.training.build import learning_rate
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import checkpoint_folders, claim, divergence, read_metrics, read_run
from galore_fp8.training.loop import train
from tests.support.optimizers import RESIDUAL
from tests.support.runs import contents, small_config, write_words

TIMED = ("tokens_per_s", "elapsed_s", "mfu", "peak_memory_gib")


def untimed(folder):
    return [{key: value for key, value in row.items() if key not in TIMED} for row in read_metrics(folder)]


@pytest.fixture(scope="module")
def first_finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("finished")
    train(small_config(home))
    return home


@pytest.fixture
def finished(first_finished, tmp_path):
    record = shutil.copytree(first_finished, tmp_path, dirs_exist_ok=True) / "run" / "run.json"
    record.write_text(record.read_text().replace(str(first_finished), str(tmp_path)))
    return record.parent


@pytest.fixture
def deterministic():
    yield ["deterministic=true"] if torch.cuda.is_available() else []
    if torch.cuda.is_available():
        torch.use_deterministic_algorithms(False)


def test_a_run_logs_its_steps_and_keeps_what_export_needs(tmp_path):
    config = small_config(tmp_path, "train.steps=7", "train.log_every=2", "train.eval_every=3")
    result, folder = train(config), tmp_path / "run"
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [2, 3, 4, 6, 7]
    assert [row["step"] for row in rows if "val_loss" in row] == [3, 6, 7]
    assert [row["tokens"] for row in rows] == [row["step"] * 4 * 16 for row in rows]
    assert rows[1]["tokens_per_s"] == pytest.approx(64 / (rows[1]["elapsed_s"] - rows[0]["elapsed_s"]))
    assert rows[-1]["lr"] == pytest.approx(config.optim.final_lr_ratio * config.optim.lr)
    assert all((row["peak_memory_gib"] is None) != torch.cuda.is_available() for row in rows)
    assert result == rows[-1] == json.loads((folder / "result.json").read_text())
    assert read_run(folder).config == config
    assert (folder / "tokenizer" / "tokenizer.json").exists()
    assert find_checkpoint(folder).step == 7


@pytest.mark.parametrize("optim", ["optim=galore", RESIDUAL])
def test_a_resumed_run_is_the_same_and_logs_each_step_once(optim, tmp_path, deterministic):
    lean = ("precision=fp8", "model.dtype=bf16", "optim.moments=8bit", "train.grad_accum=2")
    config = small_config(
        tmp_path, *optim.split(), *lean, *deterministic, "checkpoint.every=3", "checkpoint.keep=3"
    )
    folder = tmp_path / "run"
    train(config)
    rows, weights = untimed(folder), {name: w.clone() for name, w in find_checkpoint(folder).weights.items()}
    wandb_id = read_run(folder).wandb_id

    while (newest := find_checkpoint(folder)).step > 3:
        shutil.rmtree(newest.path)
    with (folder / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 9, "lo')
    train(config)
    assert untimed(folder) == rows
    assert read_run(folder).wandb_id == wandb_id
    torch.testing.assert_close(dict(find_checkpoint(folder).weights), weights, rtol=0, atol=0)


def test_a_complete_run_is_left_as_it_is(finished, tmp_path):
    before = contents(finished)
    assert train(small_config(tmp_path))["step"] == 8
    with pytest.raises(ValueError, match=r"not trained with these settings \(optim\.lr was [\d.]+, is 0\.5"):
        train(small_config(tmp_path, "optim.lr=0.5"))
    assert contents(finished) == before


@pytest.mark.parametrize("lines", [0, 1])
def test_a_repeated_run_keeps_its_result_whatever_became_of_the_metrics(lines, finished, tmp_path):
    metrics = finished / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:lines]))
    before = contents(finished)
    assert train(small_config(tmp_path)) == json.loads(before[finished / "result.json"])
    assert contents(finished) == before


@pytest.mark.parametrize("rate", [20, 1e30])
def test_an_extension_that_diverges_leaves_the_complete_run_as_it_was(rate, finished, tmp_path):
    before = contents(finished)
    with pytest.raises(TrainingError, match=r"earlier result is as it was|not finite"):
        train(small_config(tmp_path, "train.steps=14", f"optim.lr={rate}", "checkpoint.keep=1"))
    assert contents(finished) == before and divergence(finished) is None


def test_an_extension_is_recorded_with_its_first_checkpoint(finished, tmp_path, monkeypatch):
    def die_at(last):
        def rate(config, step):
            if step == last:
                raise KeyboardInterrupt
            return learning_rate(config, step)

        monkeypatch.setattr("galore_fp8.training.step.learning_rate", rate)

    longer = small_config(tmp_path, "train.steps=14", "checkpoint.every=2", "checkpoint.keep=1")
    before = contents(finished)
    die_at(10)
    with pytest.raises(KeyboardInterrupt):
        train(longer)
    assert contents(finished) == before

    die_at(11)
    with pytest.raises(KeyboardInterrupt):
        train(longer)
    assert read_run(finished).config.train.steps == 14 and not (finished / "result.json").exists()
    assert (finished / "previous_result.json").read_bytes() == before[finished / "result.json"]
    assert list(checkpoint_folders(finished / "checkpoints")) == [10, 8]

    die_at(None)
    assert train(longer)["step"] == 14 and not (finished / "previous_result.json").exists()
    assert [row["step"] for row in read_metrics(finished)] == list(range(1, 15))
    assert list(checkpoint_folders(finished / "checkpoints")) == [14]


def test_a_batch_that_cannot_be_read_saves_the_steps_before_it(finished, tmp_path, monkeypatch):
    def batch(loader, step, *ranks):
        if step == 5:
            raise ValueError("words.txt, line 7 is broken")
        return whole(loader, step, *ranks)

    config, whole = small_config(tmp_path / "other"), Loader.batch
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="line 7"):
        patch.setattr(Loader, "batch", batch)
        train(config)
    assert find_checkpoint(config.run_dir).step == 5
    train(config)
    assert untimed(tmp_path / "other" / "run") == untimed(finished)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": 2, "config": 3}', '{"version": 1, "config": {}, "model": 1}', "\0"]
)
def test_a_foreign_record_is_named_and_left_alone(text, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text(text)
    with pytest.raises(ValueError, match=r"^cannot read .*run\.json: .*$"):
        train(small_config(tmp_path))
    assert contents(tmp_path / "run") == {tmp_path / "run" / "run.json": text.encode()}


def test_without_flock_a_live_run_keeps_its_folder_and_a_killed_one_does_not(tmp_path, monkeypatch):
    def no_flock(*arguments):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr("galore_fp8.training.folder._LEASE_SECONDS", 1.0)
    with claim(tmp_path):
        left_by_a_kill = (tmp_path / ".lease").read_text().replace(socket.gethostname(), "another-node")
        with pytest.raises(ValueError, match="another run is using"), claim(tmp_path):
            pass
    (tmp_path / ".lease").write_text(left_by_a_kill)
    with claim(tmp_path):
        assert (tmp_path / ".lease").read_text() != left_by_a_kill


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(tmp_path):
    with pytest.raises(ValueError, match=r"parameters needs over [\d,]+ GiB"):
        train(small_config(tmp_path, "model.hidden_size=65536", "model.num_hidden_layers=200"))


def test_a_complete_run_without_a_checkpoint_is_not_overwritten(tmp_path):
    result = train(small_config(tmp_path, "checkpoint.enabled=false"))
    before = contents(tmp_path / "run")
    assert train(small_config(tmp_path, "checkpoint.enabled=false")) == result
    with pytest.raises(ValueError, match="no checkpoint to go on from"):
        train(small_config(tmp_path, "train.steps=9", "checkpoint.enabled=true"))
    assert contents(tmp_path / "run") == before


def test_a_run_that_went_on_without_saving_is_not_trained_again(finished, tmp_path):
    longer = small_config(tmp_path, "train.steps=10", "checkpoint.enabled=false")
    result, before = train(longer), contents(finished)
    assert train(longer) == result and contents(finished) == before


def test_fewer_steps_do_not_make_an_unfinished_run_complete(tmp_path):
    train(small_config(tmp_path, "checkpoint.every=4"))
    shutil.rmtree(find_checkpoint(tmp_path / "run").path)
    (tmp_path / "run" / "result.json").unlink()
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match="at step 4 of 8"):
        train(small_config(tmp_path, "train.steps=4"))
    assert contents(tmp_path / "run") == before


def test_a_signal_during_the_last_evaluation_is_passed_on_once_the_run_is_complete(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "validation_loss", lambda *_: signal.raise_signal(signal.SIGTERM) or 1.0)
    assert train(small_config(tmp_path)) is None
    assert json.loads((tmp_path / "run" / "result.json").read_text())["step"] == 8


def test_more_steps_go_on_with_a_warning_about_the_rate(finished, tmp_path, caplog):
    train(small_config(tmp_path, "train.steps=12", "optim.scale=0.7"))
    assert "is 0.7, which moves the learning rate" in caplog.text
    assert [row["step"] for row in read_metrics(finished)] == list(range(1, 13))
    assert "move the learning rate of step 9" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.hidden_size=64", "different model (model.hidden_size was 32, is 64"),
        ("data.tokenizer=bpe:270", "different tokenizer (data.tokenizer was None, is bpe:270"),
        ("data.special_tokens=text", "different data set (data.special_tokens was tokens, is text"),
        ("seed=0", "words.txt has changed"),
        ("train.steps=4", "is at step 8, past train.steps=4"),
        ("optim.rank=8", "different optimizer (optim.rank was 4, is 8)"),
        ("optim=adamw", "different optimizer (optim.method was galore, is adamw"),
        ("optim.moments=8bit", "different optimizer (optim.moments was param, is 8bit)"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_lost(change, message, finished, tmp_path):
    before = contents(finished)
    if "has changed" in message:
        write_words(tmp_path / "words.txt", seed=1)
    with pytest.raises(ValueError, match=re.escape(message)):
        train(small_config(tmp_path, "train.steps=9", change))
    assert contents(finished) == before


@pytest.mark.parametrize("change", ["seed=1", "train.seq_len=8"])
def test_a_stream_in_another_order_is_refused_and_nothing_is_lost(change, tmp_path):
    streamed = ("data.streaming=true", "data.validation_fraction=0")
    train(small_config(tmp_path, *streamed, "train.steps=2"))
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match=f"order of the stream .{change.partition('=')[0]} was"):
        train(small_config(tmp_path, *streamed, "train.steps=3", change))
    assert contents(tmp_path / "run") == before


def test_a_folder_in_use_or_of_other_files_is_refused(tmp_path):
    with claim(tmp_path / "run"), pytest.raises(ValueError, match="another run is using"):
        train(small_config(tmp_path))
    (tmp_path / "run" / "config.yaml").write_text("mine")
    with pytest.raises(ValueError, match=r"config\.yaml would be overwritten"):
        train(small_config(tmp_path))


def test_without_run_dir_a_command_resumes_its_run_or_starts_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = small_config(tmp_path, "run_dir=null", "train.steps=2")
    train(config)
    (first,) = (tmp_path / "runs").iterdir()
    (first / "result.json").unlink()
    train(config)
    assert list((tmp_path / "runs").iterdir()) == [first]
    train(config)
    assert (tmp_path / "runs" / f"{first.name}-2" / "result.json").exists()


def test_a_failed_preflight_stops_the_run_before_its_first_step(tmp_path, monkeypatch):
    def fail(*arguments):
        raise TrainingError("quantize is off")

    monkeypatch.setattr(loop, "preflight", fail)
    with pytest.raises(TrainingError, match="quantize is off"):
        train(small_config(tmp_path, "train.preflight=true"))
    assert read_metrics(tmp_path / "run") == []


@pytest.mark.parametrize("gradient", ["projected", "full"])
def test_diagnostics_are_shares_and_change_nothing(gradient, tmp_path, deterministic):
    settings = ("precision=fp8", f"optim.gradient={gradient}", "train.log_every=4", *deterministic)
    plain = train(small_config(tmp_path / "plain", *settings))
    watched = train(small_config(tmp_path / "watched", *settings, "train.diagnostics=true"))
    assert 0 < watched["energy_kept"] < 1 and 0 <= watched["fp8_underflow"] < 0.1
    assert watched["val_loss"] == plain["val_loss"] and "energy_kept" not in plain


def test_the_c4_experiment_streams_files_of_c4s_form(tmp_path):
    text = write_words(tmp_path / "words.txt").read_text()
    for split, start in (("train", 0), ("validation", 15_000)):
        with gzip.open(tmp_path / f"c4-{split}.00000-of-00001.json.gz", "wt") as stream:
            for at in range(start, start + 5000, 500):
                page = {"text": text[at : at + 500], "timestamp": "2019-04-25T12:57:54Z", "url": f"/{at}"}
                stream.write(json.dumps(page) + "\n")
    shrunk = "model=tiny precision=fp32 logger=none optim.rank=8 train.steps=2 train.eval_sequences=2"
    local = [
        f"data.path={tmp_path}/c4-train.*",
        f"data.validation_path={tmp_path}/c4-validation.*",
        f"data.cache_dir={tmp_path}/cache",
        f"run_dir={tmp_path}/run",
    ]
    small = [
        "data.tokenizer=bytes",
        "train.batch_size=4",
        "train.micro_batch_size=2",
        "train.preflight=false",
    ]
    result = train(load_config(["experiment=c4_60m", *shrunk.split(), *local, *small]))
    assert result["tokens"] == 2 * 4 * 256 and result["val_loss"] < math.log(257)
