"""SIGKILL a run at random moments, resume it, and compare its end with that of a run left alone.

    python scripts/kill_test.py [--kills 30] [--ranks 2] [KEY=VALUE ...]

Every second kill waits for a save to be under way. With several ranks, one of them is killed or all are.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from galore_fp8.cli.main import main as galore_fp8
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import read_metrics

# A small run with everything that has state: refreshes, stochastic rounding and 8-bit moments, in FP8.
SETTINGS = {
    "model.hidden_size": 64, "model.intermediate_size": 128, "model.dtype": "bf16", "optim.moments": "8bit",
    "optim.update_proj_gap": 5, "optim.cohorts": 2, "train.steps": 24, "train.seq_len": 32,
    "train.micro_batch_size": 2, "train.log_every": 1, "train.eval_sequences": 4, "train.preflight": False,
    "checkpoint.every": 2, "deterministic": True, "logger": "none",
}  # fmt: skip
PATIENCE_SECONDS = 600


class Job:
    """The ranks of one `galore-fp8 train`, forked from a server that has done the slow imports."""

    def __init__(self, folder: Path, ranks: int, overrides: list[str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["galore_fp8.training.loop", "accelerate", "hydra", "torch._dynamo"])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.folder, self.log = folder, folder.with_suffix(".log")
        arguments = ["train", f"run_dir={folder}", *overrides]
        self.ranks = [
            context.Process(target=_rank, args=(rank, ranks, port, arguments, self.log), daemon=True)
            for rank in range(ranks)
        ]
        for rank in self.ranks:
            rank.start()

    def wait_for(self, condition: Callable[[], bool] = lambda: False) -> None:
        """Return when `condition` holds, or all ranks have ended."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(rank.is_alive() for rank in self.ranks) and not condition():
            if time.monotonic() > deadline:
                sys.exit(f"the run hangs:\n{self.log.read_text()}")
            time.sleep(0.0005)

    def is_saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.partial-*"))

    def result(self) -> tuple[dict[str, torch.Tensor], list[tuple[int, float]]]:
        """The last weights, moments and bases, and the logged losses."""
        self.wait_for()
        if any(rank.exitcode for rank in self.ranks):
            sys.exit(f"the run failed:\n{self.log.read_text()}")
        saved = find_checkpoint(self.folder)
        losses = [(row["step"], row["loss"]) for row in read_metrics(self.folder)]
        return {key: saved.read(key).clone() for key in saved.keys}, losses


def _rank(rank: int, ranks: int, port: int, arguments: list[str], log: Path) -> None:
    if ranks > 1:
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        launch |= {"MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in launch.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a kill would leak.
    with log.open("a") as stream:
        os.dup2(stream.fileno(), sys.stderr.fileno())
    sys.exit(galore_fp8(arguments))


def kill(job: Job, chance: random.Random, seconds: float, in_a_save: bool) -> bool:
    """Kill the job within `seconds`, or in the next save. Returns False if the job ended first."""
    moment = time.monotonic() + chance.uniform(0, seconds)
    job.wait_for(lambda: time.monotonic() > moment)
    if in_a_save:
        job.wait_for(job.is_saving)
        time.sleep(chance.uniform(0, 0.003))
    for rank in chance.choice([job.ranks, [chance.choice(job.ranks)]]):
        rank.kill()
    # As a launcher would: ranks that are still waiting to meet the dead one cannot know of its death.
    for rank in job.ranks:
        rank.join(0.1)
        rank.terminate()
    job.wait_for()
    return any(rank.exitcode == -9 for rank in job.ranks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()
    if min(options.kills, options.ranks) < 1:
        parser.error("--kills and --ranks must be at least 1")
    overrides = [*(f"{key}={value}" for key, value in SETTINGS.items()), *options.overrides]
    chance, matches, cut_saves = random.Random(options.seed), 0, 0

    with tempfile.TemporaryDirectory() as home:
        job, start = Job(Path(home, "whole"), options.ranks, overrides), time.monotonic()
        tensors, losses = job.result()
        seconds = time.monotonic() - start
        for trial in range(1, options.kills + 1):
            folder, killed = Path(home, f"killed_{trial}"), False
            while not killed:
                shutil.rmtree(folder, ignore_errors=True)
                job = Job(folder, options.ranks, overrides)
                killed = kill(job, chance, seconds, in_a_save=trial % 2 == 0)
            cut, logged = job.is_saving(), len(read_metrics(folder))
            found, found_losses = Job(folder, options.ranks, overrides).result()
            same = found_losses == losses and all(torch.equal(found[key], tensors[key]) for key in tensors)
            matches, cut_saves = matches + same, cut_saves + cut
            moment = f"after {logged} logged steps{', in a save' if cut else ''}"
            print(f"kill {trial}: {moment}: {'identical' if same else 'DIFFERENT'}", flush=True)
            shutil.rmtree(folder)
    print(
        f"{matches} of {options.kills} runs ended as the uninterrupted one; {cut_saves} were killed in a save"
    )
    return int(matches < options.kills)


if __name__ == "__main__":
    sys.exit(main())
