"""The command, with real trials."""

import csv
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from galore_fp8.cli.main import main
from galore_fp8.training.metrics import read_metrics

ROOT = Path(__file__).parents[3]
SWEEP = """
grid:
  logger: none
  precision: fp32
  model.hidden_size: 32
  model.intermediate_size: 64
  train.seq_len: 16
  train.micro_batch_size: 2
  train.steps: 100
  train.log_every: 1
  train.eval_sequences: 2
variants:
  broken: {data.path: absent.txt}
  good: {}
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (tmp_path / "mine.yaml").write_text(SWEEP)
    return ["sweep", str(tmp_path / "mine.yaml"), "--out", str(tmp_path / "my runs, é")]


def test_it_outlives_a_failure_resumes_after_a_stop_and_skips_what_is_done(sweep, capsys):
    folder = Path(sweep[-1])
    # Far more steps than it gets to: the signal must come in the middle.
    command = [sys.executable, "-m", "galore_fp8", *sweep, "train.steps=100000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        deadline = time.monotonic() + 300
        while not read_metrics(folder / "good") and first.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        first.send_signal(signal.SIGTERM)
        told = first.communicate()[1]
    assert first.returncode == 130
    assert "broken failed" in told and "absent.txt" in told

    stopped = read_metrics(folder / "good")
    steps = f"train.steps={len(stopped) + 3}"
    assert main([*sweep, steps, "--only", "g*"]) == 0
    finished = read_metrics(folder / "good")
    assert finished[:-3] == stopped
    assert json.loads((folder / "good" / "run.json").read_text())["config"]["logger"]["group"] == folder.name
    good, broken = csv.DictReader((folder / "report.csv").read_text().splitlines())
    assert (good["name"], float(good["loss_mean"])) == ("good", finished[-1]["val_loss"])
    assert "absent.txt" in broken["problem"]

    log = (folder / "good" / "log.txt").read_text()
    assert main([*sweep, steps, "--only", "good"]) == 0
    assert (folder / "good" / "log.txt").read_text() == log
    assert main([*sweep, steps, "--only", "good", "optim.lr=0.5"]) == 2
    assert "other settings (optim.lr was" in capsys.readouterr().err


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
