"""Adam's two moments, stored as floats or in 8 bits.

The 8-bit form works on blocks of 256 consecutive elements, and needs no FP8 hardware.

- v keeps the top bits of its fp32 pattern, less a base that the block shares: a small float. Each block
  takes as many mantissa bits (3 to 8) as its range leaves room for. Code 0 is an exact zero, and what lies
  more than about 2³¹ below the block's largest is raised to that floor, which only damps its update.
- m is kept as m/√v, on a linear int8 scale. That ratio is the update itself, so every element's update has
  the same small error however the gradients' sizes differ, and no m is ever left over a v of zero.

With β₂ = 0.999 a step moves v by less than the spacing of these codes, or of BF16. Pass `Seeds` to the
kernels: stochastic rounding keeps such steps on average, where rounding to nearest loses them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.rounding import Seeds, noise_reference, round_reference
from galore_fp8.kernels.stacks import FLOAT_TYPES, assign_unless_skipped, is_finite

MOMENT_BLOCK = 256
# The suffix is the version of the 8-bit format: a state saved in another one fails to load by name.
_CODED_NAMES = ("exp_avg_codes_v1", "exp_avg_sq_codes_v1", "exp_avg_scales_v1", "exp_avg_sq_headers_v1")


@dataclass(frozen=True, eq=False)
class Moments:
    """The moments of one tensor, or of a stack [n, a, b] whose matrices share no block.

    Attributes:
        first, second: m and v in the tensor's shape, contiguous; int8 and uint8 codes in the 8-bit form.
        scales: fp32 [blocks] or [n, blocks], the value of one code of m/√v. None for floats.
        headers: int32, likewise: 32 × v's base + the number of low bits dropped.
    """

    first: Tensor
    second: Tensor
    scales: Tensor | None = None
    headers: Tensor | None = None

    @classmethod
    def zeros(
        cls, shape: Sequence[int], storage: torch.dtype | Literal["8bit"], device: torch.device | str
    ) -> "Moments":
        def allocate(size: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.zeros(tuple(size), dtype=dtype, device=device)

        if storage == "8bit":
            stack = shape[:1] if len(shape) == 3 else ()
            blocks = (*stack, ceil_div(math.prod(shape[len(stack) :]), MOMENT_BLOCK))
            codes = allocate(shape, torch.int8), allocate(shape, torch.uint8)
            return cls(*codes, allocate(blocks, torch.float32), allocate(blocks, torch.int32))
        if not isinstance(storage, torch.dtype) or storage not in FLOAT_TYPES:
            raise ValueError(f"moments are stored as float32, bfloat16, float16 or '8bit', not {storage!r}")
        return cls(allocate(shape, storage), allocate(shape, storage))

    @property
    def matrices(self) -> int:
        return self.first.shape[0] if self.first.dim() == 3 else 1

    def tensors(self) -> dict[str, Tensor]:
        """The live storage, by name."""
        if self.scales is None or self.headers is None:
            return {"exp_avg": self.first, "exp_avg_sq": self.second}
        return dict(zip(_CODED_NAMES, (self.first, self.second, self.scales, self.headers), strict=True))

    def __getitem__(self, index: int | slice) -> "Moments":
        """A view of one matrix of a stack, or of a run of them."""
        if self.first.dim() != 3:
            raise ValueError(f"only a stack [n, a, b] can be indexed, not {list(self.first.shape)}")
        return Moments(*(tensor[index] for tensor in self.tensors().values()))

    def to_float(self) -> tuple[Tensor, Tensor]:
        """fp32 copies of m and v."""
        if self.scales is None or self.headers is None:
            return self.first.to(torch.float32, copy=True), self.second.to(torch.float32, copy=True)
        second = _decode_second_reference(self._blocks(self.second), self.headers.view(-1, 1))
        first = self._blocks(self.first) * self.scales.view(-1, 1) * second.sqrt()
        return self._unblocked(first), self._unblocked(second)

    def store(
        self, first: Tensor, second: Tensor, *, seeds: Seeds | None = None, gain: Tensor | None = None
    ) -> None:
        """Overwrite m and v in place, unless `gain` is not finite."""
        if first.shape != self.first.shape or second.shape != self.first.shape:
            shapes = f"{list(first.shape)} and {list(second.shape)}"
            raise ValueError(f"moments of shape {list(self.first.shape)} cannot store {shapes}")
        first, second = first.float(), second.float()
        if self.scales is None:
            dtype = self.first.dtype
            stored = [round_reference(first, dtype, seeds, 1), round_reference(second, dtype, seeds, 2)]
        else:
            noises = noise_reference(first, seeds, 1), noise_reference(second, seeds, 2)
            stored = _encode_reference(*(self._blocks(tensor) for tensor in (first, second, *noises)))
            stored[:2] = map(self._unblocked, stored[:2])
        for target, value in zip(self.tensors().values(), stored, strict=True):
            assign_unless_skipped(target, value.reshape(target.shape), gain)

    def _blocks(self, tensor: Tensor) -> Tensor:
        flat = tensor.reshape(self.matrices, -1)
        return F.pad(flat, (0, -flat.shape[1] % MOMENT_BLOCK)).reshape(-1, MOMENT_BLOCK)

    def _unblocked(self, blocks: Tensor) -> Tensor:
        size = self.first.numel() // self.matrices
        return blocks.view(self.matrices, -1)[:, :size].reshape(self.first.shape)


@triton.jit
def _decode_second(codes, headers):
    bits = (codes.to(tl.int32) + (headers >> 5)) << (headers & 31)
    return tl.where(codes == 0, 0.0, bits.to(tl.float32, bitcast=True))


@triton.jit
def decode(first_codes, second_codes, scales, headers):
    """fp32 m and v [blocks, 256] from their codes, and the scales and headers [blocks, 1]."""
    second = _decode_second(second_codes, headers)
    return first_codes.to(tl.float32) * scales * tl.sqrt(second), second


@triton.jit
def encode(first, second, first_noise, second_noise):
    """The inverse of `decode`, rounded by the given uint32 noise."""
    bits = tl.minimum(second, 1e38).to(tl.int32, bitcast=True)
    top = tl.max(bits, 1, keep_dims=True)
    span = top - tl.min(tl.where(bits > 0, bits, top), 1, keep_dims=True)
    dropped = tl.full(top.shape, 15, tl.int32)
    for shift in tl.static_range(15, 20):
        dropped += ((span >> shift) > 252).to(tl.int32)
    base = (top >> dropped) - 254  # Rounding the largest up gives code 255.
    dither = (second_noise >> 8).to(tl.int32) >> (24 - dropped)
    second_codes = tl.where(bits > 0, tl.maximum(((bits + dither) >> dropped) - base, 1), 0)
    headers = base * 32 + dropped

    root = tl.sqrt(_decode_second(second_codes, headers))
    ratio = tl.where(root > 0, first / tl.maximum(root, 1e-30), 0.0)
    scales = tl.maximum(tl.max(tl.abs(ratio), 1, keep_dims=True) / 127, 1e-30)
    first_codes = tl.floor(ratio / scales + (first_noise >> 16).to(tl.float32) / 65536)
    first_codes = tl.minimum(tl.maximum(first_codes, -127.0), 127.0)
    return first_codes.to(tl.int8), second_codes.to(tl.uint8), scales, headers


def _decode_second_reference(codes: Tensor, headers: Tensor) -> Tensor:
    bits = (codes.int() + (headers >> 5)) << (headers & 31)
    return torch.where(codes == 0, 0.0, bits.view(torch.float32))


def _encode_reference(
    first: Tensor, second: Tensor, first_noise: Tensor, second_noise: Tensor
) -> list[Tensor]:
    bits = second.nan_to_num(1e38).clamp(max=1e38).view(torch.int32)
    top = bits.amax(1, keepdim=True)
    span = top - torch.where(bits > 0, bits, top).amin(1, keepdim=True)
    dropped = torch.full_like(top, 15)
    for shift in range(15, 20):
        dropped += (span >> shift) > 252
    base = (top >> dropped) - 254
    dither = (second_noise >> 8).int() >> (24 - dropped)
    second_codes = torch.where(bits > 0, (((bits + dither) >> dropped) - base).clamp(min=1), 0)
    headers = base * 32 + dropped

    root = _decode_second_reference(second_codes, headers).sqrt()
    ratio = torch.where(root > 0, first / root, 0.0)
    scales = (ratio.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    first_codes = (ratio / scales + (first_noise >> 16) / 65536).floor().clamp(-127, 127)
    return [first_codes, second_codes, scales, headers]


_BLOCKS_PER_PROGRAM = 4


@triton.jit
def _recode_kernel(
    firsts, seconds, first_codes, second_codes, scales, headers, gain, size,
    ENCODE: tl.constexpr, BLOCKS: tl.constexpr, MOMENT_BLOCK: tl.constexpr,
):  # fmt: skip
    if gain is not None:  # noqa: SIM102
        if not is_finite(tl.load(gain)):
            return
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    index = block * MOMENT_BLOCK + tl.arange(0, MOMENT_BLOCK)[None, :]
    inside, used = index < size, block * MOMENT_BLOCK < size
    if ENCODE:
        first, second = tl.load(firsts + index, inside, 0), tl.load(seconds + index, inside, 0)
        half = tl.full((BLOCKS, MOMENT_BLOCK), 1, tl.uint32) << 31  # As noise, it rounds to nearest.
        first_code, second_code, scale, header = encode(first, second, half, half)
        tl.store(first_codes + index, first_code, inside)
        tl.store(second_codes + index, second_code, inside)
        tl.store(scales + block, scale, used)
        tl.store(headers + block, header, used)
    else:
        first, second = decode(
            tl.load(first_codes + index, inside, 0),
            tl.load(second_codes + index, inside, 0),
            tl.load(scales + block, used, 0),
            tl.load(headers + block, used, 0),
        )
        tl.store(firsts + index, first, inside)
        tl.store(seconds + index, second, inside)


def load_moments(moments: Moments) -> tuple[Tensor, Tensor]:
    """fp32 copies of m and v, without the 80 bytes an element that `to_float` takes in temporaries."""
    if not _has_kernel(moments):
        return moments.to_float()
    first, second = (torch.empty_like(moments.first, dtype=torch.float32) for _ in range(2))
    _launch(first, second, moments, None, encodes=False)
    return first, second


def store_moments(moments: Moments, first: Tensor, second: Tensor, gain: Tensor | None) -> None:
    """Overwrite m and v with fp32 values of their shape, rounded to nearest, unless `gain` is not finite."""
    if _has_kernel(moments):
        _launch(first.contiguous(), second.contiguous(), moments, gain, encodes=True)
    else:
        moments.store(first, second, gain=gain)


def _has_kernel(moments: Moments) -> bool:
    is_one_run = moments.matrices == 1 or moments.first[0].numel() % MOMENT_BLOCK == 0
    return moments.scales is not None and is_one_run and tier(moments.first.device) >= Tier.TRITON


def _launch(first: Tensor, second: Tensor, moments: Moments, gain: Tensor | None, encodes: bool) -> None:
    size = moments.first.numel()
    with on_device(first.device):
        _recode_kernel[(ceil_div(size, _BLOCKS_PER_PROGRAM * MOMENT_BLOCK),)](
            first, second, *moments.tensors().values(), gain, size,
            ENCODE=encodes, BLOCKS=_BLOCKS_PER_PROGRAM, MOMENT_BLOCK=MOMENT_BLOCK,
        )  # fmt: skip
