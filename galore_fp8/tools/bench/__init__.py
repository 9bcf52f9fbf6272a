"""The benchmarks of `galore-fp8 bench`, one a module."""

from collections.abc import Mapping
from typing import Any

BenchRow = dict[str, Any]  # one line of a benchmark's table

OURS = "ours"


def timed_row(case: str, seconds: Mapping[str, float], peer: str | None = None, **details: Any) -> BenchRow:
    """`details` may name its "table" and its work in "flops" or "bytes". Any other becomes a column."""
    return {"case": case, "seconds": seconds, "ours": OURS, "peer": peer, **details}
