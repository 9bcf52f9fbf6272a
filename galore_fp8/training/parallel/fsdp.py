"""FSDP2: every rank keeps a slice of each weight, and of its optimizer state.

Each low-rank matrix is cut along the dimension that GaLore does not project (see `optim.shards`). The
optimizer never meets a DTensor: it gets a twin of the model whose parameters are the local slices.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard as Placement

from galore_fp8.kernels.language import ceil_div
from galore_fp8.models import Llama
from galore_fp8.optim import GaLoreAdamW, galore_param_groups
from galore_fp8.optim.options import SIDES
from galore_fp8.optim.shards import Shard, attach_shard
from galore_fp8.training.parallel.base import Initializer, Parallel
from galore_fp8.training.parallel.bases import SharedBases
from galore_fp8.training.parallel.fp8_gather import FP8Gather
from galore_fp8.training.parallel.scatter import ProjectedScatter
from galore_fp8.training.parallel.wire import Wire
from galore_fp8.training.parallel.world import World, ensure_process_group


class FullySharded(Parallel):
    """A layer is gathered for each forward and backward, and its gradients are scattered after each."""

    allows_graphs = False

    def __init__(self, world: World, *, fp8: bool, proj_type: str | None) -> None:
        if proj_type == "full":
            raise ValueError(
                "parallel=fsdp cuts a matrix along the side that is not projected, and optim.proj_type=full "
                "leaves none; use another proj_type, or parallel=ddp"
            )
        # Copies of every gathered weight would undo the sharding.
        super().__init__(world, reuse_weights=False)
        self._fp8, self._proj_type = fp8, proj_type

    def place(self, model: Llama, initialize: Initializer) -> nn.Module:
        shards = self._plan(model)
        self.model, self.owned = model, copy.deepcopy(model)
        ensure_process_group(self.world)
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.world.device.type)  # type: ignore[arg-type]
        # One layer at a time, so that the whole model is never on one rank.
        for unit in [*model.model.layers, model]:
            self._shard_unit(unit, mesh, shards, initialize)

        self._local: dict[Any, nn.Parameter] = {}
        twins: dict[Tensor, nn.Parameter] = {}
        for (name, twin), sharded in zip(self.owned.named_parameters(), model.parameters(), strict=True):
            local = nn.Parameter(sharded.detach().to_local(), sharded.requires_grad)  # type: ignore[attr-defined]
            attach_shard(local, shards[name])
            self._local[sharded] = twins[twin] = local
        _replace_parameters(self.owned, twins)
        self._gather = FP8Gather(model, self._local if self._fp8 else {}, self.wire)
        return self.owned

    def connect(self, optimizer: GaLoreAdamW) -> None:
        super().connect(optimizer)
        optimizer.find_bases = SharedBases(self.wire, self.world.rank)
        self._scatter = ProjectedScatter(self.model, self.owned, self.wire)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self.owned.zero_grad()
        with self._gather.quantized():
            yield
        self._scatter.finish()
        for sharded, local in self._local.items():
            if sharded.grad is not None:
                local.grad, sharded.grad = sharded.grad.to_local(), None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with torch.no_grad(), self._gather.quantized():
            yield
        # FSDP keeps the root's parameters gathered for a backward, and would use them again when stale.
        self.model.reshard()  # type: ignore[operator]

    def _plan(self, model: Llama) -> dict[str, Shard]:
        """This rank's slice of each parameter, as FSDP will cut it."""
        ranks, shards = self.world.size, {}
        low_rank = set(galore_param_groups(model, None)[0]["params"]) if self._proj_type else set()
        for name, param in model.named_parameters():
            dim = 0
            if self._proj_type and param in low_rank:
                dim = int(SIDES[self._proj_type][param.shape[0] < param.shape[1]] == "left")
            size, lines = param.shape[dim], ("rows", "columns")[dim]
            if param in low_rank and size % ranks:
                raise ValueError(
                    f"parallel=fsdp cannot cut the {size} {lines} of {name} into {ranks} equal parts, as "
                    "GaLore needs; use a number of ranks that divides it, or parallel=ddp"
                )
            length = ceil_div(size, ranks)
            if length * (ranks - 1) >= size:
                raise ValueError(
                    f"parallel=fsdp would leave a rank none of the {size} {lines} of {name}; "
                    f"use fewer ranks than {ranks}, or parallel=ddp"
                )
            start = length * self.world.rank
            shards[name] = Shard(param.shape, dim, start, min(length, size - start), self.wire.sum)
        return shards

    def _shard_unit(
        self, unit: nn.Module, mesh: DeviceMesh, shards: dict[str, Shard], initialize: Initializer
    ) -> None:
        missing = [param for param in unit.parameters() if param.is_meta]
        device = self.world.device
        _replace_parameters(
            unit, {p: nn.Parameter(torch.empty_like(p, device=device), p.requires_grad) for p in missing}
        )
        initialize(self.model)
        dims = {param: shards[name].dim for name, param in self.model.named_parameters()}
        sharded: Any = fully_shard(unit, mesh=mesh, shard_placement_fn=lambda param: Placement(dims[param]))
        sharded.set_custom_all_gather(_AllGather(self.wire))
        sharded.set_custom_reduce_scatter(_ReduceScatter(self.wire))


def _replace_parameters(root: nn.Module, replacements: Mapping[Any, nn.Parameter]) -> None:
    """Tied parameters stay tied."""
    for module in root.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements.get(param, param))


class _Collective:
    """FSDP's own collectives, sent through the wire so that they are counted."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        return self.wire.all_gather(output_tensor, input_tensor, async_op)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        return self.wire.reduce_scatter(output_tensor, input_tensor, op, async_op)
