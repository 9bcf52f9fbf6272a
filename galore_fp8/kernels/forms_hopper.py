"""Both FP8 forms of computed values, on Hopper: a Gluon kernel that transposes through shared memory.

Plain Triton must hold a tile's 128 rows in registers, which leaves too few warps to hide memory's latency.
Here the rows pass in strips. Each strip is quantized by rows and parked in shared memory in BF16, from
where `ldmatrix` reads the whole tile back transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from galore_fp8.kernels.forms import Forms, block_scale, store_scales, store_values
from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.quantized import BLOCK

STRIP = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [8, 1], [1, 0]))
# [column, parked row], as `ldmatrix.trans` deals it out; and the same values as [column, row].
PARKED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16], [0, 32], [0, 64], [64, 0]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0], [32, 0]],
        block_bases=[],
        shape=[128, 128],
    )
)
TRANSPOSED = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [8, 1], [1, 0]))
REGISTERS = {1: 80, 2: 128, 3: 128}


def write_both_forms(load: Any, compute: Any, inputs: tuple[Any, ...], outputs: Sequence[Forms]) -> None:
    """Fill `outputs`, of one shape. All have `columns`, and those with `rows` come first.

    Args:
        load: A Triton function (inputs, row, block, column) -> the tensors that a strip needs. It is called
            a strip ahead, and must give zeros for rows past the end.
        compute: A Triton function of those tensors -> one fp32 strip for each output.
    """
    sinks = [forms.sinks() for forms in outputs]
    assert outputs[0].rows is not None
    height, width = outputs[0].rows.shape
    both_forms_kernel[(ceil_div(height, BLOCK) * ceil_div(width, BLOCK),)](
        inputs, tuple(rows for _, rows, _ in sinks if rows), tuple(columns for _, _, columns in sinks), width,
        LOAD=load, COMPUTE=compute, num_warps=8, maxnreg=REGISTERS[len(outputs)],
    )  # fmt: skip


@gluon.jit
def _rows_of(strip):
    """The tile's rows that are parked from row 32 × `strip` on, so that a thread reads back 16 adjacent ones."""
    parked = strip * 32 + gl.arange(0, 32, gl.SliceLayout(1, STRIP))
    return (parked & 0b1000001) + (parked & 0b110) * 8 + (parked & 0b111000) // 4


@gluon.jit(repr=lambda launch: launch.constants["COMPUTE"].__name__.strip("_") + "_both_forms")
def both_forms_kernel(inputs, rows, columns, width, LOAD: gl.constexpr, COMPUTE: gl.constexpr):
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    parked = ()
    for _ in gl.static_range(len(columns)):
        parked += (gl.allocate_shared_memory(gl.bfloat16, [4, 32, 128], SWIZZLED),)
    row_block, block = gl.program_id(0) // gl.cdiv(width, 128), gl.program_id(0) % gl.cdiv(width, 128)
    across = block * 128 + gl.arange(0, 128, gl.SliceLayout(0, STRIP))

    upcoming = LOAD(inputs, row_block * 128 + _rows_of(0), block, across)
    for strip in range(4):
        loaded = upcoming
        if strip < 3:
            upcoming = LOAD(inputs, row_block * 128 + _rows_of(strip + 1), block, across)
        tiles = COMPUTE(*loaded)
        row = row_block * 128 + _rows_of(strip)
        for i in gl.static_range(len(columns)):
            parked[i].index(strip).store(tiles[i].to(gl.bfloat16))
        for i in gl.static_range(len(rows)):
            scale, inverse = block_scale(gl.max(gl.abs(tiles[i]), 1), False)
            store_values(tiles[i] * inverse[:, None], rows[i], 0, row, across, rows[i][2])
            store_scales(scale, rows[i], 0, row, block, rows[i][2])

    column = block * 128 + gl.arange(0, 128, gl.SliceLayout(1, TRANSPOSED))
    along = row_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, TRANSPOSED))
    for i in gl.static_range(len(columns)):
        tile = parked[i]._reinterpret(gl.bfloat16, [128, 128], SWIZZLED).permute((1, 0)).load(PARKED)
        tile = tile.reshape((128, 2, 8, 4, 2)).permute((0, 1, 3, 2, 4)).reshape((128, 128))
        tile = gl.convert_layout(tile, TRANSPOSED, assert_trivial=True).to(gl.float32)
        scale, inverse = block_scale(gl.max(gl.abs(tile), 1), False)
        store_values(tile * inverse[:, None], columns[i], 0, column, along, columns[i][2])
        store_scales(scale, columns[i], 0, column, row_block, columns[i][2])
