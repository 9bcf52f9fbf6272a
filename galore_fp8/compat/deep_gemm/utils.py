"""The casts, the error measure and the timer that DeepGEMM's tests and their descendants use."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, profiler

from galore_fp8.kernels.fp8.quantized import BLOCK, E4M3, E4M3_MAX

__all__ = ["bench_kineto", "calc_diff", "per_block_cast_to_fp8", "per_token_cast_to_fp8"]

SMALLEST_AMAX = 1e-4
_KERNEL_NAMES = {"fp8_wgrad_gemm": "fp8_gemm"}  # one kernel of ours does both jobs
_SPLIT_K_SUM = "fp8_gemm_sum_shares"


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values [M, K] and scales [M, ⌈K / 128⌉]. `quantize` is faster, and has no floor under amax."""
    return _cast(x, 1)


def per_block_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values [N, K] and scales [⌈N / 128⌉, ⌈K / 128⌉]."""
    return _cast(x, BLOCK)


def _cast(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    if x.dim() != 2:
        raise ValueError(f"x must be a matrix, not {list(x.shape)}")
    height, width = x.shape
    padded = F.pad(x.float(), (0, -width % BLOCK, 0, -height % block_rows))
    tiles = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // BLOCK, BLOCK)
    amax = tiles.abs().amax((1, 3), keepdim=True).clamp(min=SMALLEST_AMAX)
    values = (tiles * (E4M3_MAX / amax)).reshape(padded.shape)[:height, :width]
    return values.to(E4M3).contiguous(), (amax / E4M3_MAX).squeeze((1, 3)).contiguous()


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """1 − 2Σxy / Σ(x² + y²) in fp64; 0 if both are all zeros."""
    x, y = x.double(), y.double()
    energy = (x.square() + y.square()).sum()
    return torch.where(energy == 0, 0.0, 1 - 2 * (x * y).sum() / energy)


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
) -> float | tuple[float, ...]:
    """The mean GPU seconds of a launch by `fn` whose name contains `kernel_names`; a tuple for a tuple.

    With no GPU there are no kernels, and it is the time of a whole call. `suppress_kineto_output` and
    `with_multiple_kernels` change nothing: this prints nothing, and several kernels may always match.
    """
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    fn()
    if torch.cuda.is_available():
        kernels = _profile(fn, num_tests, flush_l2, trace_path)
        seconds = tuple(_launch_seconds(kernels, _KERNEL_NAMES.get(name, name)) for name in names)
    else:
        seconds = (timeit.timeit(fn, number=num_tests) / num_tests,) * len(names)
    return seconds[0] if isinstance(kernel_names, str) else seconds


def _profile(fn: Callable[[], object], calls: int, flush_l2: bool, trace_path: str | None) -> list[Any]:
    filler_bytes = 4 * torch.cuda.get_device_properties(None).L2_cache_size if flush_l2 else 0
    filler = torch.empty(filler_bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(calls):
            filler.zero_()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profile.export_chrome_trace(trace_path)
    return [event for event in profile.key_averages() if event.device_time_total > 0]


def _launch_seconds(kernels: list[Any], name: str) -> float:
    matching = [kernel for kernel in kernels if name in kernel.key]
    if not matching:
        raise ValueError(f"no kernel named like {name!r} ran, only {[kernel.key[:60] for kernel in kernels]}")
    # A GEMM that splits K ends with a sum, which belongs to its time and is no launch of its own.
    launches = sum(kernel.count for kernel in matching if kernel.key != _SPLIT_K_SUM) or matching[0].count
    return sum(kernel.device_time_total for kernel in matching) / launches / 1e6
