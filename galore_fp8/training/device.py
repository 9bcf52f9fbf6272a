"""Choosing the process's device, the settings that concern it, and what is known of it."""

import logging
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from galore_fp8.kernels.dispatch import Tier, supports_fp8, tier
from galore_fp8.training.config import Config

if TYPE_CHECKING:
    from galore_fp8.training.parallel import World

logger = logging.getLogger(__name__)

GIB = 2**30
CONTEXT_GIB = 1  # what CUDA itself takes of a card
_DEVICE_FILES = Path("/dev")
# Dense BF16 TFLOP/s from the data sheets. The first entry found in a card's name counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "H800 PCIe": 756,
    "H800": 989, "H20": 148, "GB200": 2500, "B200": 2250, "A100": 312, "L40S": 362, "L40": 181, "L4": 121,
    "RTX 4090": 165, "RTX 5090": 209,
}  # fmt: skip


def choose_device() -> torch.device:
    """The current GPU; or the CPU, where the user asks for it or the machine has no NVIDIA card."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    # Unlike torch, the device files know of a card whatever the driver's age and torch's build.
    cards = torch.cuda.is_available() or torch.cuda.device_count() or any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if not cards:
        return torch.device("cpu")
    try:
        device = torch.device("cuda", torch.cuda.current_device())
    except (AssertionError, RuntimeError) as error:  # The former is from a torch built without CUDA.
        raise ValueError(
            f"this machine has an NVIDIA card that torch {torch.__version__} cannot use "
            f"(CUDA_VISIBLE_DEVICES= asks for the CPU): {error}"
        ) from error
    if tier(device) >= Tier.TRITON:
        _require_compiler()
    return device


def _require_compiler() -> None:
    """Triton builds a Python extension to launch its kernels, with the compiler that is looked for here."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(shutil.which, names), None)
    if compiler is None:
        raise ValueError("the GPU's kernels need a C compiler: install gcc or clang, or name one in CC")
    command = [compiler, "-E", "-I", sysconfig.get_path("include", "posix_prefix"), "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        package = f"python{sysconfig.get_python_version()}-dev"
        raise ValueError(f"the GPU's kernels need Python.h, which {compiler} cannot read: install {package}")


def configure_torch(config: Config) -> None:
    """Call before anything is put on a GPU."""
    if torch.cuda.is_available() and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        # A refresh allocates sizes that no other step does, which would fragment fixed segments.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if config.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(config.deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def limit_memory(device: torch.device, limit_gib: float | None) -> None:
    """Cap what torch may reserve, and measure the peak from here on."""
    if device.type != "cuda":
        return
    total = torch.cuda.get_device_properties(device).total_memory
    if limit_gib is not None:
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_gib * GIB / total), device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def usable_precision(precision: str, device: torch.device) -> str:
    if precision == "fp8" and not supports_fp8(device):
        logger.warning("%s has no FP8 kernels, so this run uses BF16", device_name(device))
        return "bf16"
    return precision


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device) -> float | None:
    name = device_name(device)
    return next((tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if card in name), None)


def peak_memory_gib(world: "World") -> float | None:
    """The most that any rank has reserved. Every rank must call."""
    if world.device.type != "cuda":
        return None
    return world.steps.max(torch.cuda.max_memory_reserved(world.device)) / GIB
