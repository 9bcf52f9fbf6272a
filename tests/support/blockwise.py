"""Operands for the blockwise GEMMs, and their products in fp64."""

import contextlib
from unittest import mock

import torch

from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.gemm import blockwise
from galore_fp8.kernels.gemm.schedule import TILINGS
from galore_fp8.kernels.relaunch import Memo

ROWS, SQUARES = (1, 128), (128, 128)
UNTOUCHED = -7.0

# The largest and the RMS error of a sum, as shares of its terms' norm. Within a block of K, FP8 tensor
# cores keep only 13 bits below the largest term or partial sum; the CPU adds in fp32.
SUM_ERROR = {"cuda": (2**-7, 2**-11), "cpu": (2**-17, 2**-20)}


def uneven(*shape, seed=0, device="cpu"):
    """Normal values whose size differs by row and by block, so that a misplaced scale shows."""
    generator = torch.Generator(device).manual_seed(seed)
    *batch, height, width = shape

    def gains(rows):
        exponents = torch.rand(
            *batch, -(-height // rows), -(-width // 128), generator=generator, device=device
        )
        return spread(4**exponents, (rows, 128), height, width)

    return torch.randn(shape, generator=generator, device=device) * gains(1) * gains(128) / 4


def spread(scale, block, height, width):
    return scale.repeat_interleave(block[0], -2)[..., :height, :].repeat_interleave(128, -1)[..., :width]


def quantized(x, block=ROWS):
    """Through the reference: a GEMM's test then neither depends on nor compiles a quantizer."""
    with force_tier(Tier.REFERENCE):
        return quantize(x, block)


def operand(*shape, block=ROWS, seed=0, device="cpu"):
    return quantized(uneven(*shape, seed=seed, device=device), block)


def exact(q):
    """What `q` stands for, in fp64."""
    return q.data.float().double() * spread(q.scale.double(), q.block, *q.shape[-2:])


def assert_product(actual, a, b, added=None):
    """Each element of `actual` is a @ b.T (+ added), for fp64 a and b, up to its dtype's rounding."""
    expected = a @ b.T
    assert actual.shape == expected.shape
    if actual.numel() == 0:
        return
    info = torch.finfo(actual.dtype)
    rounding = info.eps / 2 * expected.abs().clamp(min=info.smallest_normal)
    if added is not None:
        expected += added.double()
        rounding += info.eps / 2 * expected.abs()
    excess = ((actual.double() - expected).abs() - rounding).clamp(min=0)
    error = excess / (a.square() @ b.square().T).sqrt().clamp(min=1e-100)
    largest, rms = SUM_ERROR[actual.device.type]
    wrong = (~(error <= largest)).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} wrong, {wrong[0].tolist()} to {wrong[-1].tolist()}, by {error.max()}"
    )
    assert error.square().mean().sqrt() <= rms


@contextlib.contextmanager
def fenced(*shape, dtype=torch.bfloat16, device="cpu", margin=8):
    """Yields an output full of UNTOUCHED inside a larger buffer, whose rest must stay as it is."""
    *batch, height, width = shape
    size = (*batch, height + 2 * margin, width + 2 * margin)
    buffer = torch.full(size, UNTOUCHED, dtype=dtype, device=device)
    out = buffer[..., margin : margin + height, margin : margin + width]
    yield out
    outside = buffer != UNTOUCHED
    outside[..., margin : margin + height, margin : margin + width] = False
    assert not outside.any(), f"written outside the output, first at {outside.nonzero()[0].tolist()}"


def each_tiling(block):
    """Makes every GEMM take each of the Hopper kernel's tilings in turn, rather than an earlier plan."""
    return [
        mock.patch.multiple(blockwise, choose_tiling=mock.Mock(return_value=(tiling, 1)), _planned=Memo())
        for tiling in TILINGS[block == ROWS]
    ]


def captured(call):
    """`call` as a CUDA graph, and its result, which each replay overwrites."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def compiled(function, device):
    """Inductor's C++ takes too long for a test on the CPU; the graph is traced and functionalized alike."""
    return torch.compile(
        function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
