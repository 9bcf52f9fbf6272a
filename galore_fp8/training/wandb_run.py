"""Weights & Biases, as a copy of `metrics.jsonl`. A failure or a hang of it costs only a warning."""

import contextlib
import functools
import itertools
import logging
import os
import queue
import secrets
import threading
from pathlib import Path
from typing import Any

import psutil

from galore_fp8.training.config import Config
from galore_fp8.training.folder import Row, read_metrics, write_text

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 25
_CLOSE_SECONDS = 2 * _PATIENCE_SECONDS + 10  # to start, and to finish
_MOST_WAITING_ROWS = 10_000


class Wandb:
    """Follows a run from after `step`. Make it while `metrics.jsonl` still holds any rows past that step.

    A thread makes every call, since each can block.
    """

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        self._config, self._folder = config, folder
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._failed = self._has_dropped = False
        written = read_metrics(folder)
        self._kept = [row for row in written if step > 0 and row["step"] <= step]
        # W&B ignores a step that it has seen, and only some servers can rewind. So where steps are taken
        # back, a new W&B run takes over, from the first row on.
        successor = folder / f"wandb-{run_id}.txt"
        self._replaces = len(self._kept) < len(written)
        if self._replaces:
            write_text(successor, secrets.token_hex(4))
            logger.info("W&B holds steps past %d that no longer count, so a new run replaces that one", step)
        self._id = successor.read_text() if successor.exists() else run_id
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline should mean no contact at all.
        self._sender = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._sender.start()

    def log(self, row: Row) -> None:
        if self._rows.qsize() < _MOST_WAITING_ROWS:
            self._rows.put(row)
        elif self._sender.is_alive() and not self._has_dropped:
            self._has_dropped = True
            logger.warning("W&B does not answer, and misses the rows from step %d until it does", row["step"])

    def close(self, *, failed: bool) -> None:
        self._failed = failed
        self._rows.put(None)
        self._sender.join(_CLOSE_SECONDS)
        if self._sender.is_alive():
            logger.warning("W&B failed to finish within %d s; metrics.jsonl has every row", _CLOSE_SECONDS)
            for child in psutil.Process().children():  # At exit, wandb would wait for it without limit.
                with contextlib.suppress(psutil.Error):
                    if child.name() == "wandb-core":
                        child.kill()

    def _send(self) -> None:
        try:
            import wandb

            limits: dict[str, Any] = dict.fromkeys(("init_timeout", "finish_timeout"), _PATIENCE_SECONDS)
            try:
                mode = wandb.setup(wandb.Settings(silent=True, console="off", **limits)).settings.mode
                if mode != "disabled":
                    self._follow(wandb, self._start(wandb, mode))
            finally:
                wandb.teardown()  # It would otherwise happen at exit, when the other ranks no longer wait.
        except Exception as error:
            logger.warning("W&B failed, and training goes on: %r", error)

    def _follow(self, wandb: Any, run: Any) -> None:
        run.define_metric("*", step_metric="step")  # `wandb sync` may renumber W&B's own steps.
        missing = self._kept if self._replaces else []
        if self._kept and not run.offline:
            first = run.step  # the first that the server lacks
            missing = [row for row in self._kept if row["step"] >= first]
        for row in itertools.chain(missing, iter(self._rows.get, None)):
            values = {key: value for key, value in row.items() if value is not None and key != "version"}
            if "samples" in values:
                values["samples"] = wandb.Table(["prompt", "sample"], list(map(list, values["samples"])))
            run.log(values, step=row["step"], commit=True)
        run.finish(exit_code=int(self._failed))

    def _start(self, wandb: Any, mode: str) -> Any:
        names = self._config.logger
        init = functools.partial(
            wandb.init,
            project=names.project,
            entity=names.entity,
            group=names.group,
            name=names.name or self._folder.resolve().name,
            id=self._id,
            resume="allow",
            dir=self._folder,
            config=self._config.to_dict(),
            allow_val_change=True,
            reinit="finish_previous",
        )
        try:
            if mode not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False):
                run = init()
                logger.info("W&B: %s", run.url)
                return run
        except Exception as error:
            logger.warning("W&B failed to start online: %s", error)
        logger.info("W&B: offline, in %s", self._folder / "wandb")
        return init(mode="offline")
