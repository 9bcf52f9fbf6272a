"""Each job in a process of its own, so that none inherits another's memory, patches or compiled code.

Importing and compiling take far longer than the timed steps and hardly use the GPU. So a wave of jobs
does that side by side, and only once all are idle does each in turn have the GPU to itself.
"""

import gc
import importlib
import importlib.metadata
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from galore_fp8.tools.bench.training.plan import CONTENDERS, Job

_PEER_MODULES = ("galore_torch", "liger_kernel", "torchao")
_COMPILE_THREADS = 4


def run_jobs(jobs: Sequence[Job], wave: int, timeout: float) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Each job with its row, whose "status" is "ok" or says why there are no figures.

    Args:
        timeout: The most seconds for a wave to get ready, and for one job's turn.
    """
    for first in range(0, len(jobs), wave):
        workers = [_Worker(job) for job in jobs[first : first + wave]]
        try:
            deadline = time.monotonic() + timeout
            readiness = [worker.receive(deadline) for worker in workers]
            for worker, row in zip(workers, readiness, strict=True):
                if row["status"] == "ready":
                    row |= worker.measure(time.monotonic() + timeout)
                worker.stop()
                yield worker.job, row
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    def __init__(self, job: Job) -> None:
        self.job = job
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(job, theirs))
        self._process.start()
        theirs.close()

    def measure(self, deadline: float) -> dict[str, Any]:
        if self._process.is_alive():
            self._pipe.send("measure")
        return self.receive(deadline)

    def receive(self, deadline: float) -> dict[str, Any]:
        try:
            if self._pipe.poll(max(0.0, deadline - time.monotonic())):
                return self._pipe.recv()
            status = "timed out"
        except (EOFError, ConnectionError):
            self._process.join(1)
            status = f"failed: its process ended with status {self._process.exitcode}"
        self.stop()
        return {"status": status}

    def stop(self) -> None:
        """It has nothing to save, and an orderly exit of torch takes seconds."""
        self._process.kill()
        self._process.join()


def _work(job: Job, pipe: Connection) -> None:
    start = time.perf_counter()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(_COMPILE_THREADS, os.cpu_count() or 1)))
    import torch

    from galore_fp8.training.device import device_name

    side = importlib.import_module(f"{__package__}.{'ours' if CONTENDERS[job.contender].ours else 'peers'}")
    try:
        side.rehearse(job)
    except Exception as error:
        # The others may have taken the memory. A real fault will show again when it is this job's turn.
        print(f"{job.workload}, {job.contender}, while warming up: {_status(error)}", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    device = device_name(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    versions = {"torch": torch.__version__} | _versions()
    pipe.send(
        {"status": "ready", "device": device, "versions": versions, "ready_s": time.perf_counter() - start}
    )

    pipe.recv()
    start = time.perf_counter()
    try:
        row = {"status": "ok", **side.measure(job)}
    except Exception as error:
        row = {"status": _status(error)}
        if row["status"].startswith("failed"):
            traceback.print_exc()
    pipe.send(row | {"turn_s": time.perf_counter() - start})


def _status(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _PEER_MODULES:
        return "not installed"
    message = str(error).strip().partition("\n")[0]
    if "out of memory" in message.lower():
        return "out of memory"
    return f"failed: {type(error).__name__}: {message[:200]}"


def _versions() -> dict[str, str]:
    names = ("triton", "transformers", *_PEER_MODULES)
    return {name: found.version for name in names for found in importlib.metadata.distributions(name=name)}
