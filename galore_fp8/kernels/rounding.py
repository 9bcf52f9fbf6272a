"""Stochastic rounding from a counter hash, the same bit for bit in Triton and in torch.

An element's noise depends on the step's seed, its parameter's stream, what is being rounded and its
row-major index. It does not depend on tiles, batching or the device, so replicas and resumed runs agree.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.language import tl, triton

_WORD = 0xFFFFFFFF


class Seeds(NamedTuple):
    """The randomness of one step: any integer, and an int32 id [n] a parameter, on their device."""

    step_seed: int
    streams: Tensor


def step_key(seeds: Seeds | None) -> int:
    """The step's seed folded to 31 bits, so that Triton always passes it as an int32."""
    if seeds is None:
        return 0
    folded = (seeds.step_seed * 0x9E3779B97F4A7C15) % 2**64
    return ((folded ^ (folded >> 32)) * 0xD6E8FEB86659FD93) % 2**64 >> 33


def checked_streams(seeds: Seeds | None, count: int, device: torch.device) -> Tensor | None:
    if seeds is None:
        return None
    streams = seeds.streams
    if streams.shape != (count,) or streams.dtype != torch.int32 or streams.device != device:
        raise ValueError(
            f"seeds.streams must be int32 [{count}] on {device}, "
            f"not {streams.dtype} {list(streams.shape)} on {streams.device}"
        )
    return streams.contiguous()


@triton.jit
def _scramble(word):
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x2C1B3C6D
    return word ^ (word >> 16)


@triton.jit
def noise_bits(key, streams, slot, index, purpose: tl.constexpr):
    """A uint32 for each `index` of the parameter `streams[slot]`; one half when `streams` is None.

    `purpose` is 0 for weights, 1 and 2 for Adam's moments. The thorough mixing is spent on the scalar
    offset, which leaves four operations an element. Take the high bits: they are the good ones.
    """
    if streams is None:
        bits = tl.full(index.shape, 1, tl.uint32) << 31
    else:
        stream = tl.load(streams + slot).to(tl.uint32)
        offset = _scramble(_scramble(stream * 4 + purpose) + key.to(tl.uint32))
        bits = index.to(tl.uint32) * 0x61C88647 + offset
        bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return bits


@triton.jit
def round_to(value, dtype: tl.constexpr, key, streams, slot, index, purpose: tl.constexpr):
    """`value` as `dtype`: stochastically if that has 16 bits and there are streams, else to nearest."""
    if dtype == tl.bfloat16 and streams is not None:
        bits = value.to(tl.uint32, bitcast=True) + (noise_bits(key, streams, slot, index, purpose) >> 16)
        # The carry out of a NaN's payload would make a zero of it.
        bits = tl.where(value == value, bits >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float16 and streams is not None:
        # fp16 is no prefix of fp32, so count in its spacing: 2⁻¹⁰ of the power of two, and at least 2⁻²⁴.
        exponent = tl.maximum((value.to(tl.int32, bitcast=True) >> 23) & 255, 113) - 10
        steps = value * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        whole = tl.floor(steps)
        threshold = (noise_bits(key, streams, slot, index, purpose) >> 8).to(tl.float32) * 2.0**-24
        whole = tl.where(steps - whole > threshold, whole + 1, whole)
        rounded = (whole * (exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    else:
        rounded = value.to(dtype)
    return rounded


def _scramble_reference(word: Tensor) -> Tensor:
    word = (word ^ (word >> 16)) * 0x7FEB352D & _WORD
    word = (word ^ (word >> 15)) * 0x2C1B3C6D & _WORD
    return word ^ (word >> 16)


def noise_reference(like: Tensor, seeds: Seeds | None, purpose: int) -> Tensor:
    """`noise_bits` as int64 in the shape of `like`, whose elements are split evenly among the streams."""
    if seeds is None:
        return torch.full_like(like, 1 << 31, dtype=torch.int64)
    stream = seeds.streams.long()[:, None]
    offset = _scramble_reference(_scramble_reference(stream * 4 + purpose & _WORD) + step_key(seeds) & _WORD)
    index = torch.arange(like.numel() // len(stream), device=like.device) & _WORD
    bits = index * 0x61C88647 + offset & _WORD
    return ((bits ^ (bits >> 15)) * 0x2C1B3C6D & _WORD).view(like.shape)


def round_reference(value: Tensor, dtype: torch.dtype, seeds: Seeds | None, purpose: int = 0) -> Tensor:
    """`round_to` on an fp32 tensor."""
    if dtype == torch.float32 or seeds is None:
        return value.to(dtype)
    bits, noise = value.contiguous().view(torch.int32), noise_reference(value, seeds, purpose)
    if dtype == torch.bfloat16:
        return torch.where(value.isnan(), 0x7FC0, (bits + (noise >> 16)) >> 16).to(torch.int16).view(dtype)
    spacing = ((((bits >> 23) & 255).clamp(min=113) - 10) << 23).view(torch.float32)
    steps = value / spacing
    whole = steps.floor()
    return ((whole + (steps - whole > (noise >> 8) * 2.0**-24)) * spacing).to(dtype)


def seeds_of(seeds: Seeds | None, slot: int) -> Seeds | None:
    """The seeds of one parameter among several."""
    return None if seeds is None else Seeds(seeds.step_seed, seeds.streams[slot : slot + 1])
