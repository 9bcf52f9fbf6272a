"""Fully sharded data parallelism: every rank keeps a part of each matrix, and of its optimizer state.

A `Weight` gathers itself when a GEMM asks for it, and scatters each gradient that it is handed. torch's
FSDP2 does not fit: it cuts columns only evenly, and scatters only what it finds in `.grad`, where R never is.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import sparing_multiprocessors
from galore_fp8.kernels.fp8.coded import CodedMatrix
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, E4M3, SQUARE_BLOCK
from galore_fp8.kernels.language import ceil_div
from galore_fp8.models import Decoder
from galore_fp8.ops.weight import Role, Shard, Stored, Weight
from galore_fp8.optim.projection import side_of
from galore_fp8.training.parallel.ddp import DataParallel
from galore_fp8.training.parallel.world import World, ensure_process_group

logger = logging.getLogger(__name__)

# Gradients on their way. Each holds a whole matrix's memory, and hides behind the GEMMs that follow it.
IN_FLIGHT = 3
WHOLE_LAYERS = 2  # `reach` keeps the one in use and the next
UNCUT = (Role.OTHER, Role.ROUTER)


def cut_dim(weight: Weight, proj_type: str | None) -> int:
    return int(
        weight.role is Role.MATRIX and proj_type is not None and side_of(weight.shape, proj_type) == "left"
    )


def may_travel_in_fp8(weight: Weight, dim: int, ranks: int) -> bool:
    """Whether it is a matrix whose shards are whole blocks, and that is not in 8 bits already."""
    if weight.role is not Role.MATRIX or weight.coded:
        return False
    return weight.shape[dim] % (BLOCK * ranks) == weight.shape[1 - dim] % BLOCK == 0


class FullySharded(DataParallel):
    """Two layers are whole at a time: the one in use, and the next in the direction of travel.

    Norms, biases and routers are too small to cut, so every rank has them, as under `DataParallel`. A stack
    of experts is cut between them.

    Args:
        proj_type: The optimizer's, or None if it does not care how the matrices are cut.
    """

    def __init__(self, world: World, model: Decoder, *, fp8: bool, proj_type: str | None) -> None:
        # Copies of every gathered weight would undo the sharding.
        super().__init__(world, model, reuse_weights=False)
        if proj_type == "full":
            raise ValueError(
                "parallel=fsdp cuts a matrix along the side that is not projected, and optim.proj_type=full "
                "leaves none; use another proj_type, or parallel=ddp"
            )
        layer_of = {
            id(param): i for i, layer in enumerate(model.model.layers) for param in layer.parameters()
        }
        self._parts: dict[int | None, list[_RankShard]] = {}
        for weight in model.weights():
            if weight.role not in UNCUT:
                layer = layer_of.get(id(weight.param))
                weight.shard = part = self._cut(weight, cut_dim(weight, proj_type), layer, fp8)
                self._parts.setdefault(layer, []).append(part)
        self._layer: int | None = None
        self._scattering: deque[tuple[Any, Tensor, Tensor, Tensor]] = deque()
        ensure_process_group(world)
        if fp8 and not any(weight.coded for weight in model.weights()):
            coded = [
                part.in_fp8 for layer, parts in self._parts.items() if layer is not None for part in parts
            ]
            logger.info(
                "FSDP gathers %d of %d matrices as FP8: those whose shards are whole 128×128 blocks",
                sum(coded),
                len(coded),
            )

    def _cut(self, weight: Weight, dim: int, layer: int | None, fp8: bool) -> "_RankShard":
        size, ranks, rank = weight.shape[dim], self.world.size, self.world.rank
        unit = BLOCK if weight.coded and dim == 1 else 1  # Columns that share a scale stay together.
        units = ceil_div(size, unit)
        if units < ranks:
            whole_blocks = f", which in 8 bits is cut every {BLOCK}" if unit > 1 else ""
            lines = "experts" if weight.role is Role.EXPERTS else ("rows", "columns")[dim]
            raise ValueError(
                f"parallel=fsdp would leave a rank none of the {size} {lines} of "
                f"{weight.name}{whole_blocks}; use fewer ranks than {ranks}, or parallel=ddp"
            )
        lengths = [unit * (units // ranks + (each < units % ranks)) for each in range(ranks)]
        lengths[-1] -= units * unit - size
        in_fp8 = fp8 and may_travel_in_fp8(weight, dim, ranks)
        place = (weight.shape, dim, sum(lengths[:rank]), lengths[rank])
        return _RankShard(*place, self, weight, lengths, layer, in_fp8)

    @contextlib.contextmanager
    def _weights_at_rest(self) -> Iterator[None]:
        """The model may run only in here. The embedding and the head stay whole throughout."""
        parts = [part for parts in self._parts.values() for part in parts]
        self._quantize([part for part in parts if part.in_fp8])
        for part in self._parts[None]:
            part.request()
        try:
            with sparing_multiprocessors(self.world.collective_sms):
                yield
            self.receive_gradients(0)
        finally:
            self._layer = None
            self._scattering.clear()
            for part in parts:
                part.release()
                part.codes = part.scales = None

    def reach(self, layer: int | None) -> None:
        """Say that `layer` is in use. Every rank reaches the layers in the same order."""
        if layer is None or layer == self._layer:
            return
        direction = -1 if self._layer == layer + 1 else 1
        ahead = layer + direction if layer + direction in self._parts else layer - direction
        self._layer = layer
        for index in self._parts.keys() - {None, layer, ahead}:
            for part in self._parts[index]:
                part.release()
        for part in self._parts[layer] + self._parts.get(ahead, []):
            part.request()

    def send_gradient(self, outgoing: Tensor, total: Tensor) -> None:
        """`outgoing` has a padded part for each rank. The sum of this rank's is for `total`."""
        self.receive_gradients(IN_FLIGHT - 1)
        received = torch.empty_like(outgoing[0])
        work = self.wire.reduce_scatter(received, outgoing.flatten(0, 1), async_op=True)
        self._scattering.append((work, outgoing, received, total))

    @torch.no_grad()
    def receive_gradients(self, leaving: int) -> None:
        while len(self._scattering) > leaving:
            work, _, received, total = self._scattering.popleft()
            work.wait()
            total += received[: total.shape[0], : total.shape[1]]

    @torch.no_grad()
    def _quantize(self, parts: "list[_RankShard]") -> None:
        """A shard of whole blocks has the codes and scales of the whole weight. The scales go at once."""
        if not parts:
            return
        coded = [quantize(part.weight.param, SQUARE_BLOCK) for part in parts]
        mine = torch.cat([each.scale.flatten() for each in coded])
        everyone = mine.new_empty(self.wire.ranks, len(mine))
        self.wire.all_gather(everyone.view(-1), mine)
        scales = everyone.split([each.scale.numel() for each in coded], dim=1)
        for part, each, scale in zip(parts, coded, scales, strict=True):
            part.codes = each.data.view(torch.uint8)  # Gloo refuses float8.
            part.scales = torch.cat(scale.unflatten(1, each.scale.shape).unbind(), part.dim)


