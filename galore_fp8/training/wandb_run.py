"""Weights & Biases. Whatever it does wrong, hanging included, costs only a warning."""

import contextlib
import logging
import netrc
import os
import queue
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from galore_fp8.training.config import Config
from galore_fp8.training.metrics import Row

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30
_CLOSE_SECONDS = _PATIENCE_SECONDS + 15
_PROBE_SECONDS = 3
_MOST_WAITING_ROWS = 10_000


class Wandb:
    """One W&B run, continued under the same `run_id`. A thread sends the rows, since `log` can block."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        self._run: Any = None
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._failed = self._has_dropped = False
        for mode in _modes_to_try():
            with self._forgiving(f"start {mode}"):
                self._run = _start(config, folder, run_id, mode)
                where = self._run.url if mode == "online" else f"{mode}, in {folder / 'wandb'}"
                logger.info("W&B: %s", where)
                break
        self._sender = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._sender.start()

    def log(self, row: Row) -> None:
        if self._rows.qsize() < _MOST_WAITING_ROWS:
            self._rows.put({key: value for key, value in row.items() if value is not None})
        elif not self._has_dropped:
            self._has_dropped = True
            logger.warning("W&B does not answer, and misses the rows from step %d until it does", row["step"])

    def close(self, *, failed: bool) -> None:
        self._failed = failed
        self._rows.put(None)
        self._sender.join(_CLOSE_SECONDS)
        if self._sender.is_alive():
            logger.warning("W&B failed to finish within %d s; metrics.jsonl has every row", _CLOSE_SECONDS)
            _end_service()

    def _send(self) -> None:
        for row in iter(self._rows.get, None):
            if self._run is not None:
                with self._forgiving("log"):
                    self._run.log(row, step=row["step"], commit=True)
        if self._run is not None:
            with self._forgiving("finish"):
                self._run.finish(exit_code=int(self._failed))

    @contextlib.contextmanager
    def _forgiving(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning("W&B failed to %s, and training goes on: %s", action, error)


def _end_service() -> None:
    """At exit, wandb would wait without limit for the process that it started."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "wandb-core":
                child.kill()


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
