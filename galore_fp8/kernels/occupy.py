"""A stand-in for a collective's kernel, so that one card shows what overlapping costs."""

import torch

from galore_fp8.kernels.language import tl, triton


def occupy(device: torch.device, sms: int, seconds: float) -> None:
    """On the current stream, keep that many SMs from a kernel that needs all their registers."""
    ends = torch.empty(sms, dtype=torch.int64, device=device)
    spin[(sms,)](round(seconds * 1e9), ends, num_warps=16)


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(nanoseconds, ends):
    start = tl.extra.cuda.globaltimer()
    now = start
    while now - start < nanoseconds:
        now = tl.extra.cuda.globaltimer()
    tl.store(ends + tl.program_id(0), now)
