"""The optimizer's step, products and refresh, beside eager torch, `torch.compile` and an exact SVD."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.kernels.product.operands import tf32_matmuls
from galore_fp8.kernels.update.galore_step import galore_adam_step
from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bases import BasisRequest, find_bases
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.tools.bench.timing import check, compare, measure, normal, now

StepFunction = Callable[..., None]

STEP_SHAPES = [(4096, 4096), (11008, 4096)]
RANKS = [32, 64, 128, 256, 512, 1024]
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
BF16, FP32 = torch.bfloat16, torch.float32
# The operands' dtypes, whether b is a transposed view, and our options.
MATMULS: dict[str, tuple[torch.dtype, torch.dtype, bool, dict[str, Any]]] = {
    "BF16": (BF16, BF16, False, {}),
    "int8 × BF16": (torch.int8, BF16, False, {}),
    "BF16, b transposed": (BF16, BF16, True, {}),
    "BF16 × int8, b transposed": (BF16, torch.int8, True, {}),
    "e4m3 × BF16": (torch.float8_e4m3fn, BF16, False, {}),
    "fp32 as TF32": (FP32, FP32, True, {"precision": "tf32"}),
    "fp32 as three TF32 products": (FP32, FP32, True, {"precision": "tf32x3"}),
    "fp32": (FP32, FP32, False, {}),
}
OTHER_MATMUL_SHAPES = [(8192, 11008, 4096), (2048, 5461, 2048), (1024, 1024, 1024)]
# Rows, columns, rank, dtype, and how many such matrices the optimizer refreshes together.
REFRESHES = [
    (11008, 4096, 1024, torch.float32, 1),
    (11008, 4096, 1024, torch.bfloat16, 1),
    (4096, 4096, 1024, torch.bfloat16, 1),
    (5461, 2048, 512, torch.bfloat16, 8),
    (2048, 2048, 512, torch.bfloat16, 8),
    (1376, 512, 128, torch.float32, 8),
]


def bench_galore_step(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """One matrix's step, with `ours` as kernel="auto". A quick run spares the seconds of `torch.compile`."""
    on_gpu = device.type == "cuda"
    shapes, ranks = (STEP_SHAPES, [128] if quick else RANKS) if on_gpu else ([(256, 256)], [32, 64])
    peers: dict[str, StepFunction] = {"eager": eager_step}
    if on_gpu and not quick:
        peers["compiled"] = torch.compile(eager_step, fullgraph=True, dynamic=False)
    return [_step(*shape, rank, mode, peers, device) for shape in shapes for mode in MODES for rank in ranks]


def eager_step(grad: Tensor, basis: Tensor, first: Tensor, second: Tensor, weight: Tensor) -> None:
    projected = grad @ basis.mT
    first.mul_(0.9).add_(projected, alpha=0.1)
    second.mul_(0.999).addcmul_(projected, projected, value=0.001)
    weight.add_((first / second.sqrt().add_(1e-8)) @ basis, alpha=-STEP_SIZE)


