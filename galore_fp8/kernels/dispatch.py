"""What each device can run: the Hopper kernels, the portable kernels or the references."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from galore_fp8.kernels.language import HAS_TRITON

P = ParamSpec("P")
T = TypeVar("T")


class Tier(enum.IntEnum):
    """What a device can run. Each tier can also run everything below it."""

    REFERENCE = 0  # plain torch
    TRITON = 1  # portable Triton kernels that need no FP8
    FP8 = 2  # portable Triton kernels with FP8
    HOPPER = 3  # Gluon kernels with TMA and wgmma


_forced: Tier | None = None
_spared = 0


def tier(device: torch.device) -> Tier:
    return _native_tier(device) if _forced is None else _forced


@contextlib.contextmanager
def force_tier(forced: Tier) -> Iterator[None]:
    """Send every op down one path, to compare it with another. Holds for all threads, backward's too."""
    global _forced
    previous, _forced = _forced, forced
    try:
        yield
    finally:
        _forced = previous


@functools.cache
def _native_tier(device: torch.device) -> Tier:
    if device.type != "cuda" or not HAS_TRITON:
        return Tier.REFERENCE
    capability = torch.cuda.get_device_capability(device)
    if capability == (9, 0):
        return Tier.HOPPER
    if capability >= (8, 9):
        return Tier.FP8
    return Tier.TRITON if capability >= (8, 0) else Tier.REFERENCE


def supports_fp8(device: torch.device) -> bool:
    """False on a GPU without FP8 kernels. The CPU emulates FP8, since there it serves to test."""
    return device.type != "cuda" or _native_tier(device) >= Tier.FP8


def describe_paths(device: torch.device) -> dict[str, str]:
    """The path that each family of ops takes on `device`, for a run's log."""
    level = tier(device)
    fp8 = "triton" if level >= Tier.FP8 else "reference"
    plain = "triton" if level >= Tier.TRITON else "reference"
    gemm = "hopper" if level == Tier.HOPPER else fp8
    return {"gemm": gemm, "quantize": fp8, "elementwise": plain, "optimizer": plain}


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The number of SMs; an H100's where kernels are only compiled or interpreted."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def free_multiprocessors(device: torch.device) -> int:
    """The SMs that a persistent kernel may count on."""
    return max(1, multiprocessors(device) - _spared)


@contextlib.contextmanager
def sparing_multiprocessors(count: int) -> Iterator[None]:
    """Leave SMs to another stream's kernels. Holds for all threads, backward's too.

    A persistent kernel's programs have fixed shares, so it takes twice as long if one must wait for its SM.
    """
    global _spared
    previous, _spared = _spared, count
    try:
        yield
    finally:
        _spared = previous


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU, whichever one holds the tensors: make it theirs."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def opaque(
    name: str, *, mutates: tuple[str, ...] = (), fake: Callable[..., Any] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a launcher one node of a `torch.compile` graph, and run it on its first argument's device.

    Eager calls skip the dispatcher, which costs as much as a launch. A launcher that returns tensors
    needs `fake`, which takes the same arguments and only allocates them.
    """

    def decorate(launcher: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(launcher)
        def run(*args: Any, **kwargs: Any) -> Any:
            with on_device(args[0].device):
                return launcher(*args, **kwargs)

        schema = torch.library.infer_schema(launcher, mutates_args=mutates)
        operator = torch.library.custom_op(f"galore_fp8::{name}", run, mutates_args=mutates, schema=schema)
        if fake is not None:
            operator.register_fake(fake)

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return operator(*args, **kwargs) if torch.compiler.is_compiling() else run(*args, **kwargs)

        call.__doc__ = launcher.__doc__
        return call

    return decorate
