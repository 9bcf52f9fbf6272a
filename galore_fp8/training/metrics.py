"""Where a run's numbers go: `metrics.jsonl`, and Weights & Biases."""

import contextlib
import json
import logging
import math
import netrc
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.training.config import Config
from galore_fp8.training.folder import METRICS, write_text

logger = logging.getLogger(__name__)

VERSION = 1
Row = dict[str, Any]
_PATIENCE_SECONDS = 30
_PROBE_SECONDS = 3


def read_metrics(folder: Path) -> list[Row]:
    """The rows of a run, without any line that a crash cut short."""
    file, rows = folder / METRICS, []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


class MetricsFile:
    """Opening it drops the rows after `step`, which the resumed run is about to write again."""

    def __init__(self, folder: Path, step: int) -> None:
        self._file = folder / METRICS
        kept = [row for row in read_metrics(folder) if row["step"] <= step]
        write_text(self._file, "".join(map(_line, kept)))

    def log(self, row: Row) -> None:
        with self._file.open("a", encoding="utf-8") as stream:
            stream.write(_line(row | {"version": VERSION}))


def _line(row: Row) -> str:
    # JSON has no NaN.
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    return json.dumps(finite) + "\n"


class Wandb:
    """One W&B run, continued under the same `run_id`. Whatever it does wrong costs only a warning."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        self._run: Any = None
        for mode in _modes_to_try():
            with self._forgiving(f"start {mode}"):
                self._run = _start(config, folder, run_id, mode)
                where = self._run.url if mode == "online" else f"{mode}, in {folder / 'wandb'}"
                logger.info("W&B: %s", where)
                return

    def log(self, row: Row) -> None:
        if self._run is not None:
            with self._forgiving("log"):
                known = {key: value for key, value in row.items() if value is not None}
                self._run.log(known, step=row["step"], commit=True)

    def close(self, *, failed: bool) -> None:
        if self._run is not None:
            with self._forgiving("finish"):
                self._run.finish(exit_code=int(failed))

    @contextlib.contextmanager
    def _forgiving(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning("W&B failed to %s, and training goes on: %s", action, error)


def _start(config: Config, folder: Path, run_id: str, mode: Any) -> Any:
    if mode != "online":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline should mean no contact at all.
    import wandb

    settings = wandb.Settings(
        silent=True, console="off", init_timeout=_PATIENCE_SECONDS, finish_timeout=_PATIENCE_SECONDS
    )
    return wandb.init(
        project=config.logger.project,
        entity=config.logger.entity,
        group=config.logger.group,
        name=config.logger.name or folder.resolve().name,
        id=run_id,
        resume="allow" if mode == "online" else None,
        dir=folder,
        config=config.to_dict(),
        allow_val_change=True,
        mode=mode,
        reinit="finish_previous",
        settings=settings,
    )


def _modes_to_try() -> list[str]:
    """Online only with a key and a server that answers: else wandb would prompt, or retry for minutes."""
    wanted = os.environ.get("WANDB_MODE")
    if wanted in ("offline", "dryrun", "disabled"):
        return ["disabled" if wanted == "disabled" else "offline"]
    server = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return ["online", "offline"] if _has_key(server) and _answers(server) else ["offline"]


def _has_key(server: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        return urllib.parse.urlsplit(server).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, ValueError, netrc.NetrcParseError):
        return False


def _answers(server: str) -> bool:
    try:
        urllib.request.urlopen(urllib.request.Request(server, method="HEAD"), timeout=_PROBE_SECONDS).close()
    except Exception as error:
        return isinstance(error, urllib.error.HTTPError)  # A refusal is an answer too.
    return True
