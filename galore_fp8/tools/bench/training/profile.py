"""Where the GPU's time goes in one step of ours, by family of kernels, and the least that each could take.

That floor is the family's arithmetic or traffic over a measured ceiling.
"""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from galore_fp8.models import Architecture
from galore_fp8.optim.projection import Projection
from galore_fp8.tools.bench import BenchRow
from galore_fp8.training.config import Config
from galore_fp8.training.estimate import Sizes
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
    "quantize": "quantize|widen",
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
    least = floors(run.config, run.model_config, ceilings)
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


class Ceilings(NamedTuple):
    """cuBLAS on 8192³, in FP8 with one scale a tensor and fast accumulation; and a copy on the device."""

    fp8_flops: float
    bf16_flops: float
    bytes_per_s: float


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


def floors(config: Config, model: Architecture, ceilings: Ceilings) -> dict[str, float]:
    """Seconds of one plain step on one GPU.

    Traffic counts each input read once and each output written once, in one layout and without scales.
    """
    sizes, train = Sizes(config, model), config.train
    tokens, layers = train.sequences(1) * train.seq_len, model.num_hidden_layers
    forwards = 3 - 1 / config.model.checkpoint_span if config.model.activation_checkpointing else 1
    fp8, operand, stream = config.precision == "fp8", sizes.operand, sizes.weight
    width, inner, queries, keys = model.hidden_size, model.intermediate_size, sizes.queries, sizes.keys
    top_k = model.num_experts_per_tok or 0
    inner = top_k * (model.moe_intermediate_size or 0) or inner
    matrices = [each for gemm in sizes.gemms for each in gemm] + top_k * sizes.experts  # that a token meets
    ranks = [each.width if config.optim.projected and each.basis_elements else 0 for each in matrices]

    # These are for one token in one layer.
    gemms = 2 * (forwards + 1) * sum(each.rows * each.columns for each in matrices) + 2 * sum(
        rank * (each.rows + each.columns) if rank else each.rows * each.columns
        for rank, each in zip(ranks, matrices, strict=True)
    )
    attention = (2 * forwards + 5) * queries * train.seq_len  # causal, with the scores formed again
    traffic = {
        "norm": 2 * width * (forwards * (2 * stream + 2 + operand) + 3 * stream + 2),
        "swiglu": inner * (forwards * (4 + operand + 2 * fp8) + 2 + 5 * operand),
        "rope": forwards * 4 * (queries + keys) + (2 + operand) * (queries + 2 * keys),
        "quantize": fp8 * (3 * (forwards * queries + sum(ranks)) + (stream + 1) * width),
    }
    least = {family: tokens * layers * size / ceilings.bytes_per_s for family, size in traffic.items()}
    copies = 2 + stream if train.reuse_weights else (forwards + 1) * train.micro_batches(1) * (1 + stream)
    stored = sum(each.rows * each.columns for each in _layer(sizes))
    least["quantize"] += fp8 * layers * stored * copies / ceilings.bytes_per_s
    return least | {
        "layer GEMMs": tokens * layers * gemms / (ceilings.fp8_flops if fp8 else ceilings.bf16_flops),
        "attention": tokens * layers * attention / ceilings.bf16_flops,
        "head GEMMs": tokens * 6 * width * model.vocab_size / ceilings.bf16_flops,
        "cross-entropy": tokens * 4 * model.vocab_size / ceilings.bytes_per_s,
        "optimizer": _optimizer_floor(sizes, ceilings),
    }


def _layer(sizes: Sizes) -> list[Projection]:
    return [each for gemm in sizes.gemms for each in gemm] + (sizes.model.num_experts or 0) * sizes.experts


def _optimizer_floor(sizes: Sizes, ceilings: Ceilings) -> float:
    """Weights and moments are read and written. Gradients are read for their norm, applied and zeroed."""
    held, optim = sizes.held, sizes.config.optim
    traffic = 2 * held["weights"] + 2 * held["moments"] + 3 * held["gradients"] + held["bases"]
    low_rank = [each for each in _layer(sizes) if each.basis_elements]
    layer = sum(2 * each.rows * each.columns * each.width for each in low_rank)
    flops = (1 if optim.projected else 2) * sizes.model.num_hidden_layers * layer
    return max(traffic / ceilings.bytes_per_s, flops / ceilings.bf16_flops)
