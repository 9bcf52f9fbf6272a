"""Time rival implementations fairly: interleaved, with a cold L2 cache, and without Python's launch cost.

A card's clock drifts with its power and heat, so the rivals take turns in a shuffled order. Each is a CUDA
graph of (evict L2, call) pairs; a graph of the evictions alone is timed with them and subtracted.
"""

import random
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Mapping

import torch

Contender = Callable[[], object]

SAMPLE_SECONDS = 4e-3
MOST_REPEATS = 16
RESOLUTION_SECONDS = 1e-7


def compare(
    contenders: Mapping[str, Contender],
    *,
    device: torch.device | None = None,
    optional: Collection[str] = (),
    rounds: int = 11,
) -> dict[str, float]:
    """The median seconds of one call to each contender.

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
        return {
            name: statistics.median(_host_seconds(call) for _ in range(3)) for name, call in working.items()
        }
    with torch.cuda.device(device):
        return _compare_graphs(working, device, rounds)


def first_call(name: str, call: Contender, *, optional: bool) -> bool:
    """Whether `call` works. If it is optional, its failure is only a warning."""
    try:
        call()
    except Exception as error:
        if not optional:
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        warnings.warn(f"{name} is skipped: {type(error).__name__}: {cause}", stacklevel=2)
        return False
    return True


def now(device: torch.device) -> float:
    """The host's clock, once `device` has done all that it was given."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _host_seconds(call: Contender) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _compare_graphs(
    contenders: Mapping[str, Contender], device: torch.device, rounds: int
) -> dict[str, float]:
    # Reading evicts as well as writing does, and leaves no dirty lines for the next call to write back.
    filler = torch.ones(torch.cuda.get_device_properties(device).L2_cache_size // 4096, 4096, device=device)

    def evict() -> None:
        filler.sum(1)

    eviction = _Graph([evict], MOST_REPEATS)
    graphs = {name: _Graph([evict, call], _repeats(call)) for name, call in contenders.items()}
    order, shuffle = [eviction, *graphs.values()], random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for graph in order:
            graph.sample()
    torch.cuda.synchronize()
    return {
        name: max(graph.seconds() - eviction.seconds(), RESOLUTION_SECONDS) for name, graph in graphs.items()
    }


def _repeats(call: Contender) -> int:
    start, end = _events_around(call)
    end.synchronize()
    seconds = max(start.elapsed_time(end) / 1e3, RESOLUTION_SECONDS)
    return max(1, min(round(SAMPLE_SECONDS / seconds), MOST_REPEATS))


def _events_around(call: Contender) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    return start, end


class _Graph:
    """`calls`, repeated, as one CUDA graph."""

    def __init__(self, calls: list[Contender], repeats: int) -> None:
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

    def seconds(self) -> float:
        return statistics.median(start.elapsed_time(end) for start, end in self.samples) / 1e3 / self.repeats
