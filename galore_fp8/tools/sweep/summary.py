"""From a folder of runs to one result for each setting, over its seeds."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from galore_fp8.training.config import Config
from galore_fp8.training.folder import RECORD, RESULT, Row, divergence, read_metrics, read_run, write_json

VERSION = 1
TRIAL = "trial.json"
# These say where a run's output goes, and change nothing that it computes.
_BOOKKEEPING = ("run_dir", "logger.", "checkpoint.", "data.cache_dir")
# What can differ between runs of one config, each with the settings that would explain a difference.
_CIRCUMSTANCES = {
    "data": ("data.", "model.pretrained"),
    "tokenizer": ("data.", "model.pretrained"),
    "global_batch": ("train.micro_batch_size", "train.grad_accum", "train.batch_size"),
}

Presets = Callable[[], dict[str, Config]]  # by a choice such as "optim=adamw"; slow, so asked for at need


@dataclass(frozen=True)
class RunFolder:
    """A run, or a trial that never got as far.

    Attributes:
        problem: Why it has no result; None if it has.
        at_once: How many trials shared its device at most.
        settings: Its config by dotted key.
        circumstances: The fingerprints of its data and tokenizer, and its batch over all ranks.
    """

    path: Path
    problem: str | None
    label: str = ""
    at_once: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    circumstances: dict[str, Any] = field(default_factory=dict)
    metrics: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """The finished runs that differ only in their seed. The curve has the steps that all of them measured.

    Attributes:
        tokens, seconds: [points], the latter a mean over the runs that had their device to themselves.
        losses: [seeds, points]. Several runs of one seed count once, as their mean.
        shared: No run had, so the speed is not the setting's own.
    """

    name: str
    settings: dict[str, Any]
    circumstances: dict[str, Any]
    tokens: np.ndarray
    seconds: np.ndarray
    losses: np.ndarray
    peak_memory_gib: float | None
    shared: bool

    @property
    def curve(self) -> np.ndarray:
        return self.losses.mean(0)

    @property
    def loss(self) -> float:
        return float(self.curve[-1])

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the final loss."""
        return statistics.stdev(self.losses[:, -1].tolist()) if len(self.losses) > 1 else None

    @property
    def tokens_per_s(self) -> float:
        return float(self.tokens[-1] / self.seconds[-1])

    def seconds_to(self, loss: float) -> float | None:
        """When the mean curve first comes down to `loss`, taken as straight between its points."""
        reached = np.flatnonzero(self.curve <= loss)
        if not len(reached):
            return None
        span = [reached[0], max(0, reached[0] - 1)]
        return float(np.interp(loss, self.curve[span], self.seconds[span]))

    def differences(self, among: list["Result"]) -> dict[str, str]:
        """Its settings that not all of `among` have, each as KEY=VALUE."""
        return {
            key: f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in self.settings.items()
            if any(other.settings[key] != value for other in among)
        }


@dataclass(frozen=True)
class Summary:
    """`results` come best first. `problems` says, by folder, why a run is in none of them."""

    title: str
    metric: str
    target: float | None
    results: list[Result]
    problems: dict[str, str]

    @property
    def metric_name(self) -> str:
        return "Validation loss" if self.metric == "val_loss" else "Training loss"


def comparable(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.flat().items() if not key.startswith(_BOOKKEEPING)}


def write_trial(folder: Path, label: str, at_once: int, error: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / TRIAL, {"version": VERSION, "label": label, "at_once": at_once, "error": error})


def read_folder(folder: Path) -> RunFolder:
    """A damaged file becomes this run's `problem`, and does not keep the others from being read."""
    try:
        label, at_once, problem = _read_trial(folder)
        if not (folder / RECORD).exists():
            return RunFolder(folder, problem or "no step was logged", label, at_once)
        record = read_run(folder)
    except ValueError as error:
        return RunFolder(folder, str(error).replace(f"{folder}/", ""))
    metrics = [row for row in read_metrics(folder) if row["step"]]
    if reason := record.diverged.reason if record.diverged else divergence(folder):
        problem = f"diverged: {reason}"
    elif metrics and (folder / RESULT).exists():
        problem = None
    elif problem is None:
        problem = f"unfinished, at step {metrics[-1]['step']}" if metrics else "no step was logged"
    circumstances = {part: fingerprint[:8] for part, fingerprint in record.identity.items()}
    circumstances["global_batch"] = str(record.batch_size)
    return RunFolder(folder, problem, label, at_once, comparable(record.config), circumstances, metrics)


