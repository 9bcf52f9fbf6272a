import csv
import dataclasses
import functools
import json

import pytest

from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.cli.sweep import csv_text, markdown
from galore_fp8.tools.sweep.summary import summarize, write_trial

config_of = functools.cache(lambda *overrides: load_config(overrides))
SIZES = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def write_run(folder, losses, *overrides, seconds=10.0, finished=True, metric="val_loss", **changes):
    """In format 1. 1000 tokens take `seconds`, after 50 s of compiling."""
    folder.mkdir(parents=True, exist_ok=True)
    config = dataclasses.replace(config_of(*overrides), run_dir=str(folder))
    record = {"version": 1, "config": config.to_dict(), "model": SIZES | {"num_attention_heads": 1}}
    record |= {
        "identity": {"data": "d", "tokenizer": "t"},
        "eos_token_id": 0,
        "batch_size": 8,
        "wandb_id": "",
    }
    (folder / "run.json").write_text(json.dumps(record | changes))
    rows = [
        {"step": n, "tokens": 1000 * n, "elapsed_s": 50 + seconds * n, "peak_memory_gib": n, "loss": loss}
        | {metric: loss}
        for n, loss in enumerate(losses, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if finished:
        (folder / "result.json").write_text(json.dumps(rows[-1]))


@pytest.fixture
def runs(tmp_path):
    write_run(tmp_path / "a0", [5.0, 4.0, 3.4], "optim.method=adamw", "seed=0")
    write_run(tmp_path / "a1", [5.0, 4.0, 3.6], "optim.method=adamw", "seed=1")
    write_run(tmp_path / "deeper" / "g", [4.0, 3.0, 2.0], seconds=4.0)
    return tmp_path


def test_the_tables_hold_the_figures_worked_out_by_hand(runs):
    assert main(["report", str(runs)]) == 0
    galore, adamw = csv.DictReader((runs / "report.csv").read_text().splitlines())
    assert (adamw["name"], galore["name"]) == ("optim.method=adamw", "optim.method=galore")
    expected = {"seeds": 2, "loss_mean": 3.5, "loss_std": 0.02**0.5, "tokens_per_s": 100, "seconds": 30}
    expected |= {"peak_memory_gib": 3, "target_loss": 3.5, "seconds_to_target": 30}
    assert {key: float(adamw[key]) for key in expected} == pytest.approx(expected)
    assert (float(galore["seconds_to_target"]), galore["loss_std"]) == (6.0, "")
    page = (runs / "report.md").read_text()
    assert "3.5000 ± 0.1414" in page
    for name in ("loss_tokens.png", "loss_time.png"):
        assert f"]({name})" in page
        assert (runs / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("target", "times"), [("4.5", [4.0, 15.0]), ("optim.method=galore", [12.0, None]), ("1", [None, None])]
)
def test_the_target_is_a_loss_or_a_row(runs, target, times):
    summary = summarize(runs, target)
    assert [result.seconds_to(summary.target) for result in summary.results] == times


def test_broken_runs_are_listed_and_do_not_enter_the_means(runs):
    write_run(runs / "cut", [1.0], "optim.method=adamw", "seed=2", finished=False)
    write_run(runs / "diverged", [1.0, None], "optim.method=adamw", "seed=3")
    write_run(runs / "exploded", [5.0, 34665.0], "optim.method=adamw", "seed=4")
    write_run(runs / "damaged", [1.0])
    (runs / "damaged" / "run.json").write_text("{")
    write_trial(runs / "never began", "x", 1, "out of GPU memory")
    summary = summarize(runs)
    assert [result.loss for result in summary.results] == [2.0, 3.5]
    problems = dict(summary.problems)
    assert "run.json" in problems.pop("damaged")
    assert all(problems.pop(name).startswith("diverged") for name in ("diverged", "exploded"))
    assert problems == {"cut": "unfinished, at step 1", "never began": "out of GPU memory"}
    assert "- never began: out of GPU memory" in markdown(summary)


@pytest.mark.parametrize(
    ("overrides", "changes", "names"),
    [
        ([], {"identity": {"data": "e", "tokenizer": "t"}}, ["mine data=d", "mine data=e"]),
        ([], {"identity": {"data": "d", "tokenizer": "u"}}, ["mine tokenizer=t", "mine tokenizer=u"]),
        ([], {"batch_size": 16}, ["mine global_batch=8", "mine global_batch=16"]),
        (["train.steps=7"], {}, ["mine train.steps=300", "mine train.steps=7"]),
    ],
)
def test_seeds_that_differ_in_anything_else_are_rows_apart(tmp_path, overrides, changes, names):
    write_run(tmp_path / "0", [4.0, 2.0])
    write_run(tmp_path / "1", [4.0, 3.0], "seed=1", *overrides, **changes)
    for folder in tmp_path.iterdir():
        write_trial(folder, "mine", 1)
    summary = summarize(tmp_path)
    assert [(result.name, result.loss) for result in summary.results] == [(names[0], 2.0), (names[1], 3.0)]
    assert ("losses do not compare" in markdown(summary)) == ("identity" in changes)


@pytest.mark.parametrize("folder", ["optim={preset},seed={seed}", "fp8-{preset}-{seed}"])
def test_the_jobs_of_a_multirun_are_named_by_their_presets(tmp_path, monkeypatch, folder):
    """Their folders are named by their choices under a `run_dir`, and by a hash without one."""
    monkeypatch.setattr("galore_fp8.tools.sweep.plots.write_plots", lambda *arguments: {})
    for loss, preset in enumerate(["adamw", "galore", "galore_paper"], 1):
        for seed in (0, 1):
            name = folder.format(preset=preset, seed=seed)
            write_run(tmp_path / name, [4.0, loss], f"optim={preset}", f"seed={seed}")
    assert main(["report", str(tmp_path)]) == 0
    rows = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert {row["name"]: row["seeds"] for row in rows} == {
        "optim=adamw": "2", "optim=galore": "2", "optim=galore_paper": "2",
    }  # fmt: skip


def test_speeds_come_from_the_seeds_that_ran_alone(tmp_path):
    for seed, (seconds, at_once) in enumerate([(30.0, 3), (10.0, 1)]):
        write_run(tmp_path / str(seed), [4.0, 3.0], f"seed={seed}", seconds=seconds)
        write_trial(tmp_path / str(seed), "mine", at_once)
        summary = summarize(tmp_path)
        assert summary.results[0].tokens_per_s == pytest.approx(1000 / seconds)
        assert ("†" in markdown(summary)) == (at_once > 1)


def test_a_repeated_seed_counts_once_and_still_gives_its_speed(tmp_path):
    for name, seed, loss, seconds, at_once in [
        ("a", 0, 3.0, 30, 3),
        ("b", 1, 4.0, 30, 3),
        ("c", 0, 3.2, 10, 1),
    ]:
        write_run(tmp_path / name, [5.0, loss], f"seed={seed}", seconds=seconds)
        write_trial(tmp_path / name, "mine", at_once)
    (row,) = csv.DictReader(csv_text(summarize(tmp_path)).splitlines())
    expected = {"seeds": 2, "loss_mean": 3.55, "loss_std": 0.9 / 2**0.5, "loss_min": 3.1, "tokens_per_s": 100}
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)


def test_without_validation_the_training_loss_is_reported(tmp_path):
    write_run(tmp_path, [3.0], metric="loss")
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert "Training loss" in (tmp_path / "out" / "report.md").read_text()


@pytest.mark.parametrize("label", ["=1+1", "+a", "-a", "@a", "\t=a", " =a"])
def test_no_name_becomes_a_formula(tmp_path, label):
    write_run(tmp_path / "run", [3.0])
    write_trial(tmp_path / "run", label, 1)
    write_trial(tmp_path / "failed", "", 1, label)
    done, failed = csv.DictReader(csv_text(summarize(tmp_path)).splitlines())
    assert (done["name"], failed["problem"]) == (f"'{label.strip()}", f"'{label}")


def test_no_name_becomes_markup(tmp_path):
    write_run(tmp_path / "run", [4.0, 3.0])
    write_trial(tmp_path / "run", "_a_ b_c|<i>[x](y)\n$\\bad$", 1)
    assert main(["report", str(tmp_path)]) == 0
    assert r"| \_a\_ b_c\|&lt;i&gt;\[x\](y) \$\\bad\$ |" in (tmp_path / "report.md").read_text()


def test_mistakes_are_one_line(runs, capsys):
    (runs / "empty").mkdir()
    for arguments, message in [
        ([f"{runs}/absent"], "is not a folder"),
        ([f"{runs}/empty"], "holds no runs"),
        ([str(runs), "--target", "adam"], "optim.method=adamw"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
