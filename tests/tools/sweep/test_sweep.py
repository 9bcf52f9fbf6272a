"""The command, with real trials."""

import csv
import json
import shutil
import signal
import threading
from pathlib import Path

import filelock
import pytest

from galore_fp8.cli.main import main
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import read_metrics
from tests.support.ranks import wait_until
from tests.support.runs import write_words

SWEEP = """
grid:
  logger: none
  precision: fp32
  model.hidden_size: 32
  model.intermediate_size: 64
  train.seq_len: 16
  train.micro_batch_size: 2
  train.steps: 4
  train.log_every: 1
  train.eval_sequences: 2
  train.preflight: false
  data.path: words.txt
variants:
  broken: {data.path: absent.txt}
  good: {}
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, fork_server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GALORE_FP8_CACHE", str(tmp_path / "cache"))
    write_words(tmp_path / "words.txt")
    (tmp_path / "mine.yaml").write_text(SWEEP)
    return ["sweep", str(tmp_path / "mine.yaml"), "--out", str(tmp_path / "my runs, é")]


def report(folder):
    return list(csv.DictReader((folder / "report.csv").read_text().splitlines()))


def test_it_outlives_a_failure_and_a_signal_makes_its_trial_save(sweep, capsys):
    trial = Path(sweep[-1], "good")

    def stop():
        wait_until(lambda: read_metrics(trial))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    threading.Thread(target=stop, daemon=True).start()
    # Far more steps than it gets to: the signal must come in the middle.
    assert main([*sweep, "train.steps=100000"]) == 130
    told = capsys.readouterr().err
    assert "broken failed" in told and "absent.txt" in told
    assert find_checkpoint(trial).step == len(read_metrics(trial))


def test_it_resumes_and_skips_only_what_trained_as_it_now_asks(sweep, tmp_path, capsys):
    folder, arguments = Path(sweep[-1]), [*sweep, "checkpoint.every=2", "optim.eps=1e-6"]
    trial, only = folder / "good", [*arguments, "--only", "g*"]
    assert main(arguments) == 1
    whole = read_metrics(trial)
    assert json.loads((trial / "run.json").read_text())["config"]["logger"]["group"] == folder.name

    def assert_changes_are_refused():
        before = {file: file.read_bytes() for file in trial.rglob("*") if file.is_file()}
        assert main([*only, "optim.lr=1e-6"]) == 2
        assert "other settings (optim.lr was" in capsys.readouterr().err
        assert main([word for word in only if word != "optim.eps=1e-6"]) == 2
        assert "other settings (optim.eps was" in capsys.readouterr().err
        write_words(tmp_path / "words.txt", seed=1)
        assert main(only) == 2
        assert f"the data of {trial} has changed" in capsys.readouterr().err
        write_words(tmp_path / "words.txt")
        assert {file: file.read_bytes() for file in trial.rglob("*") if file.is_file()} == before

    assert_changes_are_refused()
    (trial / "result.json").unlink()  # as if it had stopped at step 2
    shutil.rmtree(find_checkpoint(trial).path)
    assert_changes_are_refused()

    assert main(only) == 0
    assert read_metrics(trial)[:2] == whole[:2]
    good, broken = report(folder)
    assert (good["name"], float(good["loss_mean"])) == ("good", whole[-1]["val_loss"])
    assert "absent.txt" in broken["problem"]
    log = (trial / "log.txt").read_text()
    assert main(only) == 0
    assert (trial / "log.txt").read_text() == log


def test_a_trial_that_release_0_1_began_goes_on_with_its_own_defaults(sweep, pytestconfig, tmp_path, capsys):
    stored, trial = pytestconfig.rootpath / "tests/training/release_0_1", Path(sweep[-1], "trial")
    expected = json.loads((stored / "expected.json").read_text())
    shutil.copytree(stored / expected["folder"], trial)
    (trial / "trial.json").write_text('{"version": 1, "label": "", "at_once": 1, "error": null}')
    (tmp_path / "mine.yaml").write_text("grid: {}")
    command = [*sweep, *expected["command"].split()]
    assert main([*command, "optim=galore_c4"]) == 2
    assert "other settings" in capsys.readouterr().err
    for _ in ("resumes", "is finished"):
        assert main(command) == 0
        assert [row["loss"] for row in read_metrics(trial)] == pytest.approx(expected["losses"], rel=1e-4)
    assert (trial / "log.txt").read_text().count("after step 3") == 1


def test_a_diverged_trial_fails_and_is_no_result(sweep, capsys):
    assert main([*sweep, "--only", "good*", "optim=adamw", "optim.lr=0.01,20"]) == 1
    assert "1 of 2 trials failed: good,optim.lr=20" in capsys.readouterr().err
    good, diverged = report(Path(sweep[-1]))
    assert good["name"] == "good optim.lr=0.01"
    assert diverged["loss_mean"] == "" and "diverged" in diverged["problem"]


def test_a_failed_trial_shows_in_the_exit_status(sweep, capsys):
    assert main([*sweep, "--only", "broken"]) == 1
    assert "1 of 1 trials failed: broken" in capsys.readouterr().err


def test_a_second_sweep_in_one_folder_is_refused(sweep, capsys):
    with filelock.FileLock(Path(sweep[-1]) / ".lock"):
        assert main(sweep) == 2
    assert "another sweep is using" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optim.rnk=4"], "optim.rank"),
        (["--only", "bad"], "matches no trial"),
        (["--at-once", "0"], "--at-once"),
    ],
)
def test_a_mistake_starts_nothing(sweep, arguments, message, capsys):
    assert main([*sweep, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path(sweep[-1]).exists()


def test_shipped_sweeps_go_by_name(capsys):
    assert main(["sweep", "smoke", "--list", "seed=1"]) == 0
    assert capsys.readouterr().out.split() == ["adamw_bf16,seed=1", "galore_fp8,seed=1"]
    assert main(["sweep", "smok"]) == 2
    assert "smoke" in capsys.readouterr().err
