"""Micro-batches as CUDA graphs that all work in the same memory."""

import contextlib
import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from galore_fp8.data.loader import Batch
from galore_fp8.kernels.language import round_up

# Enough for plain steps and the default cohorts. A graph takes driver memory, which no cap of torch's counts.
KEPT = 12
# In elements. Kernels are chosen by their operands' alignment, so a view starts where a tensor could.
_ALIGNMENT = 256


class Graphs:
    """Replays the graphs of each kind of step, and captures them when they are missing.

    Nothing that a graph allocates is read after its step, so all share one pool. The first `KEPT` kinds are
    kept, and others are captured for one use. A capture does not wait for the GPU.

    Args:
        micro_batch: Forward and backward.
        example: The shapes of every batch to come.
        scope: Entered around a step's micro-batches.
        first_differs: Within that scope, the first micro-batch makes tensors that the others read.
    """

    def __init__(
        self,
        micro_batch: Callable[[Batch], None],
        example: Batch,
        scope: Callable[[], contextlib.AbstractContextManager[None]],
        first_differs: bool,
    ) -> None:
        self._slot = Batch(*(tensor.clone() for tensor in example.tensors()))  # What the graphs read.
        self._micro_batch, self._scope, self._graphs_per_step = micro_batch, scope, 1 + first_differs
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # These also hold the pool open: torch refuses to capture into one whose graphs have all gone.
        self._kept: dict[Hashable, list[torch.cuda.CUDAGraph]] = {}
        self._ready: dict[Hashable, list[torch.cuda.CUDAGraph]] = {}
        self._running: deque[tuple[torch.cuda.Event, list[torch.cuda.CUDAGraph]]] = deque()

    def rehearse(self) -> None:
        """Really run it once, so that libraries set themselves up outside a capture."""
        gc.collect()  # An earlier run's graphs must not be collected during a capture.
        torch.cuda.empty_cache()
        with self._on_stream(), self._scope():
            self._micro_batch(self._slot)
        torch.cuda.synchronize()
        _drop_cublas_workspaces()
        torch.cuda.empty_cache()

    def run(self, kind: Hashable, batches: Sequence[Batch]) -> None:
        """Replay the micro-batch on each of `batches`. Its work must be the same for one `kind`."""
        with self._on_stream():
            graphs = self._kept.get(kind) or self._ready.pop(kind, None) or self._capture_with_room()
            for index, batch in enumerate(batches):
                for slot, tensor in zip(self._slot.tensors(), batch.tensors(), strict=True):
                    slot.copy_(tensor)
                graphs[min(index, len(graphs) - 1)].replay()
            if kind in self._kept or len(self._kept) < KEPT:
                self._kept[kind] = graphs
            else:
                self._running.append((self._stream.record_event(), graphs))
        while self._running and self._running[0][0].query():
            self._running.popleft()

    def lacks(self, kind: Hashable) -> bool:
        return kind not in self._kept

    def prepare(self, kind: Hashable) -> None:
        """Capture for the next `run`, while the GPU is busy with the replays of the last.

        Later it would be idle: the optimizer's many launches fill its queue, which holds the host back.
        """
        with self._on_stream():
            self._ready = {kind: self._capture_with_room()}

    def _capture_with_room(self) -> list[torch.cuda.CUDAGraph]:
        if self._kept:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._capture()
            # During a capture, the allocator cannot give up its cache to let the pool grow.
            torch.cuda.empty_cache()
        return self._capture()

    def _capture(self) -> list[torch.cuda.CUDAGraph]:
        graphs = [torch.cuda.CUDAGraph() for _ in range(self._graphs_per_step)]
        with self._scope():
            for graph in graphs:
                # Not `torch.cuda.graph`, which waits for the GPU. Relaxed, since Triton may load a kernel.
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
                try:
                    self._micro_batch(self._slot)
                finally:
                    graph.capture_end()
                    _drop_cublas_workspaces()
        return graphs

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Replays run here too: it is the stream that the allocator waits for before it unmaps the pool."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)


class FullGradients:
    """One buffer for the gradients of whichever cohort is due, so that their addresses never change."""

    def __init__(self, cohorts: Sequence[Sequence[Tensor]]) -> None:
        self._buffer = cohorts[0][0].new_empty(max(sum(map(_room, cohort)) for cohort in cohorts))

    def lend(self, weights: Sequence[Tensor]) -> None:
        """Give each a `.grad` of zeros, to which backward adds in place. The optimizer takes it away."""
        self._buffer[: sum(map(_room, weights))].zero_()
        self._point(weights)

    @contextlib.contextmanager
    def promised(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """For a capture: inside, each `.grad` is where `lend` will put it. No value changes."""
        before = [weight.grad for weight in weights]
        self._point(weights)
        try:
            yield
        finally:
            for weight, grad in zip(weights, before, strict=True):
                weight.grad = grad

    def _point(self, weights: Sequence[Tensor]) -> None:
        sizes = [_room(weight) for weight in weights]
        for weight, part in zip(weights, self._buffer[: sum(sizes)].split(sizes), strict=True):
            weight.grad = part[: weight.numel()].view_as(weight)


def _room(weight: Tensor) -> int:
    return round_up(weight.numel(), _ALIGNMENT)


def _drop_cublas_workspaces() -> None:
    """Each capture then takes its own from the pool.

    Graphs cannot share the stream's: newer versions of torch free it when any one of them is destroyed.
    """
    torch._C._cuda_clearCublasWorkspaces()
