"""One matrix's 8-bit moments to fp32 and back, each in one launch.

`Moments.to_float` and `Moments.store` do the same in torch, with temporaries of 80 bytes an element.
"""

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.moments import BLOCK, Moments, decode, encode
from galore_fp8.kernels.stacks import is_finite

_BLOCKS_PER_PROGRAM = 4


@triton.jit
def _recode_kernel(
    firsts, seconds, first_codes, second_codes, scales, headers, gain, size,
    ENCODE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if gain is not None:  # noqa: SIM102
        if not is_finite(tl.load(gain)):
            return
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    index = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, used = index < size, block * BLOCK < size
    if ENCODE:
        first, second = tl.load(firsts + index, inside, 0), tl.load(seconds + index, inside, 0)
        half = tl.full((BLOCKS, BLOCK), 1, tl.uint32) << 31  # As noise, it rounds to nearest.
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
    """fp32 copies of m and v."""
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
    return moments.scales is not None and moments.matrices == 1 and tier(moments.first.device) >= Tier.TRITON


def _launch(first: Tensor, second: Tensor, moments: Moments, gain: Tensor | None, encodes: bool) -> None:
    size = moments.first.numel()
    with on_device(first.device):
        _recode_kernel[(ceil_div(size, _BLOCKS_PER_PROGRAM * BLOCK),)](
            first, second, *moments.tensors().values(), gain, size,
            ENCODE=encodes, BLOCKS=_BLOCKS_PER_PROGRAM, BLOCK=BLOCK,
        )  # fmt: skip
