"""From a folder of runs to one result for each setting, over its seeds."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from galore_fp8.tools.sweep.runs import RunFolder, find_runs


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


@dataclass(frozen=True)
class Summary:
    """`results` come best first. `problems` says, by folder, why a run is in none of them."""

    title: str
    metric: str
    target: float | None
    results: list[Result]
    problems: dict[str, str]


def summarize(root: Path, target: str | None = None) -> Summary:
    runs = find_runs(root)
    if not runs:
        raise ValueError(f"{root} holds no runs: no folder in it has a run.json")
    metric = "val_loss" if any("val_loss" in row for run in runs for row in run.metrics) else "loss"
    problems: dict[str, str] = {}
    groups: dict[str, list[RunFolder]] = defaultdict(list)
    for run in runs:
        problem = run.problem
        if problem is None and run.metrics[-1].get(metric) is None:
            problem = f"its last {metric} is {'not finite' if metric in run.metrics[-1] else 'missing'}"
        if problem is None:
            groups[json.dumps([run.label, run.settings | {"seed": None}], sort_keys=True)].append(run)
        else:
            problems[run.path.name if run.path == root else str(run.path.relative_to(root))] = problem
    results = sorted(_named([_result(group, metric) for group in groups.values()]), key=lambda r: r.loss)
    return Summary(root.resolve().name, metric, _target(results, target), results, problems)


def differences(result: Result, among: Sequence[Result]) -> str:
    """The settings of `result` that not all of `among` have."""
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in result.settings.items()
        if any(other.settings.get(key, value) != value for other in among)
    )


def _result(runs: list[RunFolder], metric: str) -> Result:
    curves = [_curve(run, metric) for run in runs]
    steps = sorted(set.intersection(*map(set, curves)))
    tokens, seconds, losses = np.array([[curve[step] for step in steps] for curve in curves]).transpose(
        2, 0, 1
    )
    peaks = [peak for run in runs for row in run.metrics if (peak := row.get("peak_memory_gib"))]
    settings = {key: value for key, value in runs[0].settings.items() if key != "seed"}
    seeds = np.array([run.settings["seed"] for run in runs])
    alone = np.array([run.at_once == 1 for run in runs])
    shared = not alone.any()
    return Result(
        runs[0].label,
        settings,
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


def _named(results: list[Result]) -> list[Result]:
    """Results with no label, or with the same one, are told apart by their settings."""
    named = []
    for result in results:
        namesakes = [other for other in results if other.name == result.name]
        name = f"{result.name} {differences(result, namesakes)}".strip()
        named.append(replace(result, name=name or "all runs"))
    return named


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
