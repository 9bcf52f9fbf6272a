"""What is measured: workloads, and the contenders that train them."""

from dataclasses import dataclass
from typing import NamedTuple

from galore_fp8.training.config import Config


class Contender(NamedTuple):
    """`overrides` are applied to the workload. A peer reads only sizes, rank, gap and clipping from it."""

    label: str
    overrides: str
    ours: bool = True


class Workload(NamedTuple):
    overrides: str
    contenders: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """One contender on one workload, with at least `steps` timed steps."""

    workload: str
    contender: str
    config: Config
    steps: int
    profile: bool


# In the order of measuring. A process that waits holds a little GPU memory, so the hungry peers come last.
CONTENDERS = {
    "projected": Contender("galore_projected", "optim=galore_projected"),
    "orthogonal": Contender("galore_orthogonal (default)", "optim=galore_orthogonal"),
    "quality": Contender("galore_quality", "optim=galore_quality"),
    "residual": Contender("galore_full", "optim=galore_full"),
    "full": Contender("full gradients, no residual", "optim=galore_projected optim.gradient=full"),
    "bf16": Contender("galore_projected in BF16", "optim=galore_projected precision=bf16"),
    "galore_torch": Contender("galore-torch", "optim=galore_paper", ours=False),
    "liger": Contender("Liger, AdamW", "optim=adamw", ours=False),
    "compiled": Contender("compiled BF16, AdamW", "optim=adamw", ours=False),
    "torchao": Contender("torchao FP8 tensorwise, AdamW", "optim=adamw", ours=False),
}

_SHORT = "data=random model.dtype=bf16 train.seq_len=256 train.micro_batch_size=64"
WORKLOADS = {
    "7b": Workload("experiment=bench_7b", tuple(CONTENDERS)),
    "1b": Workload("experiment=bench_1b", tuple(CONTENDERS)),
    "7b_24gb": Workload("experiment=7b_24gb", ("projected",)),
    "7b_18gb": Workload("experiment=7b_24gb optim.rank=256 train.memory_limit_gib=18", ("projected",)),
    "60m": Workload(f"model=llama_60m {_SHORT}", ("projected", "bf16")),
    "130m": Workload(f"model=llama_130m {_SHORT}", ("projected", "bf16")),
    "350m": Workload(f"model=llama_350m {_SHORT}", ("projected", "bf16")),
    "tiny": Workload(
        "data=random data.path=random:256 model.dtype=bf16 train.seq_len=32 train.micro_batch_size=2 "
        "train.grad_accum=2",
        ("projected", "residual", "bf16", "galore_torch"),
    ),
}
GPU_DEFAULT = ("7b", "1b", "7b_24gb")
CPU_DEFAULT = ("tiny",)
