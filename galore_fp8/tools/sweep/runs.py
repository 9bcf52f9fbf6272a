"""What a sweep and its report read of a run's folder. Checkpoints are no part of that."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from galore_fp8.training import folder as files
from galore_fp8.training.config import flatten
from galore_fp8.training.metrics import Row, read_metrics

VERSION = 1
TRIAL = "trial.json"
LOG = "log.txt"
# These say where a run's output goes, and change nothing that it computes.
_BOOKKEEPING = ("run_dir", "logger.", "checkpoint.", "data.cache_dir")


@dataclass(frozen=True)
class RunFolder:
    """A run, or a trial that never got as far.

    Attributes:
        settings: Its config by dotted key, as `comparable` gives it; empty if training never began.
        label, at_once: What a sweep noted: the trial's label, and how many shared its device at most.
        problem: Why it has no result; None if it has.
    """

    path: Path
    settings: dict[str, Any]
    metrics: list[Row]
    label: str = ""
    at_once: int = 1
    problem: str | None = None


def comparable(config: dict[str, Any]) -> dict[str, Any]:
    settings = flatten(json.loads(json.dumps(config)))
    return {key: value for key, value in settings.items() if not key.startswith(_BOOKKEEPING)}


def write_trial(folder: Path, label: str, at_once: int, error: str | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / TRIAL, {"version": VERSION, "label": label, "at_once": at_once, "error": error})


def find_runs(root: Path) -> list[RunFolder]:
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    folders = {file.parent for name in (files.RECORD, TRIAL) for file in root.rglob(name)}
    return [read_folder(folder) for folder in sorted(folders)]


def read_folder(folder: Path) -> RunFolder:
    """A damaged file becomes this run's `problem`, and does not keep the others from being read."""
    try:
        record, trial = _read(folder / files.RECORD, files.VERSION), _read(folder / TRIAL, VERSION)
    except ValueError as error:
        return RunFolder(folder, {}, [], problem=str(error))
    settings, metrics, problem = comparable(record.get("config", {})), read_metrics(folder), None
    if not (settings and metrics and (folder / files.RESULT).exists()):
        reached = f"unfinished, at step {metrics[-1]['step']}" if metrics else "no step was logged"
        problem = trial.get("error") or reached
    return RunFolder(folder, settings, metrics, trial.get("label", ""), trial.get("at_once", 1), problem)


def _read(file: Path, version: int) -> dict[str, Any]:
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        found = content["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file.name} is damaged") from error
    if found != version:
        raise ValueError(f"{file.name} has version {found}, and this release reads {version}")
    return content
