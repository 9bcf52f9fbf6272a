"""A command finds its run, and the run keeps its settings, whatever a later release changes."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import yaml

from galore_fp8.cli import config as cli_config
from galore_fp8.cli import train as cli_train
from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.training.command import find_run
from galore_fp8.training.config import KEY_TYPES, Config, OptimConfig, flatten, nest
from galore_fp8.training.folder import FORMER_VALUES, divergence, read_metrics, read_run
from galore_fp8.training.loop import train
from tests.support.runs import SMALL, write_words

# Release 0.1 ran COMMAND here and was stopped after step 3. Never write it anew.
STORED = Path(__file__).parent / "release_0_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
COMMAND = EXPECTED["command"].split()
FOLDER = Path("runs", EXPECTED["folder"])
RECORDED = flatten(json.loads((STORED / FOLDER.name / "run.json").read_text())["config"])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GALORE_FP8_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    write_words(tmp_path / "words.txt")
    shutil.copytree(STORED / FOLDER.name, FOLDER)


@pytest.fixture
def upgrade(tmp_path, monkeypatch):
    """Call it to change defaults, change the default optimizer, and edit or delete a preset."""

    def upgrade(preset):
        configs = shutil.copytree(cli_config.CONFIG_DIR, tmp_path / "configs")
        root = configs / "train.yaml"
        root.write_text(root.read_text() + "seed: 5\ntrain: {clip: 0.01}\n")
        (configs / "optim" / "galore.yaml").write_text("method: adamw")
        if preset != "deleted":
            (configs / "optim" / "galore_quality.yaml").write_text("lr: 0.5")
        for module in (cli_config, cli_train):
            monkeypatch.setattr(module, "CONFIG_DIR", configs)

    return upgrade


def write_experiment(overrides):
    """The same settings in a file of one's own. Returns the arguments that use it."""
    pairs = dict(override.split("=") for override in overrides)
    groups = [{f"override /{name}": pairs.pop(name)} for name in ("optim", "logger") if name in pairs]
    content = {"defaults": groups} | nest({key: yaml.safe_load(value) for key, value in pairs.items()})
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/own.yaml").write_text("# @package _global_\n" + yaml.safe_dump(content))
    return ["--config-dir", "mine", "experiment=own"]


def assert_went_on_as_the_release_does(folder):
    rows = read_metrics(folder)
    assert rows[:3] == read_metrics(STORED / FOLDER.name)
    assert [row["loss"] for row in rows] == pytest.approx(EXPECTED["losses"], abs=1e-5)
    assert read_run(folder).config.flat() | {"run_dir": None} == RECORDED | FORMER_VALUES


@pytest.mark.parametrize(
    ("way", "preset"),
    [
        ("plain", "edited"),
        ("plain", "deleted"),
        ("run_dir", "edited"),
        ("-m", "deleted"),
        ("-m run_dir", "deleted"),
        ("own file", "deleted"),
    ],
)
def test_the_releases_run_resumes_under_its_command(way, preset, upgrade):
    upgrade(preset)
    folder, arguments = FOLDER, write_experiment(COMMAND) if way == "own file" else COMMAND
    if way == "run_dir":
        folder, arguments = FOLDER.rename("kept"), [*COMMAND, "run_dir=kept"]
    elif way == "-m":
        arguments = ["-m", *COMMAND]
    elif way == "-m run_dir":
        folder = FOLDER.rename("runs/train.log_every=1")
        arguments = ["-m", *COMMAND, "run_dir=runs", "train.log_every=1,1"]
        arguments.remove("train.log_every=1")
    assert main(["train", *arguments]) == 0
    assert_went_on_as_the_release_does(folder)
    assert list(Path("runs").glob("*/")) == ([] if way == "run_dir" else [folder])


def test_a_readers_advice_leads_back_to_the_run():
    Path("words.txt").write_bytes(Path("words.txt").read_text().encode("cp037"))
    with pytest.raises(ValueError, match=rf"data\.encoding.*add run_dir={FOLDER} too$"):
        train(load_config(COMMAND))
    train(load_config([*COMMAND, "data.encoding=cp037", f"run_dir={FOLDER}"]))
    assert [row["loss"] for row in read_metrics(FOLDER)] == pytest.approx(EXPECTED["losses"], abs=1e-5)


