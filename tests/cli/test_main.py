import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from galore_fp8.cli.main import COMMANDS, main
from galore_fp8.training.folder import read_run
from tests.support.runs import SMALL, small_overrides, write_words

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_exists(name):
    assert callable(resolve_name(f"galore_fp8.cli.{COMMANDS[name][0]}"))


def test_help_and_mistakes_do_not_wait_for_torch():
    program = """
import contextlib, sys
from galore_fp8.cli.main import main
for arguments in (["--help"], ["train", "--help"], ["train", "train.steps=0"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "export" in done.stdout and "llama_7b" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "did you mean train?"),
        (["train", "optim.rnak=4"], "did you mean optim.rank?"),
        (["train", "model.hidden_size=1000000"], "less than or equal to 65536"),
        (["estimate", "model.num_hidden_layers=100000000"], "less than or equal to 1024"),
        (["train", "train.seq_len=-4"], "train.seq_len"),
        (["train", "data.path=./absent.txt"], "absent.txt"),
        (["train", "model.vocab_size=100"], "model.vocab_size is 100"),
        (["train", "optim.rule=lion"], "optim.rule"),
        (["train", "train.batch_size=12"], "train.batch_size=12 is not a multiple"),
    ],
)
def test_a_mistake_prints_one_line(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("GALORE_FP8_CACHE", str(tmp_path / "cache"))
    assert main(arguments) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_multirun_gives_each_job_a_folder_and_its_own_precision(tmp_path):
    fixed = [given for given in small_overrides(tmp_path) if not given.startswith("precision")]
    assert main(["train", "-m", *fixed, "precision=fp32,bf16,fp8"]) == 0
    losses = {}
    for precision in ("fp32", "bf16", "fp8"):
        folder = tmp_path / "run" / f"precision={precision}"
        assert read_run(folder).config.precision == precision
        losses[precision] = json.loads((folder / "result.json").read_text())["val_loss"]
    assert len(set(losses.values())) == 3
    assert max(losses.values()) < 1.05 * min(losses.values())


def test_a_saved_config_repeats_its_run(tmp_path, capsys):
    assert main(["train", *small_overrides(tmp_path)]) == 0
    assert main(["train", "--config-dir", "run", "--config-name", "config", "run_dir=again"]) == 0
    first, second = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("run", "again"))
    assert first["val_loss"] == second["val_loss"]
    assert {file.name for file in tmp_path.iterdir()} == {"run", "again", "cache", "words.txt"}
    assert main(["train", "--config-dir", "run", "--config-name", "config", "precision=bf16"]) == 2
    assert "change its file instead" in capsys.readouterr().err


def test_flags_may_stand_between_overrides(tmp_path, capsys):
    (tmp_path / "mine" / "model").mkdir(parents=True)
    (tmp_path / "mine" / "model" / "wide.yaml").write_text("hidden_size: 640")
    assert main(["train", "seed=7", "--config-dir", "mine", "model=wide", "--cfg", "job", "run_dir=a,b"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["seed"], shown["model"]["hidden_size"], shown["run_dir"]) == (7, 640, "a,b")


@pytest.mark.parametrize("command", ["train", "smoke", "estimate"])
def test_ones_own_experiment_is_found_and_needs_its_header(command, tmp_path, capsys):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "bare.yaml").write_text("seed: 1")
    assert main([command, "--config-dir", "mine", "experiment=bare"]) == 2
    assert "# @package _global_" in capsys.readouterr().err


def test_eval_reads_quotes_and_null_as_train_does(tmp_path, capsys):
    assert main(["train", *small_overrides(tmp_path)]) == 0
    assert main(["eval", "run", "data.path=words.txt", "train.eval_sequences=4"]) == 0
    assert main(["eval", "run", "data.path='words.txt'", "data.name=null", "train.eval_sequences=4"]) == 0
    plain, quoted = capsys.readouterr().out.splitlines()
    assert plain == quoted


def test_a_run_as_a_pretrained_model_is_pointed_to_export(tmp_path, capsys):
    (tmp_path / "run.json").write_text("{}")
    assert main(["train", f"model.pretrained={tmp_path}"]) == 2
    assert "galore-fp8 export" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
def test_make_trains_with_awkward_paths_and_no_wandb_key(tmp_path):
    folder = tmp_path / "é, a=b $c"
    folder.mkdir()
    text = write_words(folder / "my text.txt")
    settings = [given for given in SMALL if not given.startswith(("logger", "train.preflight"))]
    paths = f"data.path='{text}' run_dir='{folder}/run' data.cache_dir='{folder}/cache'"
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MAKE"))
    }
    done = subprocess.run(
        ["make", "train", f"PYTHON={sys.executable}", f"ARGS={' '.join(settings)} {paths}"],
        cwd=ROOT,
        env=environment | {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((folder / "run" / "result.json").read_text())["step"] == 8
    assert list((folder / "run" / "wandb").glob(f"offline-run-*{read_run(folder / 'run').wandb_id}"))
    assert "gemm=" in done.stderr
