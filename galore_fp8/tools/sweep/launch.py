"""Run the trials of a sweep that are not finished yet."""

import logging
from collections.abc import Mapping
from pathlib import Path

from galore_fp8.tools.sweep.grid import Trial
from galore_fp8.tools.sweep.pool import Pool
from galore_fp8.tools.sweep.runs import LOG, comparable, read_folder, write_trial
from galore_fp8.training.config import Config
from galore_fp8.training.folder import RESULT, lock

logger = logging.getLogger(__name__)


def run_sweep(trials: Mapping[Trial, Config], folder: Path, pool: Pool, at_once: int) -> list[Trial]:
    """Returns the trials that failed. One that has a checkpoint goes on from there."""
    with lock(folder, "sweep", "--out"):
        left = {t.name: t for t, config in trials.items() if not _is_finished(folder / t.name, config)}
        logger.info("%d of %d trials to run, in %s", len(left), len(trials), folder)
        devices = len(pool.places) // at_once
        sharing = min(at_once, -(-len(left) // devices))
        failed = []
        for name, status in pool.run({n: (folder / n / LOG, trial.overrides) for n, trial in left.items()}):
            error = None
            if status is None:
                logger.info("%s: started", name)
            elif status == 0 and (folder / name / RESULT).exists():
                last = read_folder(folder / name).metrics[-1]
                metric = "val_loss" if "val_loss" in last else "loss"
                logger.info(
                    "%s: %s %.4f", name, metric, float("nan") if last[metric] is None else last[metric]
                )
            else:
                error = _cause(folder / name / LOG, status)
                logger.warning("%s failed: %s (see %s)", name, error, folder / name / LOG)
                failed.append(left[name])
            write_trial(folder / name, left[name].label, sharing, error)
    return failed


def _is_finished(folder: Path, config: Config) -> bool:
    if not (folder / RESULT).exists():
        return False
    run, wanted = read_folder(folder), comparable(config.to_dict())
    if run.problem is not None:
        raise ValueError(f"{folder} has a result, but {run.problem}; remove it to run the trial again")
    changes = [
        f"{key} was {value}, is {wanted[key]}"
        for key, value in run.settings.items()
        if wanted.get(key, value) != value
    ]
    if changes:
        raise ValueError(
            f"{folder} finished with other settings ({'; '.join(changes)}); choose another --out"
        )
    return True


def _cause(log: Path, status: int) -> str:
    if status < 0:
        return f"ended by signal {-status}"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log.exists() else []
    return lines[-1].removeprefix("error: ")[:300] if lines else f"exit status {status}"
