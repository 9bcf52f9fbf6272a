"""A run's folder: its name, its lock, and the record of what it trains."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from galore_fp8.models import LlamaConfig
from galore_fp8.training.config import Config

VERSION = 1
RECORD = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"  # Present only once the run is complete.
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class RunRecord:
    """What `run.json` holds.

    Attributes:
        model: The sizes as built: with the vocabulary filled in, or those of the pretrained model.
        identity: Fingerprints of the "data" and the "tokenizer".
        batch_size: A step's sequences over all ranks.
    """

    config: Config
    model: LlamaConfig
    identity: dict[str, str]
    eos_token_id: int
    batch_size: int
    wandb_id: str


def choose_folder(config: Config, world_size: int) -> Path:
    """`run_dir`, or a name made from the settings, so that the same command finds its unfinished run."""
    if config.run_dir is not None:
        return Path(config.run_dir).expanduser()
    digest = hashlib.sha256(json.dumps([config.to_dict(), world_size]).encode()).hexdigest()[:8]
    stem = f"runs/{config.precision}-{config.optim.method}-{digest}"
    folders = (Path(stem if attempt == 1 else f"{stem}-{attempt}") for attempt in itertools.count(1))
    return next(folder for folder in folders if not (folder / RESULT).exists())


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a run's folder for this process, unless that would overwrite someone else's files."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"run_dir {folder} is a file")
    for name in (CONFIG, METRICS, RESULT, TOKENIZER):
        if (folder / name).exists() and not (folder / RECORD).exists():
            raise ValueError(f"run_dir {folder} is not a run's folder, and its {name} would be overwritten")
    with lock(folder, "run", "run_dir"):
        yield


def lock(folder: Path, user: str, option: str) -> filelock.AcquireReturnProxy:
    """Make the folder, and refuse if another `user` has it. The system frees it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another {user} is using {folder}; stop it, or choose another {option}") from None


def read_run(folder: str | Path) -> RunRecord:
    file = Path(folder) / RECORD
    if not file.is_file():
        raise ValueError(f"{folder} is not a run's folder: it has no {RECORD}")
    try:
        saved = json.loads(file.read_text(encoding="utf-8"))
        if (version := saved.pop("version")) != VERSION:
            raise ValueError(f"it has version {version}, and this release reads {VERSION}")
        typed = {"config": Config.from_dict(saved["config"]), "model": LlamaConfig(**saved["model"])}
        return RunRecord(**saved | typed)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error


def divergence(folder: str | Path) -> str | None:
    """Why the run's newest weights are ruined, or None if nothing says so."""
    from galore_fp8.training.metrics import read_metrics

    rows = read_metrics(Path(folder))
    if not rows:
        return None
    losses = [rows[-1][name] for name in ("loss", "val_loss") if name in rows[-1]]
    if None in losses:
        return f"its loss is not finite at step {rows[-1]['step']}"
    start = math.log(read_run(folder).model.vocab_size)
    if min(losses) > start + max(2, start / 2):
        return f"its loss rose from {start:.3g} to {min(losses):.3g} by step {rows[-1]['step']}"
    return None


def write_run(folder: Path, record: RunRecord) -> None:
    write_json(folder / RECORD, {"version": VERSION, **dataclasses.asdict(record)})
    write_text(folder / CONFIG, yaml.safe_dump(record.config.to_dict(), sort_keys=False, allow_unicode=True))


def write_json(file: Path, values: dict[str, Any]) -> None:
    write_text(file, json.dumps(values, indent=1) + "\n")


def write_text(file: Path, text: str) -> None:
    """Replace `file` at once, so that a crash leaves the old text or the new."""
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
