"""The time of a basis refresh, and the gradient energy it keeps, beside one exact SVD.

These are wall times, launches included: a refresh runs outside any CUDA graph, and the SVD cannot enter one.
"""

import statistics
from dataclasses import replace

import torch
from torch import Tensor

from galore_fp8.ops.weight import Weight
from galore_fp8.optim.bases import BasisRequest, find_bases
from galore_fp8.tools.bench.rivals import OURS, Row, timed_row
from galore_fp8.tools.bench.timing import now

# Rows, columns, rank, dtype, and how many such matrices the optimizer refreshes together.
CASES = [
    (11008, 4096, 1024, torch.float32, 1),
    (11008, 4096, 1024, torch.bfloat16, 1),
    (4096, 4096, 1024, torch.bfloat16, 1),
    (5461, 2048, 512, torch.bfloat16, 8),
    (2048, 2048, 512, torch.bfloat16, 8),
    (1376, 512, 128, torch.float32, 8),
]
CPU_CASES = [(344, 128, 32, torch.float32, 2)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    """One row a case: seconds per matrix, and `energy_kept` as a share of what the SVD's basis keeps."""
    cases = CASES if device.type == "cuda" else CPU_CASES
    return [_measure(*case, device) for case in (cases[:1] if quick else cases)]


def _measure(rows: int, columns: int, rank: int, dtype: torch.dtype, count: int, device: torch.device) -> Row:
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
