"""Processes that each run one trial, spread over the GPUs.

Each place keeps its next process started and waiting, so that torch loads while another trial trains.
"""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

_POLL_SECONDS = 0.1


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        return [name for name in names if name and name != "-1"]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [str(index) for index in range(sum(line.startswith("GPU") for line in listing.splitlines()))]


class _Place:
    """Room for one trial at a time."""

    def __init__(self, command: Sequence[str], environment: dict[str, str]) -> None:
        self.command, self.environment = command, environment
        self.waiting: subprocess.Popen[bytes] | None = None
        self.running: subprocess.Popen[bytes] | None = None
        self.name = ""

    def prepare(self) -> subprocess.Popen[bytes]:
        if self.waiting is None:
            self.waiting = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, bufsize=0, env=self.environment
            )
        return self.waiting

    def start(self, name: str, log: Path, arguments: Sequence[str]) -> None:
        self.name, self.running, self.waiting = name, self.prepare(), None
        assert self.running.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # It has died, which its exit status will say.
            self.running.stdin.write(json.dumps([str(log), list(arguments)]).encode() + b"\n")


class Pool:
    """`at_once` places on each of `gpus`, or on the CPU. Leaving it stops the trials and waits for them.

    `command` reads one JSON line, [log file, arguments], and must stop once its input is closed. So no
    trial outlives the sweep, however that ends.
    """

    def __init__(self, command: Sequence[str], gpus: Sequence[str], at_once: int) -> None:
        devices = ([{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]) * at_once
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = {"OMP_NUM_THREADS": str(max(1, cores // len(devices)))}
        self.places = [_Place(command, threads | dict(os.environ) | device) for device in devices]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for place in self.places:
            if place.waiting is not None:
                place.waiting.kill()
        alive = [process for place in self.places for process in (place.waiting, place.running) if process]
        for process in alive:
            _close_input(process)
        for process in alive:
            process.wait()

    def prepare(self, count: int) -> None:
        """Start the processes for the first `count` trials now."""
        for place in self.places[:count]:
            place.prepare()

    def run(self, trials: Mapping[str, tuple[Path, Sequence[str]]]) -> Iterator[tuple[str, int | None]]:
        """Yields a trial's name with None as it starts, and with its exit status as it ends."""
        queue = list(trials)
        while queue or any(place.running for place in self.places):
            for place in self.places:
                if place.running is not None and (status := place.running.poll()) is not None:
                    _close_input(place.running)
                    place.running = None
                    yield place.name, status
                if place.running is None and queue:
                    name = queue.pop(0)
                    yield name, None
                    place.start(name, *trials[name])
            if queue:
                self.prepare(len(self.places))
            time.sleep(_POLL_SECONDS)


def _close_input(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    process.stdin.close()
