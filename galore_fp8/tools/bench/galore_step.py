"""One GaLore Adam step on one matrix, over ranks and dtypes, beside eager torch and `torch.compile`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.update.galore_step import galore_adam_step
from galore_fp8.tools.bench.rivals import OURS, Row, check, normal, timed_row
from galore_fp8.tools.bench.timing import compare

Step = Callable[..., None]

SHAPES = [(4096, 4096), (11008, 4096)]
RANKS = [32, 64, 128, 256, 512, 1024]
CPU_SHAPES, CPU_RANKS = [(256, 256)], [32, 64]
# The dtype, whether TF32 is allowed, and how far an update may lie from fp64's, in relative norm.
MODES = {
    "fp32": (torch.float32, False, 1e-5),
    "TF32": (torch.float32, True, 2e-3),
    "BF16": (torch.bfloat16, False, 1e-2),
}
KERNELS: dict[str, Any] = {OURS: "auto", "hybrid": "hybrid", "fused": "fused"}
PLOTTED = ("eager", "compiled", "hybrid", "fused")
LARGEST_PLOTTED_RANK = 512
STEP_SIZE = 1e-4


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    """`ours` is kernel="auto". A quick run leaves out `torch.compile`, which takes seconds a case."""
    on_gpu = device.type == "cuda"
    shapes, ranks = (SHAPES, [128] if quick else RANKS) if on_gpu else (CPU_SHAPES, CPU_RANKS)
    peers: dict[str, Step] = {"eager": eager_step}
    if on_gpu and not quick:
        peers["compiled"] = torch.compile(eager_step, fullgraph=True, dynamic=False)
    return [
        _measure(*shape, rank, mode, peers, device) for shape in shapes for mode in MODES for rank in ranks
    ]


def eager_step(grad: Tensor, basis: Tensor, first: Tensor, second: Tensor, weight: Tensor) -> None:
    projected = grad @ basis.mT
    first.mul_(0.9).add_(projected, alpha=0.1)
    second.mul_(0.999).addcmul_(projected, projected, value=0.001)
    weight.add_((first / second.sqrt().add_(1e-8)) @ basis, alpha=-STEP_SIZE)


def _measure(M: int, N: int, rank: int, mode: str, peers: dict[str, Step], device: torch.device) -> Row:
    dtype, allow_tf32, tolerance = MODES[mode]
    ours: dict[str, Step] = {
        name: functools.partial(galore_adam_step, step_size=STEP_SIZE, kernel=kernel, allow_tf32=allow_tf32)
        for name, kernel in KERNELS.items()
    }
    tensors = _problem(M, N, rank, dtype, device)
    _check(ours, tensors, tolerance)
    # One compilation then serves every rank, and its kernels still know that their sizes are aligned.
    for tensor, axis in zip(tensors[1:4], (0, 1, 1), strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    with _torch_tf32(allow_tf32):
        steps = {name: functools.partial(step, *tensors) for name, step in {**ours, **peers}.items()}
        seconds = compare(steps, device=device, optional=["compiled"], rounds=7)
    return timed_row(f"rank {rank}", seconds, "eager", table=f"{M}×{N}, {mode}")


def _problem(M: int, N: int, rank: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The gradient, the basis, m, v = m² and the weight, with every bit of `dtype` in use."""
    generator = torch.Generator(device).manual_seed(0)
    grad, basis, first = (
        torch.randn(shape, generator=generator, device=device, dtype=dtype)
        for shape in [(M, N), (rank, N), (M, rank)]
    )
    return [grad, basis * N**-0.5, first, first.square(), normal(M, N, device=device).to(dtype)]


def _check(steps: dict[str, Step], tensors: list[Tensor], tolerance: float) -> None:
    def update(step: Step, dtype: torch.dtype) -> Tensor:
        weight = torch.zeros_like(tensors[4], dtype=dtype)
        step(*(tensor.to(dtype, copy=True) for tensor in tensors[:4]), weight)
        return weight

    expected = update(eager_step, torch.float64)
    for name, step in steps.items():
        check(name, functools.partial(update, step, tensors[0].dtype), expected, tolerance)


@contextlib.contextmanager
def _torch_tf32(allowed: bool) -> Iterator[None]:
    """Through torch's older switch, which sets the newer too: its compiler refuses to find them at odds."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


def plot(rows: list[Row], folder: Path) -> Path:
    """Time against rank, with a panel for each shape and dtype."""
    from matplotlib.figure import Figure

    tables = list(dict.fromkeys(row["table"] for row in rows))
    height = len(tables) // len(MODES)
    figure = Figure(figsize=(4 * len(MODES), 3.2 * height), layout="constrained")
    panels = figure.subplots(height, len(MODES), squeeze=False)
    for table, panel in zip(tables, panels.flat, strict=True):
        by_rank = {int(row["case"].split()[1]): row["seconds"] for row in rows if row["table"] == table}
        ranks = [rank for rank in by_rank if rank <= LARGEST_PLOTTED_RANK]
        for colour, name in enumerate(PLOTTED):
            if all(name in by_rank[rank] for rank in ranks):
                times = [by_rank[rank][name] * 1e6 for rank in ranks]
                panel.plot(ranks, times, marker="o", color=f"C{colour}", label=name)
        panel.set_xscale("log", base=2)
        panel.set_xticks(ranks, map(str, ranks))
        panel.set(title=table, xlabel="rank", ylabel="µs a step", ylim=(0, None))
        panel.grid(alpha=0.3)
    panels[0, 0].legend()
    path = folder / "galore_step.png"
    figure.savefig(path, dpi=120)
    return path
