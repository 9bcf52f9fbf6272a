"""What is measured: workloads, and the contenders that train them.

Each job has a process of its own, so that none inherits another's memory, patches or compiled code.
Importing and compiling take far longer than the timed steps and hardly use the GPU. So a wave of jobs
does that side by side, and only once all are idle does each in turn have the GPU to itself.
"""

import gc
import importlib
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from multiprocessing.connection import Connection
from typing import NamedTuple

from galore_fp8.errors import first_line
from galore_fp8.tools.bench import BenchRow
from galore_fp8.training.config import Config


class Contender(NamedTuple):
    """`overrides` are applied to the workload. A peer takes its sizes, batches and rates from it."""

    label: str
    overrides: str
    side: str = "ours"  # the module that trains it
    trains_all_weights: bool = True

    @property
    def ours(self) -> bool:
        return self.side == "ours"

    @property
    def legend(self) -> str:
        return f"ours: {self.label}" if self.ours else self.label


class Workload(NamedTuple):
    overrides: str
    contenders: tuple[str, ...]


class Job(NamedTuple):
    """One contender on one workload, with at least `steps` timed steps, or for its `whole` run."""

    workload: str
    contender: str
    config: Config
    steps: int
    profile: bool
    whole: bool = False


# Beside Qwen3 8B's weights, gradients and 8-bit state, 80 GB hold the activations of one sequence.
_SFT = "optim=adamw optim.lr=2e-5 train.micro_batch_size=1"
# With Adafactor's they hold two, and with 16-bit state two thirds of one.
_EVERY_THIRD = "model.activation_checkpointing=true model.checkpoint_span=3"
# Beside moe_7b's weights, gradients and state, 80 GB hold the activations of few sequences.
_MIXTURE = "optim=adamw train.micro_batch_size=4"
_QLORA = "optim=adamw model.dtype=bf16 model.activation_checkpointing=true"
# In the order of measuring. A process that waits holds a little GPU memory, so the hungry peers come last.
CONTENDERS = {
    "default": Contender("galore (default)", "optim=galore"),
    "adam": Contender("galore, not orthogonalised", "optim=galore_c4"),
    "muon": Contender("muon", "optim=muon"),
    "bf16": Contender("galore in BF16", "optim=galore precision=bf16"),
    "galore_torch": Contender("galore-torch", "optim=galore_paper", "peers"),
    "liger": Contender("Liger, AdamW", "optim=adamw", "peers"),
    "compiled": Contender("compiled BF16, AdamW", "optim=adamw", "peers"),
    "torchao": Contender("torchao FP8 tensorwise, AdamW", "optim=adamw", "peers"),
    "torchao_muon": Contender("torchao FP8 tensorwise, Muon", "optim=muon", "peers"),
    "grouped": Contender("compiled BF16, grouped GEMMs, AdamW", _MIXTURE, "peers"),
    "torchao_experts": Contender("torchao FP8 rowwise experts, AdamW", _MIXTURE, "peers"),
    "qlora": Contender("Liger, QLoRA", _QLORA, "peers", trains_all_weights=False),
    "trl_lora": Contender("TRL, Liger, LoRA", _SFT, "sft_peers", trains_all_weights=False),
    "trl_adafactor": Contender("TRL, Liger, Adafactor", f"{_SFT} train.micro_batch_size=2", "sft_peers"),
    "trl_adamw_8bit": Contender("TRL, Liger, 8-bit AdamW", _SFT, "sft_peers"),
    "trl_adamw_fp8": Contender("TRL, Liger, AdamW with FP8 state", _SFT, "sft_peers"),
    "trl_adamw": Contender("TRL, Liger, AdamW", f"{_SFT} {_EVERY_THIRD}", "sft_peers"),
}
_MIXING = ("grouped", "torchao_experts")
_PRETRAINING = tuple(name for name in CONTENDERS if not name.startswith((*_MIXING, "qlora", "trl_")))
_FINE_TUNING = tuple(name for name in CONTENDERS if name.startswith("trl_"))
_RACING = ("default", "muon", "compiled", "torchao_muon")

