"""A diagnostic: how many activations and gradients are too small for their block's scale."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.forms import Forms


class Underflow:
    """Counts of the values that entered FP8 GEMMs."""

    def __init__(self) -> None:
        self._counts: list[Tensor] = []

    def count(self, x: Forms) -> None:
        if x.plain is not None and x.rows is not None:
            present = x.plain != 0
            flushed = present & (x.rows.data.view(torch.uint8) & 0x7F == 0)
            self._counts.append(torch.stack([flushed.sum(), present.sum()]))

    def share(self) -> Tensor:
        """The share of non-zero values that became zero; 0 if nothing was quantized."""
        flushed, present = torch.stack(self._counts or [torch.zeros(2)]).sum(0)
        return flushed / present.clamp(min=1)


_watcher: Underflow | None = None


@contextlib.contextmanager
def watch_underflow() -> Iterator[Underflow]:
    """Count underflows in the passes inside. Slow, since every FP8 tensor is also written unquantized."""
    global _watcher
    outer, _watcher = _watcher, Underflow()
    try:
        yield _watcher
    finally:
        _watcher = outer


def underflow_watcher() -> Underflow | None:
    return _watcher