def _read_trial(folder: Path) -> tuple[str, int, str | None]:
    """Its label, `at_once` and error. A job of `train -m` has its label in its folder's name."""
    if not (folder / TRIAL).exists():
        choices = re.findall(r"(?:^|,)(\+*[\w.]+=[^,]*)", folder.name)
        return " ".join(unquote(choice) for choice in choices if not choice.startswith("seed=")), 1, None
    try:
        trial = json.loads((folder / TRIAL).read_bytes())
        if trial["version"] == VERSION:
            return trial["label"], trial["at_once"], trial["error"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{TRIAL} is damaged") from error
    raise ValueError(f"{TRIAL} has version {trial['version']}, and this release reads {VERSION}")


def summarize(root: Path, target: str | None = None, presets: Presets = dict) -> Summary:
    """`presets` shorten the names of runs that have no label."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    folders = {file.parent for name in (RECORD, TRIAL) for file in root.rglob(name)}
    runs = [read_folder(folder) for folder in sorted(folders)]
    if not runs:
        raise ValueError(f"{root} holds no runs: no folder in it has a run.json")
    metric = "val_loss" if any("val_loss" in row for run in runs for row in run.metrics) else "loss"
    problems: dict[str, str] = {}
    groups: dict[str, list[RunFolder]] = defaultdict(list)
    for run in runs:
        if run.problem is None and run.metrics[-1].get(metric) is not None:
            groups[json.dumps([run.label, run.settings | {"seed": None}, run.circumstances])].append(run)
        else:
            name = run.path.name if run.path == root else str(run.path.relative_to(root))
            problems[name] = run.problem or f"its last step has no {metric}"
    results = sorted((_result(group, metric) for group in groups.values()), key=lambda result: result.loss)
    results = [replace(result, name=_name(result, results, presets)) for result in results]
    return Summary(root.resolve().name, metric, _target(results, target), results, problems)


def _result(runs: list[RunFolder], metric: str) -> Result:
    curves = [_curve(run, metric) for run in runs]
    steps = sorted(set.intersection(*map(set, curves)))
    tokens, seconds, losses = np.array([[curve[step] for curve in curves] for step in steps]).T
    peaks = [peak for run in runs for row in run.metrics if (peak := row.get("peak_memory_gib"))]
    settings = {key: value for key, value in runs[0].settings.items() if key != "seed"}
    seeds = np.array([run.settings["seed"] for run in runs])
    alone = np.array([run.at_once == 1 for run in runs])
    shared = not alone.any()
    return Result(
        runs[0].label,
        settings,
        runs[0].circumstances,
        tokens.mean(0),
        seconds[alone | shared].mean(0),
        np.stack([losses[seeds == seed].mean(0) for seed in np.unique(seeds)]),
        max(peaks, default=None),
        shared,
    )


def _curve(run: RunFolder, metric: str) -> dict[int, tuple[float, float, float]]:
    """Tokens, seconds and loss by step.

    Whichever trial comes first compiles the kernels for all. So the steps up to the first logged one count
    at the speed of the rest.
    """
    first, last = run.metrics[0], run.metrics[-1]
    start_up = 0.0
    if last["tokens"] > first["tokens"]:
        per_token = (last["elapsed_s"] - first["elapsed_s"]) / (last["tokens"] - first["tokens"])
        start_up = first["elapsed_s"] - first["tokens"] * per_token
    return {
        row["step"]: (row["tokens"], row["elapsed_s"] - start_up, row[metric])
        for row in run.metrics
        if row.get(metric) is not None
    }


def _name(result: Result, among: list[Result], presets: Presets) -> str:
    """Its label, then whatever tells it from others of that label, then what no setting would show."""
    settings = result.differences([other for other in among if other.name == result.name])
    words = [result.name, *(_with_presets(settings, result, presets) if settings else [])]
    for name, keys in _CIRCUMSTANCES.items():
        peers = [r for r in among if not any(key.startswith(keys) for key in result.differences([r]))]
        if any(peer.circumstances[name] != result.circumstances[name] for peer in peers):
            words.append(f"{name}={result.circumstances[name]}")
    return " ".join(words).strip() or "all runs"


def _with_presets(settings: dict[str, str], result: Result, presets: Presets) -> list[str]:
    """For each group, the nearest preset stands for the settings that it has too, if they are several."""
    gaps: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for preset, config in presets().items():
        group, values = preset.partition("=")[0], comparable(config).items()
        gaps[group][preset] = {k for k, v in values if k.startswith(f"{group}.") and result.settings[k] != v}
    words, left = [], dict(settings)
    for group, choices in gaps.items():
        preset, gap = min(choices.items(), key=lambda choice: len(choice[1]))
        shared = [key for key in left if key.startswith(f"{group}.") and key not in gap]
        if len(shared) > 1:
            words.append(preset)
            left = {key: word for key, word in left.items() if key not in shared}
    return [*words, *left.values()]


def _target(results: list[Result], wanted: str | None) -> float | None:
    if wanted is None:
        baselines = [result for result in results if result.settings.get("optim.method") == "adamw"]
        return next((result.loss for result in baselines or results[::-1]), None)
    by_name = {result.name: result.loss for result in results}
    try:
        target = by_name[wanted] if wanted in by_name else float(wanted)
    except ValueError:
        target = math.nan
    if not math.isfinite(target):
        raise ValueError(f"--target {wanted!r} is neither a loss nor one of: {', '.join(by_name)}")
    return target