_SHORT = "data=random model.dtype=bf16 train.seq_len=256 train.micro_batch_size=64"
_QWEN3 = "model=qwen3_8b model.dtype=bf16 data=random"
_CHATS = f"{_QWEN3} data.path=random:151936:600 train.seq_len=4096 train.batch_size=8"
_LONG = f"{_QWEN3} data.path=random:151936 train.seq_len=32768 train.batch_size=1"
_MOE = "model=moe_7b model.dtype=bf16 data=random train.seq_len=2048 train.batch_size=32"
_WHOLE_CARD = "train.memory_limit_gib=78"  # of 80 GB
WORKLOADS = {
    "7b": Workload("experiment=bench_7b", _PRETRAINING),
    "1b": Workload("experiment=bench_1b", _PRETRAINING),
    "7b_24gb": Workload("experiment=7b_24gb", ("default",)),
    "7b_18gb": Workload("experiment=7b_24gb optim.rank=256 train.memory_limit_gib=18", ("default",)),
    "7b_16gb": Workload("experiment=7b_16gb", ("default",)),
    "7b_12gb": Workload("experiment=7b_12gb", ("default",)),
    "32b": Workload("experiment=32b_80gb", ("default", "qlora")),
    "70b": Workload("experiment=70b_h200", ("default", "qlora")),
    "8b_chats": Workload(f"{_CHATS} {_WHOLE_CARD}", ("default", *_FINE_TUNING)),
    "8b_chats_40gb": Workload(f"{_CHATS} train.memory_limit_gib=40", ("default",)),
    "8b_32k": Workload(f"{_LONG} {_WHOLE_CARD}", ("default",)),
    "moe_7b": Workload(f"{_MOE} {_WHOLE_CARD}", ("default", *_MIXING)),
    "moe_7b_42gb": Workload("experiment=moe_7b_42gb", ("default",)),
    "moe_30b": Workload("experiment=30b_a3b_80gb", ("default",)),
    "60m": Workload(f"model=llama_60m {_SHORT}", ("default", "bf16")),
    "130m": Workload(f"model=llama_130m {_SHORT}", ("default", "bf16")),
    "350m": Workload(f"model=llama_350m {_SHORT}", ("default", "bf16")),
    "quality": Workload("experiment=quality_60m", _RACING),
    "quality_1024": Workload("experiment=quality_1024", _RACING),
    "quality_2048": Workload("experiment=quality_2048", _RACING),
    "tiny": Workload(
        "data=random data.path=random:256 model.dtype=bf16 train.seq_len=32 train.micro_batch_size=2 "
        "train.grad_accum=2",
        ("default", "muon", "bf16", "galore_torch"),
    ),
}
GPU_DEFAULT = ("7b", "1b", "7b_24gb")
CPU_DEFAULT = ("tiny",)
_PEER_MODULES = ("galore_torch", "liger_kernel", "torchao", "trl", "peft", "bitsandbytes")
_COMPILE_THREADS = 4


def check_comparable(job: Job, config: Config) -> None:
    """The pretraining peers start from random weights, attend across documents and count every token."""
    if job.whole and CONTENDERS[job.contender].side == "peers":
        if config.model.pretrained is not None:
            raise ValueError(f"--whole: {job.contender} loads no model.pretrained; the trl_ contenders do")
        if config.data.mask_documents:
            raise ValueError(f"--whole: {job.contender} takes neither chats nor data.mask_documents")


def check_unrepeated(job: Job, config: Config, sequences: int | None) -> None:
    """`config` is fitted to a corpus of so many `sequences`. Repeated text would blur the comparison."""
    epochs = config.train.steps * config.train.sequences(1) / (sequences or math.inf)
    if epochs > 1 and job.config.train.epochs is None:
        raise ValueError(f"this would take {epochs:.2f} passes over the text; give more, or set train.epochs")


def shallow(config: Config, layers: int) -> Config:
    """A model to compile on: as wide, but small enough for a whole wave to hold one each."""
    model = replace(config.model, num_hidden_layers=layers, layer_types=None, tie_word_embeddings=True)
    return config if config.model.pretrained else replace(config, model=model)


def measure_jobs(jobs: Sequence[Job], wave: int, timeout: float) -> Iterator[tuple[Job, BenchRow]]:
    """Each job with its row, whose "status" is "ok" or says why there are no figures.

    `timeout` is the most seconds for a wave to get ready, and for one job's turn.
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

    def measure(self, deadline: float) -> BenchRow:
        if self._process.is_alive():
            self._pipe.send("measure")
        return self.receive(deadline)

    def receive(self, deadline: float) -> BenchRow:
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

    side = importlib.import_module(f"{__package__}.{CONTENDERS[job.contender].side}")
    try:
        side.rehearse(job)
    except Exception as error:
        # The others may have taken the memory. A real fault will show again when it is this job's turn.
        print(f"{job.workload}, {job.contender}, while warming up: {_status(error)}", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    packages = ("triton", "transformers", *_PEER_MODULES)
    versions = {"torch": torch.__version__} | {p: d.version for p in packages for d in distributions(name=p)}
    device = device_name(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    ready_s = time.perf_counter() - start
    pipe.send({"status": "ready", "device": device, "versions": versions, "ready_s": ready_s})

    pipe.recv()
    start = time.perf_counter()
    try:
        row = {"status": "ok", **(side.train if job.whole else side.measure)(job)}
        if not math.isfinite(row.get("val_loss", 0)):
            row = {"status": "diverged"}
    except Exception as error:
        row = {"status": _status(error)}
        if row["status"].startswith("failed"):
            traceback.print_exc()
    pipe.send(row | {"turn_s": time.perf_counter() - start})


def _status(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in _PEER_MODULES:
        return "not installed"
    message = first_line(error)
    if "out of memory" in message.lower():
        return "out of memory"
    return f"failed: {type(error).__name__}: {message[:200]}"
