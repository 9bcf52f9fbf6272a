"""Triton's two modules, or inert stand-ins where Triton does not install (macOS, Windows).

Kernel files take `triton` and `tl` from here, so that their references stay importable everywhere.
"""

from typing import Any

__all__ = ["HAS_TRITON", "ceil_div", "next_power_of_2", "round_up", "tl", "triton"]


class _Absent:
    """Absorbs the attribute lookups and decorators that a kernel file evaluates at import."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self


try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    triton = tl = _Absent()
    HAS_TRITON = False


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
