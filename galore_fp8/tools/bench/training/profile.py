"""Where the GPU's time goes in one step of ours, by family of kernels."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from galore_fp8.tools.bench.training.floors import floors, measure_ceilings
from galore_fp8.training.step import Stepper

_TOP = 30
# A CUDA graph hides which call launched a kernel. So the phases are told from the order of the kernels,
# and this one, which does nothing, is launched where the optimizer's begins.
_MARKER = "spin_kernel"
# The first pattern that a kernel's name matches gives its family.
_FAMILIES = {
    "attention": "sdpa|flash|fmha|attention|cudnn",
    "layer GEMMs": "gemm|nvjet|cutlass|xmma|splitk",
    "norm": "rms_norm",
    "swiglu": "swiglu",
    "rope": "rope_",
    "quantize": "quantize|widen",
    "cross-entropy": "cross_entropy",
    "other": "",
}


class Kernel(NamedTuple):
    name: str
    seconds: float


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
    kernels = [Kernel(event.name, event.time_range.elapsed_us() / 1e6) for event in events]

    ceilings = measure_ceilings(run.world.device)
    least = floors(run.config, run.model_config, ceilings)
    return summarize(kernels, step_seconds, least) | {"ceilings": ceilings._asdict()}


def summarize(kernels: Sequence[Kernel], step_seconds: float, least: dict[str, float]) -> dict[str, Any]:
    """`kernels` are a step's, in the order in which they ran. `least` has the families' floors."""
    by_family: dict[str, float] = defaultdict(float)
    by_name: dict[tuple[str, str], list[float]] = {}
    for (name, seconds), family in zip(kernels, _families([k.name for k in kernels]), strict=True):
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
