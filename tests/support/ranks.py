"""Real processes that join over loopback. They are forked from a server that has done the slow imports."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

PATIENCE = 180
_PRELOAD = [
    "pytest", "accelerate.commands.launch", "torch._dynamo", "torch.distributed.run", "galore_fp8.cli.train",
    "galore_fp8.training.parallel.fsdp", "tests.support.small_runs",
]  # fmt: skip


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Ranks:
    """`function(*args)` in `size` processes, set up as a launcher would. Size 0 is one with no launcher."""

    def __init__(self, size, function, *args, gpu=False):
        context = multiprocessing.get_context("spawn" if gpu else "forkserver")
        context.set_forkserver_preload(_PRELOAD)
        self._folder = tempfile.TemporaryDirectory()
        self._stems = [Path(self._folder.name, str(rank)) for rank in range(max(size, 1))]
        shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        shared |= {"WANDB_MODE": "offline", "OMP_NUM_THREADS": 1, "GALORE_FP8_CACHE": self._folder.name}
        shared |= {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
        if size:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        self.processes = []
        for rank, stem in enumerate(self._stems):
            environment = shared | ({"RANK": rank, "LOCAL_RANK": rank} if size else {})
            self.processes.append(context.Process(target=_main, args=(environment, stem, function, args)))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def wait_for(self, condition):
        wait_until(lambda: condition() or not all(process.is_alive() for process in self.processes))
        assert condition(), self.output()

    def exit_codes(self):
        wait_until(lambda: not any(process.is_alive() for process in self.processes))
        return [process.exitcode for process in self.processes]

    def output(self):
        return "".join(stem.with_suffix(".log").read_text() for stem in self._stems)

    def results(self):
        assert not any(self.exit_codes()), self.output()
        return [torch.load(stem, "cpu") for stem in self._stems]


def run_ranks(size, function, *args, gpu=False):
    """What `function(*args)` returns on each rank."""
    with Ranks(size, function, *args, gpu=gpu) as ranks:
        return ranks.results()


def _main(environment, stem, function, args):
    gc.freeze()  # A collection would walk, and so copy, all that the server has imported.
    os.environ.clear()  # The server's is that of whichever test happened to start it.
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # Otherwise gloo's thread preempts the one whose lock it then spins on.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with stem.with_suffix(".log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.save(function(*args), stem)
    if torch.distributed.is_initialized():  # multiprocessing runs no exit handlers.
        torch.distributed.destroy_process_group()
