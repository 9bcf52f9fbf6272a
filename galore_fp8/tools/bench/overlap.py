"""What a GEMM loses to a kernel that holds SMs beside it, as a collective's does."""

import functools
import itertools
import warnings
from statistics import median

import torch

from galore_fp8.kernels.dispatch import sparing_multiprocessors
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.kernels.occupy import occupy
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.tools.bench.timing import Graph, check, normal, writing

SHAPES = [(8192, 4096, 4096), (8192, 22016, 4096), (8192, 4096, 11008), (16384, 2048, 2048)]
HELD_SMS = (8, 16, 32)
_ROUNDS = _REPEATS = 5
_HEAD_START_SECONDS = 2e-4  # of the stand-in


def bench_overlap(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The dense GEMM with SMs held: ours spares as many. Beside it, the GEMM that does not, and it alone."""
    if device.type != "cuda":
        warnings.warn("only a GPU has SMs to hold", stacklevel=1)
        return []
    return [row for shape in SHAPES[: 1 if quick else None] for row in _rows(*shape, device)]


def _rows(M: int, N: int, K: int, device: torch.device) -> list[BenchRow]:
    x, weight = normal(M, K, device=device), normal(1, N, K, device=device)[0]
    a, b, expected = quantize(x), quantize(weight, SQUARE_BLOCK), x @ weight.T
    gemm, graphs = writing(expected, lambda out: blockwise_gemm(a, b, out=out)), {}
    for spared in (0, *HELD_SMS):
        with sparing_multiprocessors(spared):
            check(OURS, gemm, expected.float())
            graphs[spared] = Graph([gemm], _REPEATS)
    side = torch.cuda.Stream(priority=-1)
    longest = 3 * _REPEATS * graphs[0].once() + 5 * _HEAD_START_SECONDS

    def beside(held: int, graph: Graph) -> float:
        torch.cuda.synchronize()
        if held:
            with torch.cuda.stream(side):
                occupy(device, held, longest)
        occupy(device, 1, _HEAD_START_SECONDS)
        return graph.once()

    trials = {
        (held, name): functools.partial(beside, sms, graphs[spared])
        for held in HELD_SMS
        for name, sms, spared in ((OURS, held, held), ("unspared", held, 0), ("alone", 0, 0))
    }
    seconds: dict[int, dict[str, list[float]]] = {held: {} for held in HELD_SMS}
    for _, ((held, name), trial) in itertools.product(range(_ROUNDS), trials.items()):
        seconds[held].setdefault(name, []).append(trial())
    return [
        timed_row(
            f"{M}×{N}×{K}",
            {name: median(samples) for name, samples in sides.items()},
            "alone",
            table=f"{held} SMs held",
            flops=2 * M * N * K,
        )
        for held, sides in seconds.items()
    ]