def test_other_ranks_share_the_recorded_batch_unless_the_command_changes_it():
    def batch(ranks, *overrides):
        config = find_run(load_config([*COMMAND, f"run_dir={FOLDER}", *overrides]), ranks)[1]
        return config.train.sequences(ranks)

    recorded = read_run(FOLDER).batch_size
    assert batch(1) == batch(2) == batch(recorded) == recorded
    assert batch(2, "train.grad_accum=3") == 6 * RECORDED["train.micro_batch_size"]
    with pytest.raises(ValueError, match=rf"3 ranks cannot share.*train\.batch_size={3 * recorded} "):
        batch(3)
    assert batch(3, f"train.batch_size={3 * recorded}", "train.grad_accum=null") == 3 * recorded


def test_the_releases_run_resumes_from_python():
    train(Config.from_dict(nest(RECORDED)))
    assert_went_on_as_the_release_does(FOLDER)


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [([], 1), (COMMAND, 2), (COMMAND[1:], 1), ([*COMMAND, "seed=1"], 1), ([*COMMAND, "optim=adamw"], 1)],
)
def test_no_other_command_adopts_the_releases_run(overrides, ranks, upgrade):
    upgrade("edited")
    chosen = {override.partition("=")[0]: override for override in overrides}
    assert not find_run(load_config(list(chosen.values())), ranks)[0].exists()
    assert find_run(Config(), 1)[0] != FOLDER


def test_only_what_is_newly_said_is_laid_over_the_record(upgrade):
    upgrade("edited")
    folder, config = find_run(load_config([*COMMAND, "optim.eps=1e-3", f"run_dir={FOLDER}"]), 1)
    assert config.flat() == RECORDED | FORMER_VALUES | {"optim.eps": 1e-3, "run_dir": str(folder)}
    assert find_run(load_config([f"run_dir={FOLDER}", "optim=galore"]), 1)[1].optim.method == "adamw"
    assert find_run(load_config([f"run_dir={FOLDER}"]), 1)[1].optim.lr == RECORDED["optim.lr"]


def test_a_deleted_preset_starts_no_new_run(upgrade):
    upgrade("deleted")
    with pytest.raises(ValueError, match="optim=galore_quality does not exist; choose from adamw") as caught:
        load_config([*COMMAND, "seed=1"])
    assert str(caught.value).count("galore_quality") == 1


def test_a_run_of_today_is_found_after_an_upgrade_but_not_after_an_edit_of_ones_own_file(upgrade):
    overrides = [*SMALL, "data.path=words.txt"]
    assert main(["train", *write_experiment(overrides)]) == 0
    (folder,) = set(Path("runs").iterdir()) - {FOLDER}
    (folder / "result.json").unlink()
    upgrade("deleted")
    today = load_config(["experiment=own"], "mine")
    assert today != read_run(folder).config and find_run(today, 1) == (folder, read_run(folder).config)
    assert not find_run(today, 2)[0].exists()
    assert not find_run(dataclasses.replace(today, seed=9), 1)[0].exists()

    write_experiment([*overrides, "optim.eps=0.5"])
    assert not find_run(load_config(["experiment=own"], "mine"), 1)[0].exists()
    config = find_run(load_config(["experiment=own", f"run_dir={folder}"], "mine"), 1)[1]
    assert (config.optim.eps, config.optim.method, config.seed) == (0.5, "galore", 0)


def test_from_python_a_value_that_equals_the_default_still_counts():
    config = find_run(Config(run_dir=str(FOLDER), optim=OptimConfig(lr=OptimConfig.lr)), 1)[1]
    assert config.optim.lr == OptimConfig.lr != RECORDED["optim.lr"]


def test_every_key_since_the_release_has_the_value_that_its_runs_meant():
    assert KEY_TYPES.keys() - RECORDED.keys() == FORMER_VALUES.keys()


@pytest.mark.parametrize(
    ("loss", "val_loss", "reason"),
    [(5.0, 5.0, None), (0.1, 12.0, None), (5.0, None, "not finite"), (5.0, 34665.0, "risen to 34665")],
)
def test_the_releases_metrics_tell_whether_it_diverged(loss, val_loss, reason):
    with (FOLDER / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, "loss": loss, "val_loss": val_loss}))
    assert divergence(FOLDER) is None if reason is None else reason in divergence(FOLDER)


def test_a_preset_that_is_chosen_anew_is_not_scaled_for_another_width():
    sizes = ["model.hidden_size=1024", "model.num_hidden_layers=1", "model.intermediate_size=8"]
    rest = ["data.path=words.txt", "run_dir=wide", "optim.rank=4", "train.steps=1"]
    assert main(["train", *SMALL, *sizes, *rest]) == 0
    with pytest.raises(ValueError, match="name wide's model too, of width 1024"):
        find_run(load_config(["run_dir=wide", "optim=galore"]), 1)
    assert find_run(load_config(["run_dir=wide", "optim=galore", *sizes]), 1)[1].optim.head_scale == 0.125
