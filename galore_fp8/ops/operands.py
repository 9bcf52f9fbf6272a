"""What GEMMs read, quantized or not: its dtype, its product, and how it is saved for backward."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import supports_fp8
from galore_fp8.kernels.fp8.forms import Forms, Operand
from galore_fp8.kernels.fp8.quantized import BLOCK, Quantized
from galore_fp8.kernels.gemm.blockwise import OUTPUT_DTYPES, run_gemm
from galore_fp8.kernels.gemm.unquantized import grouped_product


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on, else that of `x`."""
    kind = x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def check_fp8_dtypes(x: Tensor, weight: Tensor, result: torch.dtype) -> None:
    if any(dtype not in OUTPUT_DTYPES for dtype in (result, x.dtype, weight.dtype)):
        raise ValueError(f"FP8 layers take BF16, fp16 or fp32, not {x.dtype} with a {weight.dtype} weight")


@functools.cache
def fp8_or_warn(device: torch.device) -> bool:
    """Whether `device` runs FP8 GEMMs. Warns once if not."""
    if not supports_fp8(device):
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"{name} has no FP8 kernels: FP8 layers run unquantized on it", stacklevel=2)
    return supports_fp8(device)


def product(
    a: Operand, b: Operand, dtype: torch.dtype, out: Tensor | None = None, groups: Tensor | None = None
) -> Tensor:
    """`a @ b.T`, for operands that are both quantized or both not.

    `groups` are the offsets of a `Route`. They give each matrix of a stack `b` its rows of `a`. If `b` is
    no stack they divide the sum, and the result is one.
    """
    if out is None:
        stack = (len(groups) - 1,) if groups is not None and len(b.shape) == 2 else ()
        out = torch.empty(*stack, a.shape[0], b.shape[-2], dtype=dtype, device=a.data.device)
    _multiply(a, b, out, groups, accumulate=False)
    return out


def add_product(total: Tensor, a: Operand, b: Operand, groups: Tensor | None = None) -> None:
    _multiply(a, b, total, groups, accumulate=True)


def _multiply(a: Operand, b: Operand, out: Tensor, groups: Tensor | None, accumulate: bool) -> None:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        if groups is None:
            run_gemm("dense", a, b, out, accumulate=accumulate)
        elif out.dim() == 3:
            run_gemm("depth", a, b, out, bounds=groups // BLOCK, accumulate=accumulate)
        else:
            run_gemm("offsets", a, b, out, bounds=groups, zero_rest=True, group_rows=len(out) // b.shape[0])
        return
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    if groups is not None:
        grouped_product(a, b, groups, out, accumulate)
        return
    if not (out.is_cuda or out.is_meta) and a.itemsize == 2:
        a, b = a.float(), b.float()  # the same sums, and ten times as fast on most CPUs
    if out.dtype == a.dtype:
        out.addmm_(a, b.T, beta=int(accumulate))
        return
    with torch.autocast(out.device.type, enabled=False):
        result = a @ b.T
    if accumulate:
        out.add_(result)
    else:
        out.copy_(result)


def save(ctx: Any, *operands: Operand | None) -> None:
    """`save_for_backward`, so that activation checkpointing sees quantized operands too."""
    ctx.blocks = [x.block if isinstance(x, Quantized) else None for x in operands]
    pairs = [(x.data, x.scale) if isinstance(x, Quantized) else (x, None) for x in operands]
    ctx.save_for_backward(*(tensor for pair in pairs for tensor in pair))


def restore(ctx: Any) -> list[Any]:
    tensors = ctx.saved_tensors
    triples = zip(tensors[::2], tensors[1::2], ctx.blocks, strict=True)
    return [data if block is None else Quantized(data, scale, block) for data, scale, block in triples]


class Underflow:
    """A diagnostic: how many activations and gradients are too small for their block's scale."""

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
