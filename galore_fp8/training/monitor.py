"""From the steps' outcomes to rows of metrics and a progress bar."""

import functools
import logging
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from tqdm import tqdm

from galore_fp8.training.build import Run
from galore_fp8.training.device import peak_flops, peak_memory_gib
from galore_fp8.training.folder import MetricsFile, Row
from galore_fp8.training.guards import Guard
from galore_fp8.training.routing import ROUTING_METRICS
from galore_fp8.training.step import StepResult
from galore_fp8.training.wandb_run import Wandb

logger = logging.getLogger(__name__)

_DIAGNOSTICS = ("energy_kept", "fp8_underflow")
# Without a terminal there is no bar, but a line at most this often.
_LINE_SECONDS = 10.0


class Monitor:
    """Follows a run from after `step`, as a context manager. Every rank has one; the first one writes."""

    def __init__(self, run: Run, guard: Guard, folder: Path, wandb_id: str, step: int) -> None:
        self.run, self.guard = run, guard
        self.tokens, self.elapsed = 0, 0.0
        self.source_losses: dict[str, float] = {}  # Of a mix. They go with the latest `val_loss`.
        self._pending: StepResult | None = None
        self._diagnostics: dict[str, float] = {}
        self._samples: dict[int, list[tuple[str, str]]] = {}
        # Since the last row.
        self._steps, self._seconds, self._bytes_before = 0, 0.0, float(run.parallel.bytes_sent)
        self._next_line = 0.0
        self._flops_per_token = run.model.flops_per_token(run.config.train.seq_len)
        self._peak_flops = peak_flops(run.world.device)

        main, config = run.world.is_main, run.config
        wanted = main and config.logger.backend == "wandb"
        self._wandb = Wandb(config, folder, wandb_id, step) if wanted else None  # before rows are dropped
        self._open_file = functools.partial(MetricsFile, folder, step)
        self._file: MetricsFile | None = None
        self._held: list[Row] = []
        self._bar = tqdm(
            total=config.train.steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            disable=not (main and sys.stderr.isatty()),
        )

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.close()
        if self._wandb is not None:
            self._wandb.close(failed=error is not None)
        if error is None:
            self.run.world.setup.max(0)  # A rank that left now would have only seconds to wait for the first.

    def logs(self, step: int) -> bool:
        train = self.run.config.train
        return step % train.log_every == 0 or step == train.steps

    def add(self, outcome: StepResult) -> None:
        """Take a step that has just been queued, and read the one before it."""
        self.catch_up()
        self._pending = outcome

    def catch_up(self, val_loss: float | None = None) -> None:
        """Wait for the last step added, and count and log it."""
        if self._pending is None:
            return
        step, values, self._pending = self._pending.step, self._pending.read(), None
        self.guard.record(step, values["loss"], values["grad_norm"], bool(values["applied"]))
        self.tokens += self.run.tokens_per_step
        self.elapsed += values["seconds"]
        self._steps += 1
        self._seconds += values["seconds"]
        self._diagnostics |= {name: values[name] for name in _DIAGNOSTICS if name in values}
        self._bar.update()
        if val_loss is not None or self.logs(step) or step in self._samples:
            row = self._row(step, values)
            if val_loss is not None:
                row |= {"val_loss": val_loss, **self.source_losses}
            self._log(row)
            self._show(row)

    def add_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Show prompts with their samples. W&B gets them with that step's row."""
        self._samples[step] = samples
        for prompt, sample in samples:
            logger.info("step %d: %r -> %r", step, prompt, sample)

    def log_start(self, val_loss: float) -> None:
        """The held-out loss before the first update."""
        self._log({"step": 0, **self.state_dict(), "val_loss": val_loss, **self.source_losses})
        logger.info("step 0/%d: val_loss %.4f", self.run.config.train.steps, val_loss)

    def start_writing(self) -> None:
        """Until this call, rows wait in memory and `metrics.jsonl` stays as it was."""

        def open_file() -> None:
            self._file = self._open_file()

        self.run.world.from_main(open_file)
        while self._held:
            self._log(self._held.pop(0))

    def flush(self) -> None:
        """Raise an OSError on every rank unless all rows are in the file."""
        self.run.world.from_main(lambda: None if self._file is None else self._file.flush())

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "elapsed_s": self.elapsed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens, self.elapsed = state["tokens"], state["elapsed_s"]

    def _log(self, row: Row) -> None:
        if self._file is not None:
            self._file.log(row)
            samples = self._samples.pop(row["step"], None)
            if self._wandb is not None:
                self._wandb.log(row | {"samples": samples} if samples else row)
        elif self.run.world.is_main:
            self._held.append(row)

    def _row(self, step: int, values: dict[str, float]) -> Row:
        run = self.run
        tokens_per_s = self._steps * run.tokens_per_step / self._seconds
        flops = tokens_per_s * self._flops_per_token
        row = {
            "step": step,
            **{name: values[name] for name in ("loss", "lr", "grad_norm")},
            "tokens_per_s": tokens_per_s,
            "mfu": self._peak_flops and flops / (self._peak_flops * run.world.size),
            "peak_memory_gib": peak_memory_gib(run.world),
            **self.state_dict(),
            "skipped_steps": self.guard.skipped,
            **{name: values[name] for name in ROUTING_METRICS if name in values},
            **self._diagnostics,
        }
        if run.world.size > 1:
            row["sent_bytes_per_step"] = (values["bytes_sent"] - self._bytes_before) / self._steps
        self._steps, self._seconds, self._bytes_before, self._diagnostics = 0, 0.0, values["bytes_sent"], {}
        return row

    def _show(self, row: Row) -> None:
        status = f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tokens/s"
        self._bar.set_postfix_str(status, refresh=False)
        steps, step = self.run.config.train.steps, row["step"]
        if "val_loss" in row:
            logger.info("step %d/%d: %s, val_loss %.4f", step, steps, status, row["val_loss"])
        elif self._bar.disable and self.elapsed >= self._next_line:
            left = tqdm.format_interval((steps - step) * self.run.tokens_per_step / row["tokens_per_s"])
            logger.info("step %d/%d: %s, %s left", step, steps, status, left)
            self._next_line = self.elapsed + _LINE_SECONDS
