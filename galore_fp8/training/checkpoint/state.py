"""Between a checkpoint's tensors and the live weights, optimizer state and random generators."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.update.moments import Moments
from galore_fp8.models import Decoder
from galore_fp8.ops.weight import Shard, Weight
from galore_fp8.optim.bases import Bases
from galore_fp8.optim.coded import DRIFT_SCALES
from galore_fp8.training.checkpoint.saved import SCALES, Checkpoint, LazyMapping, join
from galore_fp8.training.parallel import Parallel, World

# The 8-bit moments: two tensors of codes, then two with an entry for each block of a rank's codes.
_CODED = list(Moments.zeros((1,), "8bit", "cpu").tensors())


@dataclass(frozen=True)
class Share:
    """What one rank writes.

    Attributes:
        tensors: Live views: its shards, and its turn of the tensors that every rank has.
        split: For every sharded tensor, the dimension along which the ranks' pieces join.
        optimizer: The optimizer's state apart from tensors.
    """

    tensors: dict[str, Tensor]
    split: dict[str, int]
    optimizer: dict[str, Any]


def stored_tensors(weight: Weight) -> dict[str, Tensor]:
    """This rank's part of a weight, by its keys in a checkpoint."""
    if weight.coded is None:
        return {weight.name: weight.param}
    return {weight.name: weight.coded.codes, f"{weight.name}/{SCALES}": weight.coded.scales}


def capture(parallel: Parallel) -> Share:
    world, weights = parallel.world, {weight.name: weight for weight in parallel.model.weights()}
    stored = {key: tensor for weight in weights.values() for key, tensor in stored_tensors(weight).items()}
    state, meta = parallel.optimizer.export_state(parallel.model)
    tensors, split, loads = {}, {}, [0] * world.size
    for key, tensor in (stored | state).items():
        name, _, field = key.partition("/")
        if (shard := _shard_of(weights[name], field)) is not None:
            tensors[key], split[key] = tensor, 0 if field in _CODED[2:] else shard.dim
            continue
        writer = loads.index(min(loads))
        loads[writer] += tensor.nbytes
        if writer == world.rank:
            tensors[key] = tensor
    tensors |= {key: generator.get_state() for key, generator in _generators(world).items()}
    return Share(tensors, split, meta)


@torch.no_grad()
def load_weights(saved: Checkpoint, model: Decoder) -> None:
    params = dict(model.named_parameters())
    if odd := sorted(params.keys() ^ saved.weights.keys()):
        raise ValueError(f"{odd[0]} is only in {'the model' if odd[0] in params else saved.path}")
    for name, param in params.items():
        if saved.shape(name) != (shape := tuple(Weight.of(param).shape)):
            raise ValueError(
                f"{name} has shape {saved.shape(name)} in {saved.path}, but {shape} in the model"
            )
    read = _state_reader(saved, params)
    for weight in model.weights():
        if saved.is_coded(weight.name) == (weight.coded is not None):
            for key, live in stored_tensors(weight).items():
                live.copy_(read(key))
        else:
            weight.fill(saved.weights[weight.name])


@torch.no_grad()
def restore(saved: Checkpoint, parallel: Parallel) -> None:
    load_weights(saved, parallel.model)
    state = LazyMapping(saved.keys, _state_reader(saved, dict(parallel.model.named_parameters())))
    parallel.optimizer.import_state(parallel.model, state, saved.manifest["optimizer"])
    for key, generator in _generators(parallel.world).items():
        if key in state:
            generator.set_state(saved.read(key).clone())


def _shard_of(weight: Weight, field: str) -> Shard | None:
    """Every rank has a matrix's bases whole, but only those of its own experts."""
    return None if field in Bases._fields and len(weight.shape) == 2 else weight.shard


def _generators(world: World) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if world.device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[world.device.index]
    return {f"random/{world.rank}/{kind}": generator for kind, generator in generators.items()}


def _state_reader(saved: Checkpoint, params: dict[str, Any]) -> Callable[[str], Tensor]:
    @functools.lru_cache(maxsize=1)
    def coded(name: str) -> dict[str, Tensor]:
        return _coded_moments(saved, name, Weight.of(params[name]).shard).tensors()

    def read(key: str) -> Tensor:
        name, _, field = key.partition("/")
        if field in _CODED:
            return coded(name)[field]
        shard = _shard_of(Weight.of(params[name]), field)
        if field in (SCALES, DRIFT_SCALES) and shard is not None and shard.dim == 1:
            shard = dataclasses.replace(
                shard, start=shard.start // BLOCK, length=ceil_div(shard.length, BLOCK)
            )
        return saved.read(key, shard)

    return read


def _coded_moments(saved: Checkpoint, name: str, shard: Shard | None) -> Moments:
    """Blocks are cut from a rank's own shard, so under another sharding the moments are coded anew."""
    keys = [f"{name}/{field}" for field in _CODED]
    pieces = [Moments(*fields) for fields in zip(*map(saved.pieces, keys), strict=True)]
    dim, start = saved.split_dim(keys[0]), 0
    if len(pieces) == 1 and (shard is None or shard.length == shard.whole[shard.dim]):
        return pieces[0]
    for piece in pieces:
        length = piece.first.shape[dim]
        if shard is not None and (shard.dim, shard.start, shard.length) == (dim, start, length):
            return piece
        start += length
    decoded = [piece.to_float() for piece in pieces]
    first, second = (join([pair[i] for pair in decoded], dim, shard).contiguous() for i in range(2))
    moments = Moments.zeros(first.shape, "8bit", "cpu")
    moments.store(first, second)
    return moments
