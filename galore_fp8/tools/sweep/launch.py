"""Run the trials of a sweep that are not finished yet: a process for each, spread over the GPUs."""

import contextlib
import functools
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from galore_fp8.tools.sweep.grid import Trial
from galore_fp8.tools.sweep.summary import comparable, read_folder, write_trial
from galore_fp8.training.command import resumed_config
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_data
from galore_fp8.training.folder import RESULT, has_work, lock, read_run

logger = logging.getLogger(__name__)

LOG = "log.txt"
# Loaded once, by the server that the jobs are forked from. None may touch CUDA, which a fork cannot use.
_SLOW_IMPORTS = ["accelerate", "torch._dynamo"]

Task = tuple[Callable[[], int], Path]  # what gives the exit status, and the file for its output


def run_sweep(
    trials: Mapping[Trial, Config], folder: Path, command: Callable[[list[str]], int], at_once: int
) -> list[str]:
    """Returns the names of the trials that have no result. `command` runs a `galore-fp8` command."""
    with lock(folder, "sweep", "--out"):
        for trial, config in trials.items():
            _check_unchanged(folder / trial.name, config)
        left = {trial.name: trial for trial in trials if not (folder / trial.name / RESULT).exists()}
        logger.info("%d of %d trials to run, in %s", len(left), len(trials), folder)
        gpus = visible_gpus()
        sharing = min(at_once, math.ceil(len(left) / max(1, len(gpus))))
        jobs = {
            n: (functools.partial(command, ["train", *t.overrides]), folder / n / LOG)
            for n, t in left.items()
        }
        with contextlib.closing(run_jobs(jobs, gpus, at_once)) as events:
            for name, status in events:
                _note(folder / name, left[name], sharing, status)
    return [trial.name for trial in trials if read_folder(folder / trial.name).problem]


def _check_unchanged(folder: Path, config: Config) -> None:
    """Steps trained with other settings or on other text must not pass for this trial's."""
    if not has_work(folder):
        return
    record, resumed = read_run(folder), resumed_config(folder, config.given(), config.flat())
    # Today's defaults are no change, unless the command now leaves to them what it once gave.
    asked = resumed if resumed.given() == config.given() else config
    saved, wanted = comparable(record.config), comparable(asked)
    changes = [f"{key} was {saved[key]}, is {value}" for key, value in wanted.items() if saved[key] != value]
    advice = "remove that folder to start the trial again, or choose another --out"
    if changes:
        raise ValueError(f"{folder} was trained with other settings ({'; '.join(changes)}); {advice}")
    identity = load_data(record.config).identity
    if changed := [part for part, fingerprint in record.identity.items() if identity[part] != fingerprint]:
        raise ValueError(f"the {changed[0]} of {folder} has changed since it trained; {advice}")


def _note(folder: Path, trial: Trial, sharing: int, status: int | None) -> None:
    """Record and log that a trial starts, if `status` is None, or has ended."""
    if has_work(folder):  # Its earlier steps count in its speed too.
        sharing = max(sharing, read_folder(folder).at_once)
    write_trial(folder, trial.label, sharing, _cause(folder / LOG, status) if status else None)
    run = read_folder(folder)
    if status is None:
        logger.info("%s: started", trial.name)
    elif run.problem:
        logger.warning("%s failed: %s (see %s)", trial.name, run.problem, folder / LOG)
    else:
        metric = "val_loss" if "val_loss" in run.metrics[-1] else "loss"
        logger.info("%s: %s %.4f", trial.name, metric, run.metrics[-1][metric])


def _cause(log: Path, status: int) -> str:
    if status < 0:
        return f"ended by signal {-status}"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log.exists() else []
    return lines[-1].removeprefix("error: ")[:300] if lines else f"exit status {status}"


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    names, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    return [names.split(",")[index].strip() if names else str(index) for index in range(count)]


def run_jobs(
    jobs: Mapping[str, Task], gpus: Sequence[str], at_once: int
) -> Generator[tuple[str, int | None], None, None]:
    """Yields a job's name with None before it starts, and with its exit status once it has ended.

    `at_once` jobs run on each of `gpus`, or on the CPU. Closing it stops the jobs, and waits for them.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    devices = ([{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]) * at_once
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
    free = [threads | dict(os.environ) | device for device in devices]
    queue = list(jobs)
    running: dict[Any, tuple[multiprocessing.process.BaseProcess, dict[str, str]]] = {}
    try:
        while queue or running:
            while queue and free:
                name, environment = queue.pop(0), free.pop(0)
                yield name, None
                started = context.Process(target=_work, name=name, args=(*jobs[name], environment))
                started.start()
                running[started.sentinel] = started, environment
            process, environment = running.pop(wait(running)[0])
            process.join()
            free.append(environment)
            yield process.name, process.exitcode
    finally:
        for process, _ in running.values():
            process.terminate()  # on which the trainer saves a checkpoint
        for process, _ in running.values():
            process.join()


def _work(function: Callable[[], int], log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    sys.exit(function())


def _stop_with_the_parent() -> None:
    """No job outlives the sweep, however that ends."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
