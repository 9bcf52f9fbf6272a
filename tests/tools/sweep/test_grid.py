import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.cli.config import CONFIG_DIR, load_config
from galore_fp8.tools.sweep.grid import read_trials

SWEEP = """
grid:
  optim.lr: 1e-3
  seed: [0, 1]
variants:
  adamw: {optim: adamw, optim.lr: 1e-2}
  galore: {optim.rank: [8, 16]}
"""


@pytest.fixture
def trials(tmp_path):
    def read(text, *arguments):
        (tmp_path / "sweep.yaml").write_text(text)
        return read_trials(tmp_path / "sweep.yaml", arguments)

    return read


def test_each_variant_runs_at_each_point_seed_by_seed(trials):
    found = trials(SWEEP)
    assert [trial.name for trial in found] == [
        f"{name},seed={seed}"
        for seed in (0, 1)
        for name in ("adamw", "galore,optim.rank=8", "galore,optim.rank=16")
    ]
    assert found[0].overrides == ("optim.lr=1e-2", "seed=0", "optim=adamw")
    assert found[5].overrides == ("optim.lr=1e-3", "seed=1", "optim.rank=16")
    assert found[2].label == found[5].label == "galore optim.rank=16"


def test_arguments_narrow_an_axis_without_renaming_and_add_new_ones(trials):
    assert {trial.name for trial in trials(SWEEP, "seed=1")} < {trial.name for trial in trials(SWEEP)}
    found = trials(
        "grid: {optim.lr: 1}", "precision=fp8,bf16", "data.path=a,b", "optim.betas=[0.9,0.95]", "optim.lr=2"
    )
    assert [trial.name for trial in found] == ["precision=fp8", "precision=bf16"]
    config = load_config(found[1].overrides)
    assert (config.data.path, config.optim.betas, config.optim.lr) == ("a,b", (0.9, 0.95), 2)


def test_lists_and_null_are_values_too(trials):
    (trial,) = trials("grid: {optim.betas: [[0.8, 0.9]], train.clip: null}")
    config = load_config(trial.overrides)
    assert (config.optim.betas, config.train.clip) == ((0.8, 0.9), None)


@given(st.lists(st.text("ab./\\ é_", max_size=200), min_size=2, max_size=4, unique=True))
def test_any_values_give_distinct_plain_folder_names(tmp_path_factory, values):
    file = tmp_path_factory.mktemp("grid") / "sweep.yaml"
    file.write_text("variants:\n" + "".join(f"  '{value}': {{}}\n" for value in values), encoding="utf-8")
    names = {trial.name for trial in read_trials(file)}
    assert len(names) == len(values)
    assert all(re.fullmatch(r"\w[\w.-]{0,130}", name, re.ASCII) for name in names)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", [], "sections `grid` and `variants`"),
        ("gird: {seed: 1}", [], "sections `grid` and `variants`"),
        ("grid: [seed=1]", [], "grid must be a mapping"),
        ("grid: {optim: {rank: 1}}", [], "grid.optim is nested"),
        ("variants: {a: {seed: []}}", [], "variants.a.seed has no values"),
        ("grid: {seed: [1", [], "sweep.yaml"),
        ("grid: {seed: [1, 1]}", [], "seed=1 twice"),
        (SWEEP, ["run_dir=x"], "--out"),
        (SWEEP, ["seed"], "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(trials, text, arguments, message):
    with pytest.raises(ValueError, match=message):
        trials(text, *arguments)


@pytest.mark.parametrize("file", sorted((CONFIG_DIR / "sweep").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_trial_of_a_shipped_sweep_composes_to_a_config_of_its_own(file):
    configs = [load_config(trial.overrides) for trial in read_trials(file, ["data.path=text.txt", "seed=0"])]
    assert len(set(map(repr, configs))) == len(configs) > 1