@dataclass(eq=False)
class _RankShard(Shard):
    """The ranks' parts differ in length by a line or a block at most, and travel padded to the longest."""

    strategy: FullySharded
    weight: Weight
    lengths: list[int]
    layer: int | None
    in_fp8: bool
    codes: Tensor | None = None
    scales: Tensor | None = None
    _arriving: Sequence["_Arrival"] = ()
    _gathered: Stored | None = None

    def request(self) -> None:
        if self._arriving or self._gathered is not None:
            return
        stored = self.weight.stored if self.codes is None else self.codes
        if isinstance(stored, Tensor):
            parts = [(stored, self.lengths)]
        else:
            blocks = [ceil_div(length, BLOCK) for length in self.lengths] if self.dim else self.lengths
            parts = [(stored.codes, self.lengths), (stored.scales, blocks)]
        self._arriving = [self._start_gathering(*part) for part in parts]

    def release(self) -> None:
        for arrival in self._arriving:
            arrival.work.wait()
        self._arriving, self._gathered = (), None

    @torch.no_grad()
    def gather(self) -> Stored:
        self.strategy.reach(self.layer)
        if self._gathered is None:
            assert self._arriving, "a sharded model runs only in a step or an evaluation"
            values, *scales = map(self._joined, self._arriving)
            if self.scales is not None:
                # Widened, they need no second kind of operand: quantizing gives back the same codes.
                values = values.view(E4M3).to(self.weight.param.dtype)
                values.view(len(self.scales), BLOCK, -1, BLOCK).mul_(self.scales[:, None, :, None])
            self._arriving, self._gathered = (), CodedMatrix(values, *scales) if scales else values
        return self._gathered

    def join(self, part: Tensor) -> Tensor:
        return self._joined(self._start_gathering(part, self.lengths))

    def scatter(self, gradient: Tensor, total: Tensor) -> None:
        if self.lengths[-1] == self.lengths[0]:
            outgoing = gradient.unflatten(self.dim, (len(self.lengths), -1)).movedim(self.dim, 0).contiguous()
        else:
            parts = gradient.split(self.lengths, self.dim)
            outgoing = torch.stack([self._padded(part, self.lengths[0]) for part in parts])
        self.strategy.send_gradient(outgoing, total)

    def sum(self, tensor: Tensor) -> Tensor:
        return self.strategy.wire.sum(tensor)

    def _padded(self, part: Tensor, length: int) -> Tensor:
        missing = length - part.shape[self.dim]
        padding = (0, 0) * (part.dim() - 1 - self.dim) + (0, missing)
        return torch.nn.functional.pad(part, padding) if missing else part.contiguous()

    def _start_gathering(self, part: Tensor, lengths: list[int]) -> "_Arrival":
        padded = self._padded(part.detach(), lengths[0])
        parts = padded.new_empty(len(lengths), *padded.shape)
        work = self.strategy.wire.all_gather(parts.flatten(0, 1), padded, async_op=True)
        return _Arrival(work, parts, lengths)

    def _joined(self, arrival: "_Arrival") -> Tensor:
        work, parts, lengths = arrival
        work.wait()
        if lengths[-1] == lengths[0]:
            return parts.movedim(0, self.dim).flatten(self.dim, self.dim + 1).contiguous()
        pieces = [part.narrow(self.dim, 0, length) for part, length in zip(parts, lengths, strict=True)]
        return torch.cat(pieces, self.dim)


class _Arrival(NamedTuple):
    """The ranks' padded parts, once `work` is done, and their true lengths."""

    work: Any
    parts: Tensor
    lengths: list[int]
