"""Gather FP8 linears' weights as their E4M3 codes: half the bytes of BF16, a quarter of fp32's.

Where a shard is made of whole 128×128 blocks, its codes and scales are those of the whole weight. The
gathered codes are widened again, so the layers need no second kind of weight, and quantizing them once more
gives back the same codes.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, E4M3, SQUARE_BLOCK
from galore_fp8.nn import FP8Linear
from galore_fp8.optim.shards import Shard, shard_of
from galore_fp8.training.parallel.wire import Wire

logger = logging.getLogger(__name__)


class _Weight:
    """FSDP's all-gather extension for one weight.

    The scales travel apart, since FSDP joins a column-sharded weight's parts only if they have its shape.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, sharded: Any, local: Tensor, shard: Shard) -> None:
        self.local, self.shard = local, shard
        sharded._local_tensor.fsdp_pre_all_gather = self._before
        sharded._local_tensor.fsdp_post_all_gather = self._after

    def _before(self, mesh: object) -> tuple[tuple[Tensor], None]:
        return (self.codes,), None

    def _after(self, gathered: tuple[Tensor], meta: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        rows, columns = self.shard.whole
        # Through `.data`, or autograd would take the second gather for a change of the weight.
        weight = gathered[0].new_empty(rows, columns, dtype=dtype) if out is None else out.data
        weight.copy_(gathered[0].view(rows, columns).view(E4M3))
        weight.view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK).mul_(self.scales[:, None, :, None])
        return (weight, [weight]) if out is None else None


class FP8Gather:
    def __init__(self, model: nn.Module, local: Mapping[Any, Tensor], wire: Wire) -> None:
        """`local` has the slice of each sharded parameter that may be gathered in FP8."""
        self._wire, self._weights = wire, []
        linears = [m.weight for m in model.modules() if isinstance(m, FP8Linear) and m.weight in local]
        for weight in linears:
            shard = shard_of(local[weight])
            assert shard is not None
            if shard.whole[shard.dim] % (BLOCK * wire.ranks) == 0 and shard.whole[1 - shard.dim] % BLOCK == 0:
                self._weights.append(_Weight(weight, local[weight], shard))
        if linears:
            logger.info(
                "FSDP gathers %d of %d matrices as FP8: those whose shards are whole 128×128 blocks",
                len(self._weights),
                len(linears),
            )

    @contextlib.contextmanager
    def quantized(self) -> Iterator[None]:
        """The model may run only in here, and the weights must not change meanwhile."""
        if self._weights:
            self._quantize()
        yield
        for weight in self._weights:
            del weight.codes, weight.scales

    @torch.no_grad()
    def _quantize(self) -> None:
        scales = []
        for weight in self._weights:
            quantized = quantize(weight.local.detach(), SQUARE_BLOCK)
            weight.codes = quantized.data.view(torch.uint8).contiguous()  # Gloo refuses float8.
            scales.append(quantized.scale)
        mine = torch.cat([scale.flatten() for scale in scales])
        everyone = mine.new_empty(self._wire.ranks, len(mine))
        self._wire.all_gather(everyone.view(-1), mine)
        parts = everyone.split([scale.numel() for scale in scales], dim=1)
        for weight, scale, part in zip(self._weights, scales, parts, strict=True):
            dim = weight.shard.dim
            weight.scales = part.unflatten(1, scale.shape).movedim(0, dim).flatten(dim, dim + 1)
