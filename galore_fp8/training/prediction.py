"""A step on several GPUs, predicted from the floors of its kernels and the bytes that it sends."""

import dataclasses
import math
from typing import NamedTuple

from galore_fp8.kernels.language import round_up
from galore_fp8.models import Architecture
from galore_fp8.ops.weight import Role, Weight
from galore_fp8.optim.galore import MatrixBucket
from galore_fp8.optim.rules import RULES
from galore_fp8.training.config import Config
from galore_fp8.training.estimate import Sizes, peak_bytes
from galore_fp8.training.floors import Ceilings, floors
from galore_fp8.training.parallel.fsdp import UNCUT, WHOLE_LAYERS, cut_dim, may_travel_in_fp8
from galore_fp8.training.plan import fastest

_H200 = Ceilings(1299e12, 698e12, 3.97e12)  # from the profile in docs/benchmarks.md
_STEP_OVER_FLOORS = 1.23  # between the 7B's 1.18 and the 1B's 1.27


class Prediction(NamedTuple):
    """The seconds of a step lie between `quickest`, if sending and working overlap fully, and `slowest`."""

    tokens: int
    peak_bytes: int
    sent_bytes: float
    quickest: float
    slowest: float


def predict(config: Config, model: Architecture, ranks: int, bytes_per_s: float) -> Prediction:
    sizes = Sizes(_on_ranks(config, model, ranks), model)
    working = _STEP_OVER_FLOORS * sum(floors(sizes, _H200, ranks).values())
    sent, tokens = sent_bytes(sizes, ranks), sizes.config.train.sequences(ranks) * config.train.seq_len
    sending = sent / bytes_per_s
    return Prediction(tokens, peak_bytes(sizes, ranks), sent, max(working, sending), working + sending)


def _on_ranks(config: Config, model: Architecture, ranks: int) -> Config:
    """As a memory limit plans it there. A `train.batch_size` that the ranks do not divide is rounded up."""
    train, given, limit = config.train, config.given().keys, config.train.memory_limit_gib
    if train.batch_size and not train.grad_accum:
        is_fixed = limit is None or "train.micro_batch_size" in given
        batch = round_up(train.batch_size, ranks * (train.micro_batch_size if is_fixed else 1))
        config = dataclasses.replace(config, train=dataclasses.replace(train, batch_size=batch))
    return config if limit is None else fastest(config, model, ranks, limit, given)[0]


def sent_bytes(sizes: Sizes, ranks: int, orthogonal_bytes: int = 2) -> float:
    """By each rank in an average step, as `Wire` counts them. `orthogonal_bytes` is of `working_dtype`."""
    buckets = sizes.optimizer.matrix_buckets
    bucket_of = {slot.weight: bucket for bucket in buckets for slot in bucket.slots}
    total = sum(_gradients(sizes, weight, bucket_of.get(weight), ranks) for weight in sizes.weights)
    total += sum(_bases(sizes, bucket, ranks) for bucket in buckets)
    if sizes.config.optim.orthogonalises:
        total += sum(_newton_schulz(sizes, bucket, ranks, orthogonal_bytes) for bucket in buckets)
    if sizes.sharded:
        total += sum(_gathered(sizes, weight, ranks) for weight in sizes.weights if weight.role not in UNCUT)
    return total * (ranks - 1) / ranks


def _gradients(sizes: Sizes, weight: Weight, bucket: MatrixBucket | None, ranks: int) -> float:
    """An all-reduce sends its tensor twice, and a scatter once."""
    optim, micro_batches = sizes.config.optim, sizes.config.train.micro_batches(ranks)
    elements: float = weight.shape.numel()
    if bucket is not None and optim.projected:
        projected = math.prod(weight.shape[:-2]) * math.prod(bucket.projection.grad_shape)
        elements = projected + (elements - projected) / optim.update_proj_gap
    if sizes.sharded and weight.role not in UNCUT:
        return micro_batches * sizes.weight * elements
    return 2 * sizes.weight * elements * (micro_batches if bucket and optim.gradient == "momentum" else 1)


def _bases(sizes: Sizes, bucket: MatrixBucket, ranks: int) -> float:
    projection, config = bucket.projection, sizes.config
    if not projection.basis_elements:
        return 0
    bases, gap = sizes.weight * bucket.count * projection.basis_elements, config.optim.update_proj_gap
    if bucket.slots[0].weight.role is Role.EXPERTS:  # Under FSDP they are gathered for each pass.
        return bases * config.train.micro_batches(ranks) if sizes.sharded else 2 * bases / gap
    joined = sizes.sharded * sizes.weight * bucket.count * projection.rows * projection.columns
    return (bases * projection.rank / projection.width + joined) / gap


def _newton_schulz(sizes: Sizes, bucket: MatrixBucket, ranks: int, itemsize: int) -> int:
    """The ranks divide a bucket's matrices, which are padded to a multiple of them."""
    shape, count = bucket.projection.moment_shape, round_up(bucket.count, ranks)
    if not sizes.sharded:
        return count * itemsize * math.prod(shape) if bucket.projection.side == "none" else 0
    if bucket.slots[0].weight.role is Role.EXPERTS:
        return 0
    rank = min(shape)
    return count * len(RULES[sizes.config.optim.rule].runs) * (4 + itemsize) * rank**2


def _gathered(sizes: Sizes, weight: Weight, ranks: int) -> float:
    if not weight.role.is_matrix:
        return weight.nbytes
    config, layers = sizes.config, sizes.model.num_hidden_layers
    kept = min(WHOLE_LAYERS, layers)  # at each turn between forward and backward
    # Recomputing a span's inputs takes about one more pass.
    has_spans = config.model.activation_checkpointing and config.model.checkpoint_span > 1
    passes = (kept + config.train.micro_batches(ranks) * (2 * (layers - kept) + has_spans * layers)) / layers
    in_fp8 = sizes.operand == 1 and may_travel_in_fp8(weight, cut_dim(weight, config.optim.cut_by), ranks)
    return passes * (weight.shape.numel() if in_fp8 else weight.nbytes)
