"""A check of the collectives that training uses: whether every rank gets the right result, and how fast."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.training.parallel.strategy import Wire
from galore_fp8.training.parallel.world import World

# On a GPU, about the gradients of one of a 7B's layers.
_BYTES = {"cuda": 2**27, "cpu": 2**20}
_ROUNDS = 5
_PERIOD = 251  # A prime, so that a part which lands at a wrong power of two shows.


class Collective(NamedTuple):
    """`bytes_per_s` is what the slowest rank sends, as `sent_bytes_per_step` counts it."""

    name: str
    size: int
    bytes_per_s: float
    wrong_ranks: list[int]


def check_collectives(world: World) -> list[Collective]:
    """Every rank calls it, and gets the same list."""
    wire, found = Wire(world.size), []
    for name, result, expected, call in _cases(world, wire):
        call()
        is_right = torch.equal(result, expected)  # This also waits for the device.
        world.steps.max(0)
        sent, start = wire.bytes_sent, time.perf_counter()
        for _ in range(_ROUNDS):
            call()
        result[0].item()
        verdicts = world.steps.gather((is_right, time.perf_counter() - start))
        speed = (wire.bytes_sent - sent) / max(seconds for _, seconds in verdicts)
        wrong = [rank for rank, (right, _) in enumerate(verdicts) if not right]
        found.append(Collective(name, _BYTES[world.device.type], speed, wrong))
    return found


def _cases(world: World, wire: Wire) -> Iterator[tuple[str, Tensor, Tensor, Callable[[], object]]]:
    """Each with where its result goes, and what that should be. Small whole numbers add up exactly."""
    ranks, size = range(world.size), _BYTES[world.device.type]

    def held_by(rank: int, dtype: torch.dtype = torch.float32, parts: int = 1) -> Tensor:
        count = size // dtype.itemsize // world.size * world.size // parts
        return torch.arange(count, device=world.device).add_(rank).remainder_(_PERIOD).to(dtype)

    mine, total = held_by(world.rank), torch.zeros_like(held_by(0))
    for rank in ranks:
        total += held_by(rank)
    part = torch.zeros_like(total.chunk(world.size)[0])
    yield "reduce-scatter", part, total.chunk(world.size)[world.rank], lambda: wire.reduce_scatter(part, mine)
    yield "all-reduce", mine, total, lambda: wire.all_reduce(mine)

    # FSDP gathers FP8 weights as bytes.
    pieces = [held_by(rank, torch.uint8, world.size) for rank in ranks]
    whole = torch.zeros_like(torch.cat(pieces))
    yield "all-gather", whole, torch.cat(pieces), lambda: wire.all_gather(whole, pieces[world.rank])
    basis = held_by(world.rank, torch.bfloat16)
    yield "broadcast", basis, held_by(ranks[-1], torch.bfloat16), lambda: wire.broadcast(basis, ranks[-1])
