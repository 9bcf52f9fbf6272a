"""A step on several GPUs, predicted from the floors of its kernels and the bytes that it sends."""

import dataclasses
import math
from typing import NamedTuple

from galore_fp8.kernels.language import ceil_div, round_up
from galore_fp8.ops.weight import Role, Weight
from galore_fp8.optim.galore import MatrixBucket
from galore_fp8.optim.rules.orthogonal import runs_of_rounds
from galore_fp8.training.estimate import Sizes
from galore_fp8.training.floors import Ceilings, floors
from galore_fp8.training.parallel.fsdp import UNCUT, cut_dim, may_travel_in_fp8

# From the profile of the 7B in docs/benchmarks.md.
_H200 = Ceilings(1298e12, 702e12, 4.01e12)
_STEP_OVER_FLOORS = 1.23
_LAYERS_KEPT = 2  # by FSDP, at each turn between forward and backward


class Prediction(NamedTuple):
    """The seconds of a step lie between `quickest`, if sending and working overlap fully, and `slowest`."""

    tokens: int
    sent_bytes: float
    quickest: float
    slowest: float


def predict(sizes: Sizes, ranks: int, bytes_per_s: float) -> Prediction:
    """A `train.batch_size` that the ranks do not divide is rounded up."""
    train = sizes.config.train
    micro_batches = train.grad_accum or ceil_div(train.batch_size or 1, train.micro_batch_size * ranks)
    train = dataclasses.replace(train, grad_accum=micro_batches, batch_size=None)
    sizes = sizes.under(dataclasses.replace(sizes.config, train=train))
    working = _STEP_OVER_FLOORS * sum(floors(sizes, _H200, ranks).values())
    sent = sent_bytes(sizes, ranks)
    sending = sent / bytes_per_s
    return Prediction(train.sequences(ranks) * train.seq_len, sent, max(working, sending), working + sending)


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
    return count * len(runs_of_rounds(rank)) * (4 + itemsize) * rank**2


def _gathered(sizes: Sizes, weight: Weight, ranks: int) -> float:
    if not weight.role.is_matrix:
        return weight.nbytes
    config, layers = sizes.config, sizes.model.num_hidden_layers
    kept = min(_LAYERS_KEPT, layers)
    passes = (kept + 2 * config.train.micro_batches(ranks) * (layers - kept)) / layers
    in_fp8 = sizes.operand == 1 and may_travel_in_fp8(weight, cut_dim(weight, config.optim.cut_by), ranks)
    return passes * (weight.shape.numel() if in_fp8 else weight.nbytes)
