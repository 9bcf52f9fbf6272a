"""The epilogue of the Hopper GEMM: a panel goes through shared memory in pieces 128 bytes wide."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from galore_fp8.kernels.gluon_compat import tma_add, tma_store


@gluon.jit
def store_panel(total, output, place, INDEX: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Write a warpgroup's panel number `INDEX`, [64, 128].

    `place` is the row and column of its first panel, and the range of rows that it may write.
    """
    staging, out_map = output[0], output[1]
    row, column, first, last = place
    row, column = row + INDEX % PLAN.down * 64, column + INDEX % PLAN.across * 128
    WIDTH: gl.constexpr = staging.shape[2]
    buffers = [staging.index(GROUP * PLAN.buffers + i) for i in (0, 1)[: PLAN.buffers]]
    pieces = _pieces(total.to(staging.dtype), WIDTH)
    for start in gl.static_range(0, len(pieces), PLAN.buffers):
        tma.store_wait(0)
        for i in gl.static_range(PLAN.buffers):
            buffers[i].store(pieces[start + i])
        at = column + start * WIDTH
        if out_map is None:
            for i in gl.static_range(PLAN.buffers):
                _store_masked(buffers[i], output, row, at + i * WIDTH, first, last, PLAN.accumulate, 1)
        elif not PLAN.has_edges or (row >= first and row + 64 <= last):
            hopper.fence_async_shared()
            for i in gl.static_range(PLAN.buffers):
                if PLAN.accumulate:
                    tma_add(out_map, [row, at + i * WIDTH], buffers[i])
                else:
                    tma_store(out_map, [row, at + i * WIDTH], buffers[i])
        else:
            for i in gl.static_range(PLAN.buffers):
                _store_masked(
                    buffers[i], output, row, at + i * WIDTH, first, last, PLAN.accumulate, WIDTH // 8
                )


@gluon.jit
def _halves(x):
    return x.reshape((x.shape[0], 2, x.shape[1] // 2)).permute((0, 2, 1)).split()


@gluon.jit
def _pieces(panel, WIDTH: gl.constexpr):
    left, right = _halves(panel)
    if WIDTH == 64:
        return left, right
    else:
        return _halves(left) + _halves(right)


@gluon.jit
def _store_masked(staged, output, row, column, first, last, ACCUMULATE: gl.constexpr, VECTOR: gl.constexpr):
    """Copy a staged piece with ordinary stores: for a group's edge, or an output that TMA cannot address."""
    _, _, out, stride, _, N = output
    WIDTH: gl.constexpr = staged.shape[1]
    LANES: gl.constexpr = min(WIDTH // VECTOR, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
    # Rounding to `VECTOR` changes nothing, and tells the compiler that it may store that many at once.
    columns = column // VECTOR * VECTOR + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    for start in gl.static_range(0, 64, 16):
        rows = row + start + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        pointers = out + rows.to(gl.int64)[:, None] * (stride // VECTOR * VECTOR) + columns[None, :]
        inside = ((rows >= first) & (rows < last))[:, None] & (columns < N // VECTOR * VECTOR)[None, :]
        values = staged.slice(start, 16).load(LAYOUT)
        if ACCUMULATE:
            values = values.to(gl.float32) + gl.load(pointers, mask=inside).to(gl.float32)
        gl.store(pointers, values, mask=inside)
