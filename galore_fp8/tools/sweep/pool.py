"""A process for each job, spread over the GPUs."""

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

# Loaded once, by the server that the jobs are forked from. None may touch CUDA, which a fork cannot use.
_SLOW_IMPORTS = ["accelerate", "torch._dynamo"]

Job = tuple[Callable[[], int], Path]  # what gives the exit status, and the file for its output


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    names, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    return [names.split(",")[index].strip() if names else str(index) for index in range(count)]


def run_jobs(
    jobs: Mapping[str, Job], gpus: Sequence[str], at_once: int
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
