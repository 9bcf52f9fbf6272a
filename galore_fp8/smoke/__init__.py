"""Check each kernel against plain fp32 arithmetic, on the device at hand and at a model's sizes.

A new card, driver or Triton release can break a kernel without any error, and waste a whole run.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch

from galore_fp8.errors import TrainingError
from galore_fp8.kernels.dispatch import on_device, supports_fp8
from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK
from galore_fp8.models import Architecture
from galore_fp8.models.families import has_qk_norm
from galore_fp8.smoke import experts, gemms, layers, optimizer
from galore_fp8.smoke.probe import GPU_TOKENS, Inputs, Probe

_MOST_HELPERS = 6
_BYTES_FOR_EACH = 8 * 2**30  # a CUDA context, and a check at the widths of a large model


class Check(NamedTuple):
    """`family` is a key of `describe_paths`. The trainer runs those that are `essential`.

    It must find room for them beside the model, so one with a large reference has few `preflight_tokens`.
    """

    kernel: str
    family: str
    probe: Callable[[Inputs], Probe]
    essential: bool = False
    preflight_tokens: int = GPU_TOKENS


class Verdict(NamedTuple):
    """`fault` is None if the kernel is sound, and `probe` and `error` are None if it raised."""

    fault: str | None
    probe: Probe | None = None
    error: float | None = None


_BOTH = Form.ROWS | Form.COLUMNS
_row_quantizer = partial(gemms.quantizer, block=ROW_BLOCK)
_weight_quantizer = partial(gemms.quantizer, wanted=_BOTH, block=SQUARE_BLOCK)
_fp8_expert_gemms = partial(experts.products, fp8=True)
_plain_expert_gemms = partial(experts.products, fp8=False)
_FP8_CHECKS = [
    Check("quantize 1×128", "quantize", partial(_row_quantizer, wanted=Form.ROWS)),
    Check("quantize 1×128 both ways", "quantize", partial(_row_quantizer, wanted=_BOTH), True),
    Check("quantize 1×128 and 128×128", "quantize", partial(_row_quantizer, wanted=_BOTH | Form.SQUARE)),
    Check("quantize 128×128", "quantize", _weight_quantizer, True),
    Check("quantize 128×128 from fp32", "quantize", partial(_weight_quantizer, dtype=torch.float32), True),
    Check("quantize 128×128 from 8 bits", "quantize", gemms.decoder),
    Check("quantize with stripes", "quantize", gemms.widened, True),
    Check("cross-entropy in FP8", "quantize", partial(layers.cross_entropy, in_fp8=True), True),
    Check("gemm forward", "gemm", gemms.dense, True),
    Check("gemm input gradient", "gemm", partial(gemms.dense, backward=True)),
    Check("gemm weight gradient", "gemm", gemms.weight_gradient, True),
    Check("gemm, split K", "gemm", partial(gemms.weight_gradient, split=True)),
    Check("grouped gemm, offsets", "gemm", partial(gemms.grouped, contiguous=False)),
    Check("grouped gemm, contiguous", "gemm", partial(gemms.grouped, contiguous=True)),
    Check("grouped gemm, masked", "gemm", gemms.masked),
    Check("grouped weight gradient", "gemm", gemms.grouped_gradient),
    Check("experts' gemms", "gemm", _fp8_expert_gemms),
    Check("experts' gemm with swiglu", "gemm", experts.gated_product),
]
_OTHER_CHECKS = [
    Check("rms norm", "elementwise", layers.norm, True),
    Check("swiglu", "elementwise", layers.gated_activation, True, preflight_tokens=512),
    Check("rope", "elementwise", layers.rope, True, preflight_tokens=512),
    Check("qk norm", "elementwise", layers.qk_norm, preflight_tokens=512),
    Check("cross-entropy", "elementwise", layers.cross_entropy, True),
    Check("gather for experts", "elementwise", experts.gather, preflight_tokens=512),
    Check("sum over experts", "elementwise", experts.combine, preflight_tokens=512),
    Check("experts' gemms, unquantized", "elementwise", _plain_expert_gemms),
    Check("adam", "optimizer", optimizer.adam, True),
    Check("adamw, 8-bit moments", "optimizer", optimizer.adamw_in_8_bits),
    Check("8-bit moments, recoded", "optimizer", optimizer.recode),
    Check("nesterov momentum", "optimizer", optimizer.nesterov, True),
    Check("nesterov momentum, 8 bits", "optimizer", optimizer.coded_nesterov),
    Check("symmetric product", "optimizer", optimizer.symmetric, True),
    Check("row and column norms", "optimizer", optimizer.stripe_norms, True),
    Check("low-rank update", "optimizer", optimizer.update, True),
    Check("low-rank update, striped", "optimizer", optimizer.update_with_stripe, True),
    Check("full-rank update", "optimizer", optimizer.update_at_full_rank, True),
    Check("update of 8-bit weights", "optimizer", optimizer.update_in_8_bits),
    Check("residual update", "optimizer", optimizer.residual),
    Check("galore step, hybrid", "optimizer", partial(optimizer.galore_step, kernel="hybrid")),
    Check("galore step, fused", "optimizer", partial(optimizer.galore_step, kernel="fused")),
    # matmul is the optimizer's product kernel, and takes its path.
    Check("router", "optimizer", experts.router),
    Check("matmul bf16", "optimizer", partial(gemms.mixed_matmul, dtype=torch.bfloat16)),
    Check("matmul int8 × bf16", "optimizer", partial(gemms.mixed_matmul, dtype=torch.int8)),
]


def checks(fp8: bool) -> list[Check]:
    return _FP8_CHECKS + _OTHER_CHECKS if fp8 else _OTHER_CHECKS


def run_check(
    check: Check, model: Architecture, fp8: bool, device: torch.device, most_tokens: int = GPU_TOKENS
) -> Verdict:
    try:
        with on_device(device), torch.enable_grad():
            probe = check.probe(Inputs(model, fp8, device, most_tokens))
            error = probe.error()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # compiler, driver and launcher each raise their own kind
        cause = " ".join(str(failure).split())[-300:]
        return Verdict(f"raised {type(failure).__name__}: {cause}")
    fault = f"is off by {error:.2g}, where {probe.tolerance:.2g} is allowed"
    return Verdict(None if error <= probe.tolerance else fault, probe, error)


def preflight(model_config: Architecture, precision: str, device: torch.device, coded: bool = False) -> None:
    """Run the essential checks, and raise a `TrainingError` that names the first faulty kernel.

    With `coded`, those of 8-bit weights are essential too.
    """
    fp8 = precision == "fp8" and supports_fp8(device)
    needed: dict[object, bool] = {
        layers.qk_norm: has_qk_norm(model_config),
        gemms.decoder: coded,
        optimizer.update_in_8_bits: coded,
    }
    if model_config.num_experts:
        products = _fp8_expert_gemms if fp8 else _plain_expert_gemms
        needed |= dict.fromkeys((experts.router, experts.gather, experts.combine, products), True)
        needed[experts.gated_product] = fp8
    for check in checks(fp8):
        if not (check.essential or needed.get(check.probe)):
            continue
        if fault := run_check(check, model_config, fp8, device, check.preflight_tokens).fault:
            raise TrainingError(f"the {check.kernel} kernel {fault}. `galore-fp8 smoke` checks every kernel")
    if device.type == "cuda":
        torch.cuda.empty_cache()


def helpers_that_fit(device: torch.device) -> int:
    """By the cores and the GPU's free memory, of which this process keeps its own share."""
    if device.type != "cuda":
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    shares = min(cores, torch.cuda.mem_get_info(device)[0] // _BYTES_FOR_EACH)
    return max(0, min(_MOST_HELPERS, shares - 1))


@contextlib.contextmanager
def compile_ahead(model: Architecture, fp8: bool, device: torch.device, helpers: int) -> Iterator[None]:
    """Helpers compile the later checks' kernels into Triton's cache, and are ended on leaving.

    Nothing waits for them or reads their results. They are processes rather than threads, since a faulty
    kernel ruins its whole process's CUDA context.
    """
    with contextlib.ExitStack() as stack:
        if helpers:  # They leave a Ctrl-C to this process.
            pool = get_context("spawn").Pool(helpers, signal.signal, (signal.SIGINT, signal.SIG_IGN))
            later = [(check, model, fp8, device) for check in reversed(checks(fp8))]
            stack.enter_context(pool).starmap_async(_compile, later, chunksize=1)
        yield


def _compile(*arguments: Any) -> None:
    run_check(*arguments)  # Its verdict holds tensors on the GPU, and stays here.
