"""SwiGLU as the end of the Hopper GEMM, so that gate and up never reach memory in 16 bits.

A warpgroup's two panels are the same 128 columns of gate and of up. It rounds them to BF16 first, which
gives the very bits of the separate kernel.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from galore_fp8.kernels.fp8.forms import block_scale
from galore_fp8.kernels.gemm.hopper import tma_store
from galore_fp8.kernels.layers.swiglu import gated


@gluon.jit
def store_gated(totals, output, place, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Write gate, up and inner as FP8 rows. The GEMM's output is the first two, and its second one inner."""
    staging, out_map, N, inner_map, scales = output[0], output[1], output[5], output[6], output[7]
    gate_up_scales, inner_scales, stride = scales
    row, column, last = place[0], place[1] // 2, place[3]
    first, second = staging.index(2 * GROUP), staging.index(2 * GROUP + 1)
    gate = _in_bf16(totals[0])
    gate_scale = _store_codes(gate, first, out_map, row, column, 0)
    up = _in_bf16(totals[1])
    up_scale = _store_codes(up, second, out_map, row, N // 2 + column, 1)
    inner_scale = _store_codes(gated(gate, up), first, inner_map, row, column, 1)
    # These come last, since each fence above would wait for them.
    rows = row + gl.arange(0, 64, gate_scale.type.layout)
    at = column // 128 * stride + rows
    gl.store(gate_up_scales + at, gate_scale, mask=rows < last)
    gl.store(gate_up_scales + N // 256 * stride + at, up_scale, mask=rows < last)
    gl.store(inner_scales + at, inner_scale, mask=rows < last)


@gluon.jit
def _in_bf16(x):
    """Two at a time. The compiler's own cast takes one, on the unit that the sigmoid needs."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 pair; cvt.rn.bf16x2.f32 pair, $3, $2; "
        "shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }",
        "=r,=r,r,r", [x], gl.float32, is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def _store_codes(panel, buffer, out_map, row, column, PENDING: gl.constexpr):
    """Returns the rows' scales. The last `PENDING` stores do not read `buffer`."""
    scale, inverse = block_scale(gl.max(gl.abs(panel), 1), False)
    codes = (panel * inverse[:, None]).to(buffer.dtype)
    tma.store_wait(PENDING)
    buffer.store(codes)
    hopper.fence_async_shared()
    tma_store(out_map, [row, column], buffer)
    return scale
