"""A stock Hugging Face Llama under transformers' `Trainer`: this library beside `optim="galore_adamw"`."""

import contextlib
import gc
import importlib
import importlib.util
import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

from galore_fp8 import GaLoreAdamW, convert_to_fp8, galore_param_groups, project_gradients
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.tools.bench.timing import now

GAP = 200  # each side's refresh is spread over this many steps
_ACCUMULATION = 2
_SCALE = 0.25


class _Case(NamedTuple):
    name: str
    sizes: dict[str, int]
    rank: int
    micro_batch_size: int
    seq_len: int


_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LARGE = _Case("1B", dict(zip(_SIZES, (32000, 2048, 5504, 24, 32), strict=True)), 512, 8, 2048)
_SMALL = _Case("tiny", dict(zip(_SIZES, (256, 128, 256, 2, 4), strict=True)), 16, 2, 64)


def bench_trainer(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """A row for each side: a step with its share of a refresh. Both have BF16 weights, and clip."""
    case = _LARGE if device.type == "cuda" and not quick else _SMALL
    sides = {OURS: _ours(case, device)}
    try:
        sides["galore_adamw"] = _theirs(case, device)
    except ModuleNotFoundError as error:
        warnings.warn(f"galore_adamw is skipped: {error}", stacklevel=2)
    tokens = _ACCUMULATION * case.micro_batch_size * case.seq_len
    seconds = {name: side["step_s"] + side["refresh_s"] / GAP for name, side in sides.items()}
    return [
        timed_row(name, seconds if name == OURS else {name: seconds[name]}, "galore_adamw", ours=name)
        | {"table": f"{case.name}, rank {case.rank}", "tokens_per_s": tokens / seconds[name], **side}
        for name, side in sides.items()
    ]


def _ours(case: _Case, device: torch.device) -> dict[str, float]:
    model = convert_to_fp8(_model(case, device))
    # Steps 1, 4 and 7 refresh. The first of each kind of step compiles kernels, and is not counted.
    groups = galore_param_groups(model, case.rank, update_proj_gap=3, scale=_SCALE)
    optimizer = GaLoreAdamW(groups, lr=1e-4, max_grad_norm=1.0)
    project_gradients(model, optimizer)
    times, result = _train(model, case, device, 7, optimizer, max_grad_norm=0.0)
    step = statistics.median([times[2], times[4], times[5]])
    return {"step_s": step, "refresh_s": max(times[6] - step, 0), **result}


def _theirs(case: _Case, device: torch.device) -> dict[str, float]:
    options = {
        "optim": "galore_adamw",
        "optim_target_modules": [r".*attn.*", r".*mlp.*"],
        "optim_args": f"rank={case.rank}, update_proj_gap={GAP}, scale={_SCALE}",
    }
    with timed_svds(device) as svd_seconds:
        times, result = _train(_model(case, device), case, device, 5, None, **options)
    return {"step_s": statistics.median(times[2:]), "refresh_s": sum(svd_seconds), **result}


def _model(case: _Case, device: torch.device) -> Any:
    gc.collect()  # a Trainer and its model refer to each other
    torch.manual_seed(0)
    sizes: dict[str, Any] = {**case.sizes, "max_position_embeddings": case.seq_len, "use_cache": False}
    with device:
        config = transformers.LlamaConfig(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _train(
    model: Any, case: _Case, device: torch.device, steps: int, optimizer: GaLoreAdamW | None, **options: Any
) -> tuple[list[float], dict[str, float]]:
    """The seconds of each step; the mean loss and, on a GPU, the peak of allocated memory."""
    shape = (steps * _ACCUMULATION * case.micro_batch_size, case.seq_len)
    rows = torch.randint(case.sizes["vocab_size"], shape)
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = now(device)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(now(device) - self.start)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, learning_rate=1e-4, per_device_train_batch_size=case.micro_batch_size,
            gradient_accumulation_steps=_ACCUMULATION, save_strategy="no", report_to="none",
            disable_tqdm=True, use_cpu=device.type == "cpu", **options,
        )  # fmt: skip
        arguments._n_gpu = min(arguments.n_gpu, 1)  # else it spreads the batch over every visible GPU
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            optimizers=(optimizer, None), callbacks=[Clock()],
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        result = {"loss": trainer.train().training_loss}
    if device.type == "cuda":
        result["peak_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
    return times, result


def import_galore_torch() -> Any:
    """Its AdamW's module. The package's `__init__` is not run, since it needs bitsandbytes."""
    if "galore_torch" not in sys.modules:
        spec = importlib.util.find_spec("galore_torch")
        if spec is None:
            raise ModuleNotFoundError("galore-torch is not installed", name="galore_torch")
        sys.modules["galore_torch"] = importlib.util.module_from_spec(spec)
    adamw = importlib.import_module("galore_torch.adamw")
    # The names that transformers' Trainer imports.
    names = {"GaLoreAdamW": adamw.AdamW, "GaLoreAdamW8bit": None, "GaLoreAdafactor": None}
    for name, value in names.items():
        vars(sys.modules["galore_torch"]).setdefault(name, value)
    return adamw


@contextlib.contextmanager
def timed_svds(device: torch.device) -> Iterator[list[float]]:
    """Yields the seconds of each SVD that galore-torch asks for.

    A whole refresh takes minutes. So weights of one shape share one SVD, whose time counts for each.
    """
    adamw = import_galore_torch()
    exact = adamw.GaLoreProjector.get_orthogonal_matrix
    first: dict[torch.Size, tuple[Tensor, float]] = {}
    seconds: list[float] = []

    def basis(projector: Any, grad: Tensor, rank: int, type: str) -> Tensor:
        if grad.shape not in first:
            exact(projector, grad[:128, :128], 8, type)  # loads the solver
            start = now(device)
            first[grad.shape] = exact(projector, grad, rank, type), now(device) - start
        seconds.append(first[grad.shape][1])
        return first[grad.shape][0].clone()

    with mock.patch.object(adamw.GaLoreProjector, "get_orthogonal_matrix", basis):
        yield seconds
