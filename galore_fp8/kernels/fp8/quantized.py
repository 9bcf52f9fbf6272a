"""The blockwise FP8 format: E4M3 values with one fp32 scale a block, and its plain-torch reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.language import ceil_div, round_up

BLOCK = 128
ROW_BLOCK = (1, BLOCK)
SQUARE_BLOCK = (BLOCK, BLOCK)
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
SMALLEST_SCALE = 2.0**-126  # the least normal fp32: an all-zero block gets a finite reciprocal


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor [..., M, K] as `data * scale`, with one scale for each `block` of its last two dims.

    Attributes:
        data: E4M3, [..., M, K].
        scale: fp32, [..., ⌈M / block[0]⌉, ⌈K / 128⌉].
        block: (1, 128) or (128, 128).
    """

    data: Tensor
    scale: Tensor
    block: tuple[int, int]

    @staticmethod
    def empty(shape: Sequence[int], block: tuple[int, int], device: torch.device) -> Quantized:
        """Allocate in the GEMM's layout: rows padded to whole blocks, 1×128 scales column-major."""
        *batch, height, width = shape
        blocks = ceil_div(width, BLOCK)
        data = torch.empty(*batch, height, blocks * BLOCK, dtype=E4M3, device=device)
        if width % BLOCK:
            data = data[..., :width]
        if block == ROW_BLOCK:
            scale = torch.empty(*batch, blocks, round_up(height, 16), dtype=torch.float32, device=device).mT
            return Quantized(data, scale[..., :height, :] if height % 16 else scale, block)
        scale = torch.empty(*batch, ceil_div(height, BLOCK), blocks, dtype=torch.float32, device=device)
        return Quantized(data, scale, block)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def as_stack(self) -> Quantized:
        """A matrix as a stack of one. A stack stays as it is."""
        return self if self.data.dim() == 3 else Quantized(self.data[None], self.scale[None], self.block)

    def narrow(self, dim: int, start: int, length: int) -> Quantized:
        """A view of a matrix's rows (dim 0) or columns (dim 1), from a block's boundary."""
        if length == self.data.shape[dim]:
            return self
        size = self.block[dim]
        assert start % size == 0
        scale = self.scale.narrow(dim, start // size, ceil_div(length, size))
        return Quantized(self.data.narrow(dim, start, length), scale, self.block)


def dequantize(q: Quantized) -> Tensor:
    """The fp32 tensor that `q` stands for."""
    height, width = q.shape[-2:]
    scale = q.scale if q.block == ROW_BLOCK else q.scale.repeat_interleave(BLOCK, -2)[..., :height, :]
    values = _pad(_widen(q.data), height, round_up(width, BLOCK))
    values = values.unflatten(-1, (scale.shape[-1], BLOCK)) * scale[..., None]
    return values.flatten(-2)[..., :width].contiguous()


def quantize_reference(x: Tensor, out: Quantized, power_of_two: bool = False) -> None:
    """Fill `out`, which may be larger than `x` by zero padding."""
    height, width = out.shape[-2:]
    row_blocks, blocks = out.scale.shape[-2:]
    x = x.float()
    # Inf becomes NaN, which E4M3 can hold. Neither enters the scale, so the rest of the block survives.
    x = _pad(torch.add(x, x * 0), row_blocks * out.block[0], blocks * BLOCK)
    tiles = x.unflatten(-1, (blocks, BLOCK)).unflatten(-3, (row_blocks, out.block[0]))
    amax = tiles.abs().nan_to_num_(0.0).amax((-3, -1), keepdim=True)
    scale = (amax / torch.full_like(amax, E4M3_MAX)).clamp_(min=SMALLEST_SCALE)
    if power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = (tiles * scale.reciprocal()).clamp_(-E4M3_MAX, E4M3_MAX)
    out.data.copy_(values.reshape(x.shape)[..., :height, :width])
    out.scale.copy_(scale[..., 0, :, 0])


def _pad(x: Tensor, height: int, width: int) -> Tensor:
    if x.shape[-2:] == (height, width):
        return x
    return F.pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2]))


def _widen(data: Tensor) -> Tensor:
    if data.device.type != "cpu" or torch.compiler.is_compiling():
        return data.float()
    # The CPU's cast is scalar code; a table of the 256 values is several times as fast.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float()
    return table.index_select(0, data.view(torch.uint8).int().flatten()).view(data.shape)
