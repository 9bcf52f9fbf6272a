"""Processes that compile the later checks' kernels into Triton's cache while the first checks run.

They are processes rather than threads, since a faulty kernel ruins its whole process's CUDA context.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Iterator

import torch

from galore_fp8.models import Architecture
from galore_fp8.smoke import checks, run_check

_MOST_HELPERS = 6
_BYTES_FOR_EACH = 8 * 2**30  # a CUDA context, and a check at the widths of a large model


def helpers_that_fit(device: torch.device) -> int:
    """By the cores and the GPU's free memory, of which this process keeps its own share."""
    if device.type != "cuda":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    shares = min(cores, torch.cuda.mem_get_info(device)[0] // _BYTES_FOR_EACH)
    return max(0, min(_MOST_HELPERS, shares - 1))


@contextlib.contextmanager
def compile_ahead(model: Architecture, fp8: bool, device: torch.device, helpers: int) -> Iterator[None]:
    """Nothing waits for the helpers or reads their results, and they are ended on leaving."""
    context = multiprocessing.get_context("spawn")
    processes = [
        context.Process(target=_run_share, args=(model, fp8, device, index, helpers), daemon=True)
        for index in range(helpers)
    ]
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # They inherit this, and leave a Ctrl-C to us.
    try:
        for process in processes:
            process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_share(model: Architecture, fp8: bool, device: torch.device, index: int, helpers: int) -> None:
    with contextlib.suppress(torch.OutOfMemoryError):
        for check in checks(fp8)[::-1][index::helpers]:
            run_check(check, model, fp8, device)
