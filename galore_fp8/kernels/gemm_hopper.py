"""The blockwise FP8 GEMM for Hopper: a persistent, warp-specialised Gluon kernel.

One warp streams blocks of K into a ring of shared-memory stages by TMA. One or two warpgroups each own a
slab of 64 rows: they multiply a block on the tensor cores, 128 columns (a panel) at a time, and promote
the partial sum into fp32 with its scales. While one warpgroup promotes, the other keeps the tensor cores
busy. Dense, grouped and split-K launches differ only in their spans (see `gemm_schedule`).
"""

from __future__ import annotations

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from galore_fp8.kernels.gemm_schedule import span_at, span_count, span_tiles, tile_at

# Triton 3.8 renamed the copies and 3.9 dropped the old names.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def _tma_add(descriptor, coordinates, source, _semantic=None):
    """Triton 3.6 compiles TMA's reducing store, and has no Gluon name for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _produce(
    sources, ring, sizes, bounds, owners,
    LAYOUT: gl.constexpr, ZERO_REST: gl.constexpr, SLABS: gl.constexpr, PANELS: gl.constexpr,
    BAND: gl.constexpr, ROW_SCALED: gl.constexpr,
):  # fmt: skip
    a, b, a_scale, b_scale, a_scale_stride, b_scale_stride = sources
    a_ring, b_ring, a_scale_ring, b_scale_ring, full, empty = ring
    M, N, K, spans, _ = sizes
    BYTES: gl.constexpr = SLABS * 64 * (128 + 4) + PANELS * 128 * (128 + 4 * ROW_SCALED)
    tile = gl.program_id(0)
    stage = 0
    phase = 1
    for span in range(span_count(spans, owners)):
        first, last, k_first, k_last, a_index, b_index, _out = span_at(
            span, sizes, bounds, owners, LAYOUT, ZERO_REST
        )
        origin, down, across = span_tiles(first, last, N, 64 * SLABS, 128 * PANELS)
        while tile < down * across:
            tile_row, tile_column = tile_at(tile, down, across, BAND)
            row, column = origin + tile_row * 64 * SLABS, tile_column * 128 * PANELS
            for block in range(k_first, k_last):
                mbarrier.wait(empty.index(stage), phase)
                arrived = full.index(stage)
                mbarrier.expect(arrived, BYTES)
                for slab in gl.static_range(SLABS):
                    slot, at = stage * SLABS + slab, row + 64 * slab
                    tma_load(a, [a_index * M + at, block * 128], arrived, a_ring.index(slot))
                    at += (a_index * gl.cdiv(K, 128) + block) * a_scale_stride
                    tma_load(a_scale, [at], arrived, a_scale_ring.index(slot))
                for panel in gl.static_range(PANELS):
                    slot, at = stage * PANELS + panel, column + 128 * panel
                    tma_load(b, [b_index * N + at, block * 128], arrived, b_ring.index(slot))
                    if ROW_SCALED:
                        at += (b_index * gl.cdiv(K, 128) + block) * b_scale_stride
                        tma_load(b_scale, [at], arrived, b_scale_ring.index(slot))
                stage, phase = _advance(stage, phase, full.shape[0])
            tile += gl.num_programs(0)
        tile -= down * across


@gluon.jit
def _promote(total, partial, a_scale, b_scale, ROW_SCALED: gl.constexpr):
    """total += partial × scales. Impure, or the compiler sinks it past the next product and spills."""
    if ROW_SCALED:
        return gl.inline_asm_elementwise(
            "{ .reg .f32 scale; mul.f32 scale, $2, $3; fma.rn.f32 $0, $1, scale, $4; }", "=f,f,f,f,0",
            [partial, a_scale[:, None], b_scale[None, :], total], gl.float32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        return gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,0",
            [partial, (a_scale * b_scale)[:, None], total], gl.float32, is_pure=False, pack=1,
        )  # fmt: skip


@gluon.jit
def _multiply(
    ring, stage, phase, b_scale, scale_rows, k_first, k_last,
    SLAB: gl.constexpr, SLABS: gl.constexpr, PANELS: gl.constexpr, ROW_SCALED: gl.constexpr,
    A_IN_REGISTERS: gl.constexpr,
):  # fmt: skip
    """The main loop: one slab of one tile. Returns its panels [64, 128] and the place in the ring."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    a_ring, b_ring, a_scale_ring, b_scale_ring, full, empty = ring
    totals = (gl.zeros((64, 128), gl.float32, MMA),) * PANELS
    partial = gl.zeros((64, 128), gl.float32, MMA)
    # False, but not to the compiler: every product then reuses the registers of `partial`.
    keep_partial = k_last < 0
    if not ROW_SCALED:
        upcoming = [gl.load(b_scale + at + k_first, mask=k_first < k_last) for at in scale_rows]
    for block in range(k_first, k_last):
        if not ROW_SCALED:
            panel_scales = upcoming
        mbarrier.wait(full.index(stage), phase)
        left = a_ring.index(stage * SLABS + SLAB)
        if A_IN_REGISTERS:
            left = left.load(gl.DotOperandLayout(0, MMA, 4))
        promoted = ()
        for panel in gl.static_range(PANELS):
            right = b_ring.index(stage * PANELS + panel).permute((1, 0))
            product = hopper.warpgroup_mma(left, right, partial, use_acc=keep_partial, is_async=True)
            # The scales load while the tensor cores work.
            if panel == 0:
                row_scale = a_scale_ring.index(stage * SLABS + SLAB).load(gl.SliceLayout(1, MMA))
                if not ROW_SCALED:
                    upcoming = [
                        gl.load(b_scale + at + gl.minimum(block + 1, k_last - 1)) for at in scale_rows
                    ]
            if ROW_SCALED:
                column_scale = b_scale_ring.index(stage * PANELS + panel).load(gl.SliceLayout(0, MMA))
            else:
                column_scale = panel_scales[panel]
            partial = hopper.warpgroup_mma_wait(0, deps=[product])
            if panel == PANELS - 1:
                mbarrier.arrive(empty.index(stage))
            promoted += (_promote(totals[panel], partial, row_scale, column_scale, ROW_SCALED),)
        totals = promoted
        stage, phase = _advance(stage, phase, full.shape[0])
    return totals, stage, phase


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
def _store_masked(
    staged, target, row, column, first, last, N, ACCUMULATE: gl.constexpr, VECTOR: gl.constexpr
):
    """Copy a staged piece with ordinary stores: for a group's edge, or an output that TMA cannot address."""
    out, stride = target
    WIDTH: gl.constexpr = staged.shape[1]
    LANES: gl.constexpr = min(WIDTH // VECTOR, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
    columns = column + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    for start in gl.static_range(0, 64, 16):
        rows = row + start + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        pointers = out + rows.to(gl.int64)[:, None] * (stride // VECTOR * VECTOR) + columns[None, :]
        inside = ((rows >= first) & (rows < last))[:, None] & (columns < N // VECTOR * VECTOR)[None, :]
        values = staged.slice(start, 16).load(LAYOUT)
        if ACCUMULATE:
            values = values.to(gl.float32) + gl.load(pointers, mask=inside).to(gl.float32)
        gl.store(pointers, values, mask=inside)


@gluon.jit
def _consume(
    ring, staging, b_scale, out_map, target, sizes, out_rows, bounds, owners,
    LAYOUT: gl.constexpr, ZERO_REST: gl.constexpr, SLABS: gl.constexpr, PANELS: gl.constexpr,
    BAND: gl.constexpr, ROW_SCALED: gl.constexpr, ACCUMULATE: gl.constexpr, A_IN_REGISTERS: gl.constexpr,
    SLAB: gl.constexpr,
):  # fmt: skip
    _, N, K, spans, _ = sizes
    BUFFERS: gl.constexpr = staging.shape[0] // SLABS
    WIDTH: gl.constexpr = staging.shape[2]
    tile = gl.program_id(0)
    stage = 0
    phase = 0
    for span in range(span_count(spans, owners)):
        first, last, k_first, k_last, _a, b_index, out_index = span_at(
            span, sizes, bounds, owners, LAYOUT, ZERO_REST
        )
        origin, down, across = span_tiles(first, last, N, 64 * SLABS, 128 * PANELS)
        while tile < down * across:
            tile_row, tile_column = tile_at(tile, down, across, BAND)
            scale_rows = ()
            for panel in gl.static_range(PANELS):
                scale_row = gl.minimum(tile_column * PANELS + panel, gl.cdiv(N, 128) - 1)
                scale_rows += ((b_index * gl.cdiv(N, 128) + scale_row) * gl.cdiv(K, 128),)
            totals, stage, phase = _multiply(
                ring, stage, phase, b_scale, scale_rows, k_first, k_last,
                SLAB, SLABS, PANELS, ROW_SCALED, A_IN_REGISTERS,
            )  # fmt: skip

            shift = out_index * out_rows
            row = shift + origin + (tile_row * SLABS + SLAB) * 64
            pieces = ()
            for panel in gl.static_range(PANELS):
                pieces += _pieces(totals[panel].to(staging.dtype), WIDTH)
            for piece in gl.static_range(len(pieces)):
                column = tile_column * 128 * PANELS + piece * WIDTH
                staged = staging.index(SLAB * BUFFERS + piece % BUFFERS)
                if out_map is None:
                    staged.store(pieces[piece])
                    _store_masked(staged, target, row, column, shift + first, shift + last, N, ACCUMULATE, 1)
                elif LAYOUT == "dense" or (row >= shift + first and row + 64 <= shift + last):
                    tma.store_wait(BUFFERS - 1)
                    staged.store(pieces[piece])
                    hopper.fence_async_shared()
                    if ACCUMULATE:
                        tma_add(out_map, [row, column], staged)
                    else:
                        tma_store(out_map, [row, column], staged)
                else:
                    tma.store_wait(0)
                    staged.store(pieces[piece])
                    _store_masked(
                        staged, target, row, column, shift + first, shift + last, N, ACCUMULATE, WIDTH // 8
                    )
            tile += gl.num_programs(0)
        tile -= down * across
    tma.store_wait(0)


@gluon.jit(
    do_not_specialize=[
        "a_scale_stride", "b_scale_stride", "out_stride", "out_rows", "M", "N", "K", "spans", "groups"
    ]
)  # fmt: skip
def fp8_gemm_hopper(
    a, b, a_scale, b_scale, out_map, out, bounds, owners,
    a_scale_stride, b_scale_stride, out_stride, out_rows, M, N, K, spans, groups,
    LAYOUT: gl.constexpr, ZERO_REST: gl.constexpr, SLABS: gl.constexpr, PANELS: gl.constexpr,
    BAND: gl.constexpr, ROW_SCALED: gl.constexpr, ACCUMULATE: gl.constexpr, A_IN_REGISTERS: gl.constexpr,
    STAGES: gl.constexpr, BUFFERS: gl.constexpr, STAGING_LAYOUT: gl.constexpr, REGISTERS: gl.constexpr,
):  # fmt: skip
    OUT: gl.constexpr = out.dtype.element_ty
    staging = gl.allocate_shared_memory(
        OUT, [SLABS * BUFFERS, 64, 1024 // OUT.primitive_bitwidth], STAGING_LAYOUT
    )
    a_ring = gl.allocate_shared_memory(a.dtype, [STAGES * SLABS, 64, 128], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [STAGES * PANELS, 128, 128], b.layout)
    a_scale_ring = gl.allocate_shared_memory(gl.float32, [STAGES * SLABS, 64], a_scale.layout)
    b_scale_ring = a_scale_ring
    if ROW_SCALED:
        b_scale_ring = gl.allocate_shared_memory(gl.float32, [STAGES * PANELS, 128], b_scale.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=SLABS)
    hopper.fence_async_shared()

    ring = (a_ring, b_ring, a_scale_ring, b_scale_ring, full, empty)
    sizes = (M, N, K, spans, groups)
    sources = (a, b, a_scale, b_scale, a_scale_stride, b_scale_stride)
    target = (out, out_stride)
    if SLABS == 2:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        ring,
                        staging,
                        b_scale,
                        out_map,
                        target,
                        sizes,
                        out_rows,
                        bounds,
                        owners,
                        LAYOUT,
                        ZERO_REST,
                        SLABS,
                        PANELS,
                        BAND,
                        ROW_SCALED,
                        ACCUMULATE,
                        A_IN_REGISTERS,
                        0,
                    ),
                ),
                (
                    _consume,
                    (
                        ring,
                        staging,
                        b_scale,
                        out_map,
                        target,
                        sizes,
                        out_rows,
                        bounds,
                        owners,
                        LAYOUT,
                        ZERO_REST,
                        SLABS,
                        PANELS,
                        BAND,
                        ROW_SCALED,
                        ACCUMULATE,
                        A_IN_REGISTERS,
                        1,
                    ),
                ),
                (
                    _produce,
                    (
                        sources,
                        ring,
                        sizes,
                        bounds,
                        owners,
                        LAYOUT,
                        ZERO_REST,
                        SLABS,
                        PANELS,
                        BAND,
                        ROW_SCALED,
                    ),
                ),
            ],
            [4, 1],
            [REGISTERS, 504 - 2 * REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        ring,
                        staging,
                        b_scale,
                        out_map,
                        target,
                        sizes,
                        out_rows,
                        bounds,
                        owners,
                        LAYOUT,
                        ZERO_REST,
                        SLABS,
                        PANELS,
                        BAND,
                        ROW_SCALED,
                        ACCUMULATE,
                        A_IN_REGISTERS,
                        0,
                    ),
                ),
                (
                    _produce,
                    (
                        sources,
                        ring,
                        sizes,
                        bounds,
                        owners,
                        LAYOUT,
                        ZERO_REST,
                        SLABS,
                        PANELS,
                        BAND,
                        ROW_SCALED,
                    ),
                ),
            ],
            [1],
            [336 - REGISTERS],
        )
