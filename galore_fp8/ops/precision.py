"""The dtype that an op computes in, and whether its device can do FP8."""

import functools
import warnings

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import supports_fp8
from galore_fp8.kernels.gemm.blockwise import OUTPUT_DTYPES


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
