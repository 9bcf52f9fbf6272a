"""a @ b.T for operands that are both quantized or both not."""

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.forms import Operand
from galore_fp8.kernels.fp8.quantized import Quantized
from galore_fp8.kernels.gemm.blockwise import run_gemm


def product(a: Operand, b: Operand, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = torch.empty(a.shape[0], b.shape[0], dtype=dtype, device=a.data.device)
    _multiply(a, b, out, accumulate=False)
    return out


def add_product(total: Tensor, a: Operand, b: Operand) -> None:
    _multiply(a, b, total, accumulate=True)


def _multiply(a: Operand, b: Operand, out: Tensor, accumulate: bool) -> None:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        run_gemm("dense", a, b, out, accumulate=accumulate)
        return
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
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
