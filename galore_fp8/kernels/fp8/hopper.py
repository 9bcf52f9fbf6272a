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

from galore_fp8.kernels.fp8.forms import Forms, block_scale, store_scales, store_square_scale, store_values
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.gemm.schedule import tile_at
from galore_fp8.kernels.language import ceil_div
from galore_fp8.kernels.relaunch import launch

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
SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


def write_both_forms(
    load: Any,
    compute: Any,
    inputs: tuple[Any, ...],
    outputs: Sequence[Forms],
    *,
    registers: int,
    ahead: int = 1,
    band: int | None = None,
) -> None:
    """Fill `outputs`, of one shape. All have `columns`, and those with `rows` come first.

    Args:
        load: A Triton function (inputs, row, block, column) -> the tensors that a strip needs, with zeros
            past the edges.
        compute: A Triton function of those tensors -> one fp32 strip for each output.
        registers: For each thread, which decides how many tiles an SM has in flight.
        ahead: How many of a tile's four strips are loaded before their turn.
        band: Walk so many blocks of columns from top to bottom before the next, and not whole rows.
    """
    rows = tuple(forms.sinks()[1] for forms in outputs if forms.rows)
    columns = tuple(forms.sinks()[2] for forms in outputs)
    assert outputs[0].rows is not None
    height, width = outputs[0].rows.shape
    arguments: tuple[Any, ...]
    if outputs[0].rows.block == SQUARE_BLOCK:
        kernel, arguments = quantize_squares_kernel, (inputs, *rows, *columns, width, load, compute)
    else:
        kernel, arguments = both_forms_kernel, (inputs, rows, columns, width, load, compute, ahead, band)
    tiles = ceil_div(height, BLOCK) * ceil_div(width, BLOCK)
    launch(kernel, outputs[0].rows.data.device, tiles, *arguments, num_warps=8, maxnreg=registers)


@gluon.jit
def _tile_of_program(width):
    return gl.program_id(0) // gl.cdiv(width, 128), gl.program_id(0) % gl.cdiv(width, 128)


@gluon.jit
def _row_parked_at(place):
    """In this order, `ldmatrix` gives each thread 16 adjacent rows."""
    return (place & 0b1000001) + (place & 0b110) * 8 + (place & 0b111000) // 4


@gluon.jit
def _rows_of(strip):
    return _row_parked_at(strip * 32 + gl.arange(0, 32, gl.SliceLayout(1, STRIP)))


@gluon.jit
def _write_strip(tiles, strip, parked, rows, row_block, block, across):
    row = row_block * 128 + _rows_of(strip)
    for i in gl.static_range(len(parked)):
        parked[i].index(strip).store(tiles[i].to(gl.bfloat16))
    for i in gl.static_range(len(rows)):
        scale, inverse = block_scale(gl.max(gl.abs(tiles[i]), 1), False)
        store_values(tiles[i] * inverse[:, None], rows[i], 0, row, across, rows[i][2])
        store_scales(scale, rows[i], 0, row, block, rows[i][2])


def _name_in_profiles(variant: Any) -> str:
    return variant.constants["COMPUTE"].__name__.strip("_") + "_both_forms"


@gluon.jit(repr=_name_in_profiles)
def both_forms_kernel(
    inputs,
    rows,
    columns,
    width,
    LOAD: gl.constexpr,
    COMPUTE: gl.constexpr,
    AHEAD: gl.constexpr,
    BAND: gl.constexpr,
):
    parked = ()
    for _ in gl.static_range(len(columns)):
        parked += (gl.allocate_shared_memory(gl.bfloat16, [4, 32, 128], SWIZZLED),)
    row_block, block = _tile_of_program(width)
    if BAND is not None:
        blocks = gl.cdiv(width, 128)
        block, row_block = tile_at(gl.program_id(0), blocks, gl.num_programs(0) // blocks, BAND)
    across = block * 128 + gl.arange(0, 128, gl.SliceLayout(0, STRIP))

    loaded = ()
    for strip in gl.static_range(-AHEAD, 4):
        if strip + AHEAD < 4:
            loaded += (LOAD(inputs, row_block * 128 + _rows_of(strip + AHEAD), block, across),)
        if strip >= 0:
            _write_strip(COMPUTE(*loaded[strip]), strip, parked, rows, row_block, block, across)

    column = block * 128 + gl.arange(0, 128, gl.SliceLayout(1, TRANSPOSED))
    along = row_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, TRANSPOSED))
    for i in gl.static_range(len(columns)):
        tile = _transposed(parked[i]._reinterpret(gl.bfloat16, [128, 128], SWIZZLED))
        _write_columns(tile, columns[i], column, along, row_block, block)


@gluon.jit
def _write_columns(tile, sink, column, along, row_block, block):
    if len(sink) > 6:
        scale, inverse = block_scale(gl.max(gl.max(gl.abs(tile), 1), 0), False)
        store_values(tile * inverse, sink, 0, column, along, sink[2])
        store_square_scale(scale, sink, 0, block, row_block)
    else:
        scale, inverse = block_scale(gl.max(gl.abs(tile), 1), False)
        store_values(tile * inverse[:, None], sink, 0, column, along, sink[2])
        store_scales(scale, sink, 0, column, row_block, sink[2])


@gluon.jit
def _transposed(parked):
    tile = parked.permute((1, 0)).load(PARKED)
    tile = tile.reshape((128, 2, 8, 4, 2)).permute((0, 1, 3, 2, 4)).reshape((128, 128))
    return gl.convert_layout(tile, TRANSPOSED, assert_trivial=True).to(gl.float32)


@gluon.jit
def quantize_squares_kernel(inputs, rows, columns, width, LOAD: gl.constexpr, COMPUTE: gl.constexpr):
    """One scale serves the whole tile, so here it cannot go in strips."""
    row_block, block = _tile_of_program(width)
    row = row_block * 128 + _row_parked_at(gl.arange(0, 128, gl.SliceLayout(1, STRIP)))
    across = block * 128 + gl.arange(0, 128, gl.SliceLayout(0, STRIP))
    (tile,) = COMPUTE(*LOAD(inputs, row, block, across))
    parked = gl.allocate_shared_memory(gl.bfloat16, [128, 128], SWIZZLED, tile.to(gl.bfloat16))
    scale, inverse = block_scale(gl.max(gl.max(gl.abs(tile), 1), 0), False)
    store_values(parked.load(STRIP).to(gl.float32) * inverse, rows, 0, row, across, rows[2])
    store_square_scale(scale, rows, 0, row_block, block)

    column = block * 128 + gl.arange(0, 128, gl.SliceLayout(1, TRANSPOSED))
    along = row_block * 128 + gl.arange(0, 128, gl.SliceLayout(0, TRANSPOSED))
    store_values(_transposed(parked) * inverse, columns, 0, column, along, columns[2])
    store_square_scale(scale, columns, 0, block, row_block)
