"""The dtype that an op computes in, and whether its device can do FP8."""

import functools
import warnings

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import supports_fp8


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on, else that of `x`."""
    kind = x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


@functools.cache
def fp8_or_warn(device: torch.device) -> bool:
    """Whether `device` runs FP8 GEMMs. Warns once if not."""
    if not supports_fp8(device):
        name = torch.cuda.get_device_name(device)
        warnings.warn(f"{name} has no FP8 kernels: FP8 layers run unquantized on it", stacklevel=2)
    return supports_fp8(device)
