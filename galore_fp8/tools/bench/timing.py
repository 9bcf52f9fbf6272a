"""Time rival implementations fairly: interleaved, with a cold L2 cache, and without Python's launch cost.

A card's clock drifts with its power and heat, so the rivals take turns in a shuffled order. Each is a CUDA
graph of (evict L2, call) pairs; a graph of the evictions alone is timed with them and subtracted.
"""

import functools
import random
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import median
from typing import Any

import torch
from torch import Tensor

from galore_fp8.errors import first_line
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.training.device import GIB, device_name

Call = Callable[[], object]

SAMPLE_SECONDS = 4e-3
MOST_REPEATS = 16
_RESOLUTION_SECONDS = 1e-7
# Rounding both operands to E4M3 moves a product by about 0.037 of its norm.
LARGEST_ERROR = 0.06
# Quick steps go on for this long, since a card takes a while to settle at the clock its power allows.
FEWEST_SECONDS = 2.0


def compare(
    contenders: Mapping[str, Call],
    *,
    device: torch.device | None = None,
    optional: Collection[str] = (),
    rounds: int = 11,
) -> dict[str, float]:
    """The median seconds of one call to each contender, or 0 if they are lost in noise.

    Args:
        contenders: Functions that are called many times. On a GPU they must not wait for it.
        device: Where they run; by default the current GPU, or the CPU if there is none.
        optional: Peers that are left out, with a warning, if their first call raises.
        rounds: Samples of each.
    """
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    working = {
        name: call for name, call in contenders.items() if first_call(name, call, optional=name in optional)
    }
    if device.type != "cuda":
        return {name: median(timeit.repeat(call, repeat=3, number=1)) for name, call in working.items()}
    with torch.cuda.device(device):
        return _compare_graphs(working, device, rounds)


def first_call(name: str, call: Call, *, optional: bool) -> bool:
    """Whether `call` works. If it is optional, its failure is only a warning."""
    try:
        call()
    except Exception as error:
        if not optional:
            raise
        cause = first_line(error)[:200]
        warnings.warn(f"{name} is skipped: {type(error).__name__}: {cause}", stacklevel=2)
        return False
    return True


def now(device: torch.device) -> float:
    """The host's clock, once `device` has done all that it was given."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _compare_graphs(contenders: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    # Reading evicts as well as writing does, and leaves no dirty lines for the next call to write back.
    filler = torch.ones(torch.cuda.get_device_properties(device).L2_cache_size // 4096, 4096, device=device)

    def evict() -> None:
        filler.sum(1)

    eviction = Graph([evict], MOST_REPEATS)
    graphs = {name: Graph([evict, call], _repeats(call)) for name, call in contenders.items()}
    order, shuffle = [eviction, *graphs.values()], random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for graph in order:
            graph.sample()
    torch.cuda.synchronize()
    net = {name: graph.seconds() - eviction.seconds() for name, graph in graphs.items()}
    return {name: seconds if seconds > _RESOLUTION_SECONDS else 0.0 for name, seconds in net.items()}


def _repeats(call: Call) -> int:
    start, end = _events_around(call)
    end.synchronize()
    seconds = max(start.elapsed_time(end) / 1e3, _RESOLUTION_SECONDS)
    return max(1, min(round(SAMPLE_SECONDS / seconds), MOST_REPEATS))


def _events_around(call: Call) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    return start, end


class Graph:
    """`calls`, repeated, as one CUDA graph."""

    def __init__(self, calls: list[Call], repeats: int) -> None:
        self.graph, self.repeats = torch.cuda.CUDAGraph(), repeats
        self.samples: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up their workspaces once a stream
            for call in calls:
                call()
        with torch.cuda.graph(self.graph, stream=stream):
            for call in calls * repeats:
                call()
        self.graph.replay()  # the first replay uploads the graph

    def sample(self) -> None:
        self.samples.append(_events_around(self.graph.replay))

    def once(self) -> float:
        """The seconds of the calls in one more replay, which it waits for."""
        start, end = _events_around(self.graph.replay)
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / self.repeats

    def seconds(self) -> float:
        return median(start.elapsed_time(end) for start, end in self.samples) / 1e3 / self.repeats


def measure(
    case: str,
    contenders: Mapping[str, Callable[[], Tensor]],
    expected: Tensor,
    *,
    peers: Sequence[str],
    **details: Any,
) -> BenchRow:
    """Time the contenders whose first result is `expected`, up to FP8's rounding.

    Ours must be right; another is left out with a warning. The row's peer is the fastest of `peers`, or
    else of whatever ran.
    """
    right = {
        name: call
        for name, call in contenders.items()
        if first_call(name, functools.partial(check, name, call, expected.float()), optional=name != OURS)
    }
    seconds = compare(right, device=expected.device)
    others = [name for name in peers if name in seconds] or [name for name in seconds if name != OURS]
    return timed_row(case, seconds, min(others, key=seconds.__getitem__, default=None), **details)


def check(name: str, call: Callable[[], Tensor], expected: Tensor, limit: float = LARGEST_ERROR) -> None:
    error = (call().reshape(expected.shape) - expected).norm() / expected.norm()
    if not error < limit:
        raise RuntimeError(f"the result of {name} is off by {error:.2g} of its norm")


def normal(*shape: int, device: torch.device) -> Tensor:
    """Random BF16 values: a card draws less power on zeros, and runs faster than on real data."""
    generator = torch.Generator(device).manual_seed(hash(shape))
    return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)


def writing(out: Tensor, call: Callable[[Tensor], object], fill: float = torch.nan) -> Callable[[], Tensor]:
    """A contender that runs `call` on an output of its own, shaped like `out`, and returns that."""
    own = torch.full_like(out, fill)

    def contender() -> Tensor:
        call(own)
        return own

    return contender


def speed(tokens: float, plain: Sequence[float], refreshing: Sequence[float], frequency: float) -> BenchRow:
    """Spread the refreshes over the run. `frequency` is the share of steps that refresh."""
    plain_seconds = statistics.median(plain or refreshing)
    extra = frequency * max(0.0, statistics.median(refreshing) - plain_seconds) if refreshing else 0.0
    return {
        "tokens_per_s": tokens / (plain_seconds + extra),
        "plain_tokens_per_s": tokens / plain_seconds,
        "refresh_share": extra / (plain_seconds + extra),
        "refresh_frequency": frequency,
        "tokens_per_step": tokens,
        "plain_seconds": list(plain),
        "refresh_seconds": list(refreshing),
    }


def whole_run(tokens: float, seconds: Sequence[float], loss: float) -> BenchRow:
    """From every step's time. The first two compile and allocate, so they count at the speed of the rest."""
    mean = statistics.mean(seconds[2:] or seconds)
    return speed(tokens, [mean], [], 0.0) | {"run_seconds": mean * len(seconds), "val_loss": loss}


def memory(device: torch.device) -> BenchRow:
    on_gpu = device.type == "cuda"
    return {
        "device": device_name(device),
        "allocated_gib": torch.cuda.max_memory_allocated(device) / GIB if on_gpu else None,
        "reserved_gib": torch.cuda.max_memory_reserved(device) / GIB if on_gpu else None,
    }
