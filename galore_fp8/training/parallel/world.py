"""The processes of one run: joining them, and what they tell each other apart from gradients."""

import atexit
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# One rank may tokenize a corpus for hours while the others wait. A dead one still closes its sockets.
_PATIENCE = timedelta(days=2)
_LEAVE_SECONDS = 20


@dataclass(frozen=True)
class Channel:
    """Messages between the ranks' CPUs, which never wait for a GPU. Only one thread may use a channel."""

    group: dist.ProcessGroup | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def max(self, value: int) -> int:
        if self.group is None:
            return value
        tensor = torch.tensor(value, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return int(tensor)

    def on_all(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result of `function`. A ValueError or OSError on any rank is raised on all."""
        if self.group is None:
            return [function()]
        outcome: tuple[Any, Exception | None]
        try:
            outcome = function(), None
        except (ValueError, OSError) as error:
            outcome = None, error
        outcomes: list[Any] = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]


@dataclass(frozen=True)
class World:
    """This process among the ranks. Every rank must make the same calls in the same order.

    Attributes:
        launched: A launcher started this process, so there is a process group, if only of one.
        steps: The channel for what is said every step.
        setup: The channel for waits that may be long.
        saves: The channel of the thread that writes checkpoints.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    launched: bool = False
    steps: Channel = Channel()
    setup: Channel = Channel()
    saves: Channel = Channel()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def mean(self, tensor: Tensor) -> Tensor:
        """Average a tensor on `device` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor.div_(self.size)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def from_main(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 only. Its result, ValueError or OSError reaches every rank."""
        call: Callable[[], Any] = function if self.is_main else lambda: None
        return self.setup.on_all(call)[0]

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block before the others, so that they find its caches filled."""
        if not self.is_main:
            self.setup.max(0)
        try:
            yield
        finally:
            if self.is_main:
                self.setup.max(0)


def join_world(device: str = "auto", timeout_minutes: float = 30) -> World:
    """Join the ranks that the launcher started, if one did. `device` is "auto", "cpu" or "cuda"."""
    if device == "auto":
        wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        device = "cuda" if torch.cuda.is_available() and not wants_cpu else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("a GPU was asked for, but torch finds none")
    if "LOCAL_RANK" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return _join_launched(device, timedelta(minutes=timeout_minutes))
    return World(
        torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
    )


def ensure_process_group(world: World) -> None:
    """Give a process that no launcher started a group of its own."""
    if not dist.is_initialized():
        backend = "nccl" if world.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)


@functools.cache
def _join_launched(device: str, timeout: timedelta) -> World:
    """The groups last as long as the process: they cannot be made twice at one address."""
    from accelerate.state import PartialState

    # NCCL refuses two ranks on one card.
    own_cards = device == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    state = PartialState(cpu=device == "cpu", backend="nccl" if own_cards else "gloo", timeout=timeout)
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if state.num_processes != launched:
        raise ValueError(f"{launched} processes were launched, but this one has joined {state.num_processes}")
    atexit.register(_leave)
    limits = (timeout, _PATIENCE, timeout) if launched > 1 else ()
    groups = [dist.new_group(backend="gloo", timeout=limit) for limit in limits]
    channels = [Channel(cast(dist.ProcessGroup, group)) for group in groups]  # every rank is a member
    # accelerate's CPU is cpu:0, which equals no tensor's device.
    place = torch.device("cpu") if device == "cpu" else state.device
    return World(place, state.process_index, launched, True, *channels)


def _leave() -> None:
    # After a failure NCCL may wait for the other ranks for ever. The alarm then ends this one, and the job.
    signal.alarm(_LEAVE_SECONDS)
    if dist.is_initialized():
        dist.destroy_process_group()
    signal.alarm(0)
