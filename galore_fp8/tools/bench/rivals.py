"""What the benchmarks share: their rows, inputs and peers, and a check that each result is right."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK, Quantized
from galore_fp8.kernels.language import round_up
from galore_fp8.tools.bench.timing import compare, first_call

Row = dict[str, Any]
Contenders = dict[str, Callable[[], Tensor]]

OURS = "ours"
# Rounding both operands to E4M3 moves a product by about 0.037 of its norm.
LARGEST_ERROR = 0.06


def timed_row(case: str, seconds: Mapping[str, float], peer: str | None = None, **details: Any) -> Row:
    return {"case": case, "seconds": seconds, "ours": OURS, "peer": peer, **details}


def measure(
    case: str,
    contenders: Mapping[str, Callable[[], Tensor]],
    expected: Tensor,
    *,
    peers: Sequence[str],
    **details: Any,
) -> Row:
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


@functools.cache
def deep_gemm(device: torch.device) -> Any:
    """The DeepGEMM module, or None. It takes our quantizer's results with no change of layout."""
    if device.type != "cuda":
        return None
    try:
        return import_module("deep_gemm")
    except Exception as error:  # it loads a compiled library, which can fail in many ways
        warnings.warn(f"deepgemm is skipped: {error!r}. Install sgl-deep-gemm==0.1.4", stacklevel=2)
        return None


def pair(q: Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale


def cublas(a: Quantized, b: Quantized, out_dtype: torch.dtype) -> Contenders:
    """cuBLAS's blockwise GEMM, where there is a GPU."""
    if a.data.device.type != "cuda":
        return {}
    b_scale = b.scale
    if b.block == SQUARE_BLOCK:  # it steps between rows of scales by a multiple of 4, whatever their stride
        height, blocks = b_scale.shape
        b_scale = b_scale.new_zeros(height, round_up(blocks, 4))[:, :blocks].copy_(b_scale)
    return {"cublas": lambda: torch._scaled_mm(a.data, b.data.T, a.scale, b_scale.T, out_dtype=out_dtype)}
