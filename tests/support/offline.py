"""Compile kernels for a GPU that is not there, through their real launchers."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from galore_fp8.kernels.dispatch import Tier, force_tier

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
PORTABLE_ARCHITECTURES = (89, 100, 120)


@contextlib.contextmanager
def compile_for(architecture, tier=None):
    """Inside, launches on CPU tensors compile for sm_<architecture> and do not run.

    Yields the list of compiled kernels. Each must fit that card's shared memory.
    """
    if tier is None:
        tier = {80: Tier.TRITON, 90: Tier.HOPPER}.get(architecture, Tier.FP8)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    kernels = []
    launch = jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture], (kernel.name, kernel.metadata.shared)
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        force_tier(tier),
    ):
        yield kernels


@contextlib.contextmanager
def launches_on(tier):
    """Inside, kernels neither compile nor run. Yields the set of their names.

    A kernel that is handed functions to run is named once more with each of them.
    """
    names = set()

    def note(self, *args, **kwargs):
        name = self.fn.__name__
        names.add(name)
        names.update(f"{name}/{arg.fn.__name__}" for arg in args if isinstance(arg, jit.JITFunction))

    with mock.patch.object(jit.JITFunction, "run", note), force_tier(tier):
        yield names


def cuobjdump(kernel, option):
    """`-res-usage` or `-sass` of a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(kernel):
    """The stack frame of a thread: what did not fit in registers."""
    return int(re.search(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage")).group(1))


def shuffles_stack_pointer(kernel):
    """ptxas 12.8's miscompilation of FP8 byte moves shows as the stack pointer, R1, read as data."""
    return bool(re.search(r"(PRMT|F2FP).*\bR1\b", cuobjdump(kernel, "-sass")))


def spills_in_main_loop(kernel):
    """Whether the innermost loop around the last tensor-core product touches local memory."""
    code = [
        (int(at, 16), text)
        for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", cuobjdump(kernel, "-sass"))
    ]
    product = max(at for at, text in code if "GMMA" in text)
    jumps = [(at, int(found[1], 16)) for at, text in code if (found := re.search(r"BRA.* 0x(\w+)", text))]
    end, start = min((at, target) for at, target in jumps if target < product < at)
    return any(re.search(r"\b(LDL|STL)", text) for at, text in code if start <= at <= end)