def _step(
    M: int, N: int, rank: int, mode: str, peers: dict[str, StepFunction], device: torch.device
) -> BenchRow:
    dtype, allow_tf32, tolerance = MODES[mode]
    ours: dict[str, StepFunction] = {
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


def _check(steps: dict[str, StepFunction], tensors: list[Tensor], tolerance: float) -> None:
    def update(step: StepFunction, dtype: torch.dtype) -> Tensor:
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


def plot_galore_step(rows: list[BenchRow], folder: Path) -> Path:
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
            if all(by_rank[rank].get(name) for rank in ranks):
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


def bench_matmul(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The general `matmul`, M×N×K, beside torch's, whose time includes any cast that it needs first."""
    main_kinds = list(MATMULS)[:2]
    shape = (4096, 4096, 4096) if device.type == "cuda" else (64, 128, 128)
    cases = [(shape, kind) for kind in (main_kinds if quick else MATMULS)]
    if device.type == "cuda" and not quick:
        cases += [(shape, kind) for shape in OTHER_MATMUL_SHAPES for kind in main_kinds]
    return [_matmul(*shape, kind, device) for shape, kind in cases]


def _matmul(M: int, N: int, K: int, kind: str, device: torch.device) -> BenchRow:
    a_dtype, b_dtype, transposed, options = MATMULS[kind]
    a = _matrix(M, K, a_dtype, device)
    b = _matrix(N, K, b_dtype, device).mT if transposed else _matrix(K, N, b_dtype, device)
    common = FP32 if a_dtype == FP32 else BF16

    def theirs() -> Tensor:
        with tf32_matmuls(options.get("precision") == "tf32"):
            return a.to(common) @ b.to(common)

    contenders = {OURS: lambda: matmul(a, b, **options), "torch": theirs}
    return measure(f"{M}×{N}×{K}, {kind}", contenders, theirs(), peers=["torch"], flops=2 * M * N * K)


def _matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    values = normal(rows, columns, device=device).float()
    return (values * 30).clamp(-128, 127).to(dtype)


def bench_newton_schulz(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The whole step of the `muon` rule on BF16 weights, beside `torch.optim.Muon`'s."""
    width, inner = (4096, 11008) if device.type == "cuda" else (32, 80)
    layer = [(width, width)] * 4 + [(inner, width)] * 2 + [(width, inner)]
    cases = {"a 7B's layers": layer * 2} | {
        f"{a}×{b}": [(a, b)] * 6 for a, b in ([] if quick else layer[3:5])
    }
    return [_muon_step(case, shapes, device) for case, shapes in cases.items()]


def _muon_step(case: str, shapes: list[tuple[int, int]], device: torch.device) -> BenchRow:
    params = [torch.zeros(shape, dtype=BF16, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    ours = GaLoreAdamW(params, rank="full", rule="muon")
    steps = {OURS: ours.step, "torch.optim.Muon": torch.optim.Muon(params).step}
    seconds = compare(steps, device=device, rounds=5)
    return timed_row(case, seconds, "torch.optim.Muon", matrices=len(shapes))


def bench_refresh(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """One row a case: seconds per matrix, and `energy_kept` as a share of what the SVD's basis keeps.

    Wall times, launches included: a refresh runs outside any CUDA graph, and an SVD cannot enter one.
    """
    cases = REFRESHES if device.type == "cuda" else [(344, 128, 32, torch.float32, 2)]
    return [_refresh(*case, device) for case in (cases[:1] if quick else cases)]


def _refresh(
    rows: int, columns: int, rank: int, dtype: torch.dtype, count: int, device: torch.device
) -> BenchRow:
    grad = _gradient(rows, columns, device).to(dtype)
    ours = BasisRequest(
        [Weight.of(grad)] * count, [grad] * count, list(range(count)), rank, "right", "subspace"
    )
    exact = BasisRequest([Weight.of(grad)], [grad], [0], rank, "right", "svd")
    find_bases(ours)
    # This loads the solver, at a fraction of the cost.
    find_bases(replace(exact, grads=[grad[:256, :128]]))
    samples = [_timed(ours) for _ in range(5)]
    exact_seconds, exact_energy = _timed(exact)
    case = f"{rows}×{columns}, rank {rank}, {str(dtype).removeprefix('torch.')}, {count} at once"
    seconds = {OURS: statistics.median(seconds for seconds, _ in samples) / count, "svd": exact_seconds}
    return timed_row(case, seconds, "svd", energy_kept=samples[0][1] / exact_energy)


def _gradient(rows: int, columns: int, device: torch.device) -> Tensor:
    """Singular values fall as i^-0.5: slowly, which is the hard case for an iteration."""
    generator = torch.Generator(device).manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(size, columns, generator=generator, device=device)).Q
        for size in (rows, columns)
    )
    return (left * torch.arange(1, columns + 1, device=device) ** -0.5) @ right


def _timed(request: BasisRequest) -> tuple[float, float]:
    """The wall time of one request, and the energy that its first gradient keeps."""
    grad = request.grads[0]
    start = now(grad.device)
    bases = find_bases(request)
    seconds = now(grad.device) - start
    return seconds, bases.select(0).map(Tensor.double).project(grad.double()).square().sum().item()
