"""Projected gradients under FSDP, which itself scatters only what it finds in `.grad`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from galore_fp8.models import Llama
from galore_fp8.ops.subspace import Subspace, attach_subspace, subspace_of
from galore_fp8.optim.projection import route_layer
from galore_fp8.optim.shards import Shard, shard_of
from galore_fp8.training.parallel.wire import Wire


class _Matrix:
    """One weight's two subspaces: the optimizer's, with this rank's slice of R, and backward's, with all."""

    def __init__(self, name: str, local: Subspace, shard: Shard, buffers: dict[str, Tensor]) -> None:
        self.name, self.local, self.dim = name, local, shard.dim
        if name not in buffers:
            shape = list(local.grad.shape)
            shape[shard.dim] = shard.whole[shard.dim]
            buffers[name] = local.grad.new_zeros(shape)
        self.whole = Subspace(buffers[name], local.left, local.right, stripe=local.stripe)


class ProjectedScatter:
    """After a layer's backward, reduce-scatters its Rs while the next layer's runs.

    Layers write their whole Rs into two sets of buffers in turn: a layer's backward may begin just before
    the end of the last one's is announced.
    """

    def __init__(self, model: Llama, owned: Any, wire: Wire) -> None:
        self._wire = wire
        self._in_flight: tuple[Any, Tensor, list[_Matrix]] | None = None
        self._layers: list[list[_Matrix]] = []
        buffers: list[dict[str, Tensor]] = [{}, {}]
        for index, (layer, twin) in enumerate(zip(model.model.layers, owned.model.layers, strict=True)):
            matrices = [
                _Matrix(name, subspace, shard, buffers[index % 2])
                for name, param in twin.named_parameters()
                if (subspace := subspace_of(param)) is not None and (shard := shard_of(param)) is not None
            ]
            self._layers.append(matrices)
            for matrix in matrices:
                route_layer(layer.get_submodule(matrix.name.removesuffix(".weight")))
            # FSDP's hook comes first, and puts the gathered parameters in place.
            layer.register_forward_pre_hook(functools.partial(_attach, matrices))
        if any(buffers):
            model.after_layer_backward = self._send

    def finish(self) -> None:
        """Add what is still on its way to the optimizer's Rs."""
        if self._in_flight is None:
            return
        (work, received, matrices), self._in_flight = self._in_flight, None
        work.wait()
        for matrix, part in zip(matrices, received.split(_sizes(matrices)), strict=True):
            matrix.local.grad.add_(part.view_as(matrix.local.grad), alpha=1 / self._wire.ranks)

    @torch.no_grad()
    def _send(self, index: int) -> None:
        self.finish()
        matrices = [m for m in self._layers[index] if not m.whole.refresh_due and not m.whole.paused]
        if not matrices:
            return
        ranks, sizes = self._wire.ranks, _sizes(matrices)
        outgoing = matrices[0].whole.grad.new_empty(ranks, sum(sizes))
        for matrix, part in zip(matrices, outgoing.split(sizes, dim=1), strict=True):
            by_rank = matrix.whole.grad.unflatten(matrix.dim, (ranks, -1)).movedim(matrix.dim, 0)
            part.view(by_rank.shape).copy_(by_rank)
            matrix.whole.grad.zero_()
        received = outgoing.new_empty(sum(sizes))
        work = self._wire.reduce_scatter(received, outgoing.view(-1), async_op=True)
        self._in_flight = work, received, matrices


def _attach(matrices: list[_Matrix], layer: nn.Module, args: object) -> None:
    for matrix in matrices:
        matrix.whole.refresh_due, matrix.whole.paused = matrix.local.refresh_due, matrix.local.paused
        attach_subspace(layer.get_parameter(matrix.name), matrix.whole)


def _sizes(matrices: list[_Matrix]) -> list[int]:
    return [matrix.local.grad.numel() for matrix in matrices]
