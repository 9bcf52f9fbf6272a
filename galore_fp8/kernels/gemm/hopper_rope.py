"""RoPE at the end of the Hopper GEMM, so that q and k reach memory only once.

A panel is turned where it waits in shared memory, in BF16. From there a thread can take the eight adjacent
columns that one load of the tables covers, and the result has the very bits of the separate kernel.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def load_angles(rotary, row, turns, HALF: gl.constexpr):
    """cos and sin [64, HALF] for the tokens from `row` on."""
    cosines, sines, length = rotary[0], rotary[1], rotary[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HALF, HALF // 8], [4, 1], [1, 0])
    positions = (row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))) % length
    at = positions[:, None] * HALF + gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(cosines + at, mask=turns), gl.load(sines + at, mask=turns)


@gluon.jit
def turn_staged(pieces, cos, sin):
    """The two `pieces` [64, 64] are the halves of one head, or else a head each."""
    LAYOUT: gl.constexpr = cos.type.layout
    left, right = pieces[0].load(LAYOUT), pieces[1].load(LAYOUT)
    if cos.shape[1] == 64:
        left, right = _turned(left, right, cos, sin)
    else:
        left, right = _turned_head(left, cos, sin), _turned_head(right, cos, sin)
    pieces[0].store(left)
    pieces[1].store(right)


@gluon.jit
def halves(x):
    """The left and the right half of a tile's columns."""
    return x.reshape((x.shape[0], 2, x.shape[1] // 2)).permute((0, 2, 1)).split()


@gluon.jit
def _turned(a, b, cos, sin):
    a, b, cos, sin = a.to(gl.float32), b.to(gl.float32), cos.to(gl.float32), sin.to(gl.float32)
    return (a * cos - b * sin).to(gl.bfloat16), (b * cos + a * sin).to(gl.bfloat16)


@gluon.jit
def _turned_head(head, cos, sin):
    a, b = halves(head)
    a = gl.convert_layout(a, cos.type.layout, assert_trivial=True)
    b = gl.convert_layout(b, cos.type.layout, assert_trivial=True)
    a, b = _turned(a, b, cos, sin)
    return gl.join(a, b).permute((0, 2, 1)).reshape((64, 64))
