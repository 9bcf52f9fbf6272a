"""The fastest settings that fit in so much memory, and what else would have to change if none do."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from galore_fp8.errors import TrainingError
from galore_fp8.kernels.dispatch import supports_fp8
from galore_fp8.models import Architecture
from galore_fp8.training.config import Config, nest
from galore_fp8.training.device import CONTEXT_GIB, GIB, choose_device
from galore_fp8.training.estimate import Sizes, peak_bytes
from galore_fp8.training.folder import has_work
from galore_fp8.training.step import prefers_graph

logger = logging.getLogger(__name__)

Settings = dict[str, Any]  # by dotted key

# They leave the global batch and the method as they are. Cohorts only move each refresh within its gap.
PLANNED_KEYS = (
    "train.micro_batch_size", "train.grad_accum", "train.batch_size", "train.reuse_weights",
    "train.cuda_graph", "model.activation_checkpointing", "model.checkpoint_span", "optim.cohorts",
)  # fmt: skip
_HEADROOM = 1.015  # Measured runs reserve up to 1% more than their estimate.
_DOUBT = 1.05  # A run that is estimated to be over by less than this is tried.
_AFTER_FAILING = 0.9  # of the estimate of a run that was out of memory
_SPANS = (1, 2, 4)
_LEAST_RANK_SHARE = 32  # of the width

# These only rank the choices. They are of the 7B on Hopper, and give its step under 23 GiB to within 3%.
_FORWARD_SHARE = 0.36  # of a step
_SPARED_SHARE = 0.19  # of a layer's forward: the last GEMM, which its own recomputation leaves out
_MICRO_BATCH_TOKENS = 150  # What a micro-batch costs whatever its size, as the time of so many tokens.
_QUANTIZING_TOKENS = 175  # Likewise, one pass over the weights.
_WITHOUT_GRAPHS = 1.1
_MORE_COHORTS = 1.05  # They take no time, but move the loss a little, so they must gain this much.


def fit_to_memory(config: Config, model: Architecture, ranks: int, resumed: bool = False) -> Config:
    """With the fastest of `PLANNED_KEYS` that `train.memory_limit_gib` holds, where the user gave none."""
    if (limit := config.train.memory_limit_gib) is None:
        return config
    running = _as_it_runs(config)
    planned, gib = fastest(running, model, ranks, limit)
    planned = dataclasses.replace(planned, precision=config.precision)
    if gib > limit * _DOUBT:
        advice = remedy(running, model, ranks, limit, resumed)
        raise ValueError(
            f"train.memory_limit_gib={limit:g} is too little: this run needs {gib:.1f} GiB; {advice}"
        )
    logger.log(
        logging.WARNING if gib > limit else logging.INFO,
        "memory: about %.1f GiB of %g, with %s",
        *(gib, limit, spell(differences(config, planned)) or "the settings as they are"),
    )
    return planned.given_by(config.given())


def _as_it_runs(config: Config) -> Config:
    """A card without FP8 kernels trains in BF16, whose activations are larger."""
    if config.precision != "fp8" or supports_fp8(choose_device()):
        return config
    return dataclasses.replace(config, precision="bf16")


def fastest(
    config: Config, model: Architecture, ranks: int, gib: float, fixed: Collection[str] | None = None
) -> tuple[Config, float]:
    """The fastest config within `gib`, or else the smallest, and its GiB.

    The keys in `fixed` stay as they are; by default, those that the user gave.
    """
    choices = _choices(config, model, ranks, config.given().keys if fixed is None else fixed)
    sizes: dict[int, Sizes] = {}  # They take long to make, and only the cohorts change them.
    tried = []
    for choice in sorted(choices, key=lambda choice: _time(choice, config, model, ranks)):
        if choice.optim.cohorts not in sizes:
            sizes[choice.optim.cohorts] = Sizes(choice, model)
        tried.append((choice, peak_bytes(sizes[choice.optim.cohorts].under(choice), ranks) / GIB))
        if _fits(tried[-1][1], gib):
            return tried[-1]
    return min(tried, key=lambda pair: pair[1])


def _fits(estimated_gib: float, gib: float) -> bool:
    return estimated_gib * _HEADROOM <= gib


def remedy(config: Config, model: Architecture, ranks: int, gib: float, resumed: bool = False) -> str:
    """For a run that no plan fits in `gib`. It names only what the plan would not choose by itself."""
    changes, chosen = least_change(config, model, ranks, gib), set(PLANNED_KEYS) - config.given().keys.keys()
    if changes is None:
        return _last_resort(config)
    if (changes.keys() - chosen) & {"train.micro_batch_size", "train.grad_accum"}:
        chosen.discard("train.batch_size")  # Without it, the global batch would shrink with them.
    named = {key: value for key, value in changes.items() if key not in chosen}
    return f"it would fit with {spell(named)}{_caveat(changes, resumed)}"


def _caveat(changes: Settings, resumed: bool) -> str:
    """Changes of method alter what a checkpoint holds."""
    if not resumed or changes.keys() <= set(PLANNED_KEYS):
        return ""
    return ", but only as a new run: to keep the weights, export them and give that as model.pretrained"


def least_change(config: Config, model: Architecture, ranks: int, gib: float) -> Settings | None:
    """The settings with which it fits in `gib`, or None. Those of the method are the mildest that do."""

    def attempt(savings: list[Settings]) -> Config | None:
        try:
            changed = _with(config, {key: value for saving in savings for key, value in saving.items()})
        except ValueError:  # One needs another that is left out.
            return None
        if changed.drowns_small_updates and not config.drowns_small_updates:
            return None
        for fixed in (config.given().keys, ()):
            planned, needed = fastest(changed, model, ranks, gib, fixed)
            if _fits(needed, gib):
                return planned
        return None

    ladder = _savings(config, model)
    for count in range(len(ladder) + 1):
        if found := attempt(ladder[:count]):
            taken = ladder[:count]
            for saving in reversed(taken[:-1]):  # The last one may make a milder one needless.
                if without := attempt(fewer := [each for each in taken if each is not saving]):
                    found, taken = without, fewer
            return differences(config, found)
    return None


@contextlib.contextmanager
def explain_out_of_memory(
    config: Config, model: Architecture, ranks: int, folder: Path | None = None
) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        config, limit = _as_it_runs(config), config.train.memory_limit_gib
        where = "" if limit is None else f" under train.memory_limit_gib={limit:g}"
        room = _AFTER_FAILING * peak_bytes(Sizes(config, model), ranks) / GIB
        if torch.cuda.is_available():
            card = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
            room = min(room, card / GIB - CONTEXT_GIB)
        changes = least_change(config, model, ranks, room := min(room, limit or room))
        advice = _last_resort(config)
        if changes:
            caveat = _caveat(changes, folder is not None and has_work(folder))
            advice = f"{spell(changes)} would fit in {room:.1f} GiB{caveat}"
        raise TrainingError(
            f"out of GPU memory{where}; {advice}. `galore-fp8 estimate` shows where the memory goes"
        ) from error


def differences(before: Config, after: Config) -> Settings:
    old = before.flat()
    return {key: value for key, value in after.flat().items() if value != old[key]}


def spell(settings: Settings) -> str:
    """As on a command line."""
    return " ".join(
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in settings.items()
    )


def _choices(config: Config, model: Architecture, ranks: int, fixed: Collection[str]) -> Iterator[Config]:
    train, optim, layers = config.train, config.optim, model.num_hidden_layers
    batches: list[Settings] = [{}]
    if "train.micro_batch_size" not in fixed and (
        train.grad_accum is None or "train.grad_accum" not in fixed
    ):
        batch = train.batch_size if train.batch_size and not train.grad_accum else train.sequences(ranks)
        others = (size for size in range(1, batch + 1) if batch % (size * ranks) == 0)
        shared = {"train.batch_size": batch, "train.grad_accum": None}
        batches = [
            {} if n == train.micro_batch_size else shared | {"train.micro_batch_size": n} for n in others
        ]
    # At most every other step refreshes, which leaves the time to capture the next cohort's graph.
    cohorts = (min(share * layers, optim.update_proj_gap // 2) for share in (1, 3))
    options: dict[str, list[Any]] = {
        "train.reuse_weights": [train.reuse_weights, not train.reuse_weights],
        "train.cuda_graph": [train.cuda_graph, False if train.cuda_graph else "auto"],
        "model.activation_checkpointing": [False, True],
        "model.checkpoint_span": list(_SPANS),
        "optim.cohorts": [optim.cohorts, *(n for n in cohorts if n > optim.cohorts and optim.projected)],
    }
    options = {key: values for key, values in options.items() if key not in fixed}
    for batching, values in itertools.product(batches or [{}], itertools.product(*options.values())):
        yield _with(config, batching | dict(zip(options, values, strict=True)))


def _time(choice: Config, asked: Config, model: Architecture, ranks: int) -> float:
    """Of a token, where 1 is that of its arithmetic alone."""
    train, span = choice.train, choice.model.checkpoint_span
    recomputed = 2 - 1 / span - _SPARED_SHARE if choice.model.activation_checkpointing else 0
    passes = 2 / train.micro_batches(ranks) if choice.reuses_weights(choice.precision) else 2 + recomputed
    overhead = (_MICRO_BATCH_TOKENS + passes * _QUANTIZING_TOKENS) / (train.micro_batch_size * train.seq_len)
    overhead *= (model.num_experts or 1) / (model.num_experts_per_tok or 1)  # Each expert sees so few tokens.
    time = 1 + _FORWARD_SHARE * recomputed + overhead
    if ranks == 1 and prefers_graph(
        _with(choice, {"train.cuda_graph": asked.train.cuda_graph or "auto"}), model.hidden_size
    ):
        time *= 1 if prefers_graph(choice, model.hidden_size) else _WITHOUT_GRAPHS
    return time * (1 if choice.optim.cohorts == asked.optim.cohorts else _MORE_COHORTS)


def _savings(config: Config, model: Architecture) -> list[Settings]:
    """The changes of method that save memory, from the mildest on."""
    optim, width, now = config.optim, model.hidden_size, config.flat()
    ladder: list[Settings] = [{"optim.moments": "8bit"}]
    if config.precision != "fp32" and config.model.dtype == "fp32":
        ladder.insert(0, {"model.dtype": "bf16"})
    rank = optim.rank_for(width)
    projected = {"optim.method": "galore", "optim.gradient": "projected", "optim.residual": False}
    if optim.refresh == "svd":  # It needs full gradients.
        projected["optim.refresh"] = "subspace"
    if not isinstance(rank, int):
        projected["optim.rank"] = rank = max(1, width // 4)
    ladder.append(projected)
    if config.precision != "fp32" and config.model.dtype != "8bit":
        ladder.append({"model.dtype": "8bit", "optim.track_drift": config.model.pretrained is not None})
    ladder.append({"optim.lean": True})
    expert_rank = optim.expert_rank if model.num_experts else None
    while (rank := rank // 2) >= max(1, width // _LEAST_RANK_SHARE):
        ladder.append({"optim.rank": rank})
        if expert_rank:  # Otherwise it follows the rank.
            ladder.append({"optim.expert_rank": (expert_rank := max(1, expert_rank // 2))})
    return [saving for saving in ladder if any(now[key] != value for key, value in saving.items())]


def _last_resort(config: Config) -> str:
    gpus = "more GPUs" if config.parallel.strategy == "fsdp" else "parallel=fsdp on several GPUs"
    return f"it takes a shorter train.seq_len, a smaller model, or {gpus}"


def _with(config: Config, settings: Settings) -> Config:
    sections = {
        name: dataclasses.replace(getattr(config, name), **keys) for name, keys in nest(settings).items()
    }
    return dataclasses.replace(config, **sections)
