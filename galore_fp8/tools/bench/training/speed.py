"""From the times of single steps to the speed of a long run."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from galore_fp8.training.device import GIB, device_name

Row = dict[str, Any]

# Quick steps go on for this long, since a card takes a while to settle at the clock its power allows.
FEWEST_SECONDS = 2.0


def speed(tokens: int, plain: Sequence[float], refreshing: Sequence[float], frequency: float) -> Row:
    """Spread the refreshes over the run. `frequency` is the share of steps that refresh."""
    plain_seconds = statistics.median(plain or refreshing)
    extra = frequency * max(0.0, statistics.median(refreshing) - plain_seconds) if refreshing else 0.0
    return {
        "tokens_per_s": tokens / (plain_seconds + extra),
        "plain_tokens_per_s": tokens / plain_seconds,
        "refresh_share": extra / (plain_seconds + extra),
        "refresh_frequency": frequency,
        "tokens_per_step": tokens,
        "plain_seconds": list(plain),
        "refresh_seconds": list(refreshing),
    }


def memory(device: torch.device) -> Row:
    on_gpu = device.type == "cuda"
    return {
        "device": device_name(device),
        "allocated_gib": torch.cuda.max_memory_allocated(device) / GIB if on_gpu else None,
        "reserved_gib": torch.cuda.max_memory_reserved(device) / GIB if on_gpu else None,
    }
