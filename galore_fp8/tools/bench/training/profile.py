"""Where the GPU's time goes in one step of ours, by family of kernels, beside each family's floor."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from galore_fp8.tools.bench import BenchRow
from galore_fp8.training.estimate import Sizes
from galore_fp8.training.floors import Ceilings, floors
from galore_fp8.training.step import Stepper

_TOP = 30
# A CUDA graph hides which call launched a kernel. So the phases are told from the order of the kernels,
# and this one, which does nothing, is launched where the optimizer's begins.
_MARKER = "spin_kernel"
# The first pattern that a kernel's name matches gives its family.
_FAMILIES = {
    "attention": "sdpa|flash|fmha|attention|cudnn",
    "layer GEMMs": "gemm|nvjet|cutlass|xmma|splitk|grouped_product",
    "norm": "rms_norm",
    "swiglu": "swiglu",
    "rope": "rope_|qk_norm",
    "quantize": "quantize|widen|^decode_kernel",
    "routing": "^gather_kernel|^weigh_|^combine_kernel|^inner_dot|^_product_kernel|topk|sort|softmax",
    "cross-entropy": "cross_entropy",
    "other": "",
}
_SIDE = 8192
_CALLS = 200


def profile_step(stepper: Stepper, step: int, step_seconds: float) -> dict[str, Any]:
    """Run step number `step` under the profiler. That slows the host, so `step_seconds` is timed apart."""
    run = stepper.run
    clip = run.optimizer.clip_grad_norm_

    def marked_clip(max_norm: float | None) -> torch.Tensor:
        torch.cuda._sleep(1)
        return clip(max_norm)

    torch.cuda.synchronize()
    with (
        mock.patch.object(run.optimizer, "clip_grad_norm_", marked_clip),
        profile(activities=[ProfilerActivity.CUDA]) as profiler,
    ):
        stepper(step)
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    # torch also draws a range over `Optimizer.step` on the GPU's line.
    events = sorted((e for e in events if not e.is_user_annotation), key=lambda e: e.time_range.start)
    kernels = [(event.name, event.time_range.elapsed_us() / 1e6) for event in events]

    ceilings = measure_ceilings(run.world.device)
    least = floors(Sizes(run.config, run.model_config), ceilings)
    if run.config.data.mask_documents:  # That floor is for one document a sequence.
        del least["attention"]
    return breakdown(kernels, step_seconds, least) | {"ceilings": ceilings._asdict()}


def breakdown(kernels: list[tuple[str, float]], step_seconds: float, least: dict[str, float]) -> BenchRow:
    """`kernels` are a step's names and seconds, in the order of running. `least` has the families' floors."""
    by_family: dict[str, float] = defaultdict(float)
    by_name: dict[tuple[str, str], list[float]] = {}
    for (name, seconds), family in zip(kernels, _families([name for name, _ in kernels]), strict=True):
        by_family[family] += seconds
        by_name.setdefault((family, name), []).append(seconds)
    top = sorted(by_name.items(), key=lambda item: -sum(item[1]))[:_TOP]
    return {
        "step_seconds": step_seconds,
        "busy": sum(by_family.values()) / step_seconds,
        "launches": len(kernels),
        "families": [
            {"family": family, "seconds": seconds, "floor_seconds": least.get(family)}
            for family, seconds in sorted(by_family.items(), key=lambda item: -item[1])
        ],
        "kernels": [
            {"name": name[:300], "family": family, "launches": len(times), "seconds": sum(times)}
            for (family, name), times in top
        ],
    }


def _families(names: list[str]) -> list[str]:
    known = {
        name: next(family for family, pattern in _FAMILIES.items() if re.search(pattern, name, re.I))
        for name in set(names)
    }
    families = [known[name] for name in names]
    optimizer = next((index for index, name in enumerate(names) if _MARKER in name), len(names))
    families[optimizer:] = ["optimizer"] * (len(names) - optimizer)
    # The head's GEMMs are those between the same two norms as a cross-entropy.
    norms = [index for index, family in enumerate(families) if family == "norm"]
    for start, end in itertools.pairwise(norms):
        if "cross-entropy" in families[start:end]:
            families[start:end] = ["head GEMMs" if f == "layer GEMMs" else f for f in families[start:end]]
    return families


def measure_ceilings(device: torch.device) -> Ceilings:
    a, b = torch.randn(2, _SIDE, _SIDE, device=device, dtype=torch.bfloat16)
    copy, one = torch.empty_like(a), torch.ones((), device=device)
    bf16 = fp8 = 2 * _SIDE**3 / _seconds(lambda: torch.mm(a, b.T, out=copy))
    if torch.cuda.get_device_capability(device) >= (8, 9):
        x, y = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
        seconds = _seconds(lambda: torch._scaled_mm(x, y, one, one, out_dtype=a.dtype, use_fast_accum=True))
        fp8 = 2 * _SIDE**3 / seconds
    return Ceilings(fp8, bf16, 2 * a.nbytes / _seconds(lambda: copy.copy_(a)))


def _seconds(call: Callable[[], object]) -> float:
    """The mean of enough calls in a row for the card's power limit to bind, as it does in training."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / _CALLS
