"""The processes of one run: joining them, and what they tell each other apart from gradients."""

import atexit
import contextlib
import functools
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from galore_fp8.errors import TrainingError
from galore_fp8.training.device import choose_device

logger = logging.getLogger(__name__)

T = TypeVar("T")

# One rank may tokenize a corpus for hours while the others wait. A dead one still closes its sockets.
_PATIENCE = timedelta(days=2)
_LEAVE_SECONDS = 20
# For NCCL's kernels. A GEMM that spares them takes 1.08 times as long, and 1.2 times for the most.
_COLLECTIVE_SMS, _MOST_COLLECTIVE_SMS = 16, 32
_NAME_THE_INTERFACE = "set GLOO_SOCKET_IFNAME to the network interface that joins the nodes"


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
        collective_sms: The SMs that a collective may hold while other kernels run.
        steps: The channel for what is said every step.
        setup: The channel for waits that may be long.
        saves: The channel of the thread that writes checkpoints.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    launched: bool = False
    collective_sms: int = 0
    steps: Channel = Channel()
    setup: Channel = Channel()
    saves: Channel = Channel()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add a tensor on `device` up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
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


def join_world(timeout_minutes: float = 30) -> World:
    """Join the ranks that the launcher started, if one did."""
    size = int(os.environ.get("WORLD_SIZE", 0))
    if size > 1 or (size == 1 and "LOCAL_RANK" in os.environ):
        return _join_launched(size, timedelta(minutes=timeout_minutes))
    return World(choose_device())


def ensure_process_group(world: World) -> None:
    """Give a process that no launcher started a group of its own."""
    if not dist.is_initialized():
        backend = "nccl" if world.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave)


@functools.cache
def _join_launched(size: int, timeout: timedelta) -> World:
    """The groups last as long as the process: they cannot be made twice at one address."""
    from accelerate.state import PartialState

    on_node, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if cards and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % cards)
    device = choose_device()
    on_cpu = device.type == "cpu"
    _check_environment(size, on_cpu)
    backend = "gloo" if on_cpu or on_node > cards else "nccl"  # NCCL refuses two ranks on one card.
    sms = _limit_nccl() if backend == "nccl" and size > 1 else 0
    try:
        state = PartialState(cpu=on_cpu, backend=backend, timeout=timeout)
        atexit.register(_leave)
        limits = (timeout, _PATIENCE, timeout) if size > 1 else ()
        groups = [dist.new_group(backend="gloo", timeout=limit) for limit in limits]
    except RuntimeError as error:
        advice = "" if on_node == size else f" (check MASTER_ADDR, or {_NAME_THE_INTERFACE})"
        raise TrainingError(f"the ranks cannot meet{advice}: {error}") from error
    if state.num_processes != size:
        raise ValueError(f"{size} processes were launched, but this one has joined {state.num_processes}")
    logger.info("ranks: %d, joined by %s", size, backend)
    if backend == "gloo" and not on_cpu:
        logger.warning("%d ranks share %d visible GPU(s), which is slower than one on each", on_node, cards)
    channels = [Channel(cast(dist.ProcessGroup, group)) for group in groups]  # every rank is a member
    return World(device, state.process_index, size, True, sms, *channels)


def _limit_nccl() -> int:
    """Bound the SMs of NCCL's kernels, unless the user has. Returns how many to leave them."""
    limit = os.environ.setdefault("NCCL_MAX_CTAS", str(_COLLECTIVE_SMS))
    if not limit.isdecimal():
        raise ValueError(f"NCCL_MAX_CTAS must be a whole number, not {limit!r}")
    return min(int(limit), _MOST_COLLECTIVE_SMS)


def _check_environment(size: int, on_cpu: bool) -> None:
    """Refuse what would otherwise end in a traceback, or in a wait until the timeout."""
    needed = ["RANK", "MASTER_ADDR", *([] if on_cpu else ["LOCAL_RANK", "MASTER_PORT"])]
    if missing := [name for name in needed if name not in os.environ]:
        raise ValueError(
            f"WORLD_SIZE={size} is set without {', '.join(missing)}: start the ranks with "
            "`make train NPROC=n`, `accelerate launch` or `torchrun`, or unset WORLD_SIZE"
        )
    # gloo tells the other ranks whatever address its own host's name resolves to.
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) < size and "GLOO_SOCKET_IFNAME" not in os.environ:
        host = socket.gethostname()
        if _is_loopback(host) and not _is_loopback(os.environ["MASTER_ADDR"]):
            raise ValueError(
                f"{host} resolves to loopback, which no other node reaches: {_NAME_THE_INTERFACE}"
            )


def _is_loopback(host: str) -> bool:
    try:
        return socket.gethostbyname(host).startswith("127.")
    except OSError:
        return False


def _leave() -> None:
    # After a failure NCCL may wait for the other ranks for ever. The alarm then ends this one, and the job.
    # The ranks of a run that has not failed come here together: they wait for the first to close its logs.
    signal.alarm(_LEAVE_SECONDS)
    if dist.is_initialized():
        dist.destroy_process_group()
    signal.alarm(0)
