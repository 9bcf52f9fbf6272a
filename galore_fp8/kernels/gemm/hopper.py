"""The blockwise FP8 GEMM for Hopper: a persistent, warp-specialised Gluon kernel.

One warp streams blocks of K into a ring of shared-memory stages by TMA. One or two warpgroups multiply
them on the tensor cores, a panel of 64 × 128 at a time, and promote each partial sum into fp32 with its
scales. While one warpgroup promotes, the other keeps the tensor cores busy. So that this is enough,
everything else that a warpgroup does, storing its last panel included, waits until a product is in flight.

Dense, grouped and split-K launches differ only in their spans (see `schedule`). `PLAN` holds the
fields of a `Tiling`, and those that `hopper_launch` adds. With `PAIRS`, a tile's two panels are the same
columns of the two halves of N, and that function stores them together. With `rotary`, the first columns are
heads that RoPE turns.
"""

from __future__ import annotations

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from galore_fp8.kernels.gemm.hopper_rope import halves, load_angles, turn_staged
from galore_fp8.kernels.gemm.schedule import span_at, span_count, span_tiles, tile_at

# What Gluon names differently, or lacks, between Triton 3.6 and 3.9.
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def _tma_add(descriptor, coordinates, source, _semantic=None):
    """Triton 3.6 compiles TMA's reducing store, and has no Gluon name for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


# Named barriers, past those that Triton uses. Unlike an mbarrier, one takes each warp's arrival alone.
TURN = gl.constexpr(6)  # one a warpgroup: it may start a product
EMPTY = gl.constexpr(8)  # one a stage: it may be refilled


@gluon.jit
def _arrive(barrier, THREADS: gl.constexpr):
    gl.inline_asm_elementwise(
        "bar.arrive $1, $2;", "=r,r,r,~{memory}", [barrier, THREADS], gl.int32, False, 1
    )


@gluon.jit
def _wait(barrier, THREADS: gl.constexpr):
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r,~{memory}", [barrier, THREADS], gl.int32, False, 1)


@gluon.jit
def _produce(sources, ring, work, PLAN: gl.constexpr, PAIRS: gl.constexpr):
    a, b, a_scale, b_scale, a_scale_stride, b_scale_stride = sources
    a_ring, b_ring, a_scale_ring, b_scale_ring, full = ring
    sizes, bounds, owners = work
    M, N, K, spans, _ = sizes
    SLABS: gl.constexpr = PLAN.warpgroups * PLAN.down
    BYTES: gl.constexpr = SLABS * 64 * (128 + 4) + PLAN.across * 128 * (128 + 4 * PLAN.row_scaled)
    one = gl.arange(0, 1, gl.BlockedLayout([1], [32], [1], [0]))
    blocks = gl.cdiv(K, 128)
    tile = gl.program_id(0)
    stage = 0
    for span in range(span_count(spans, owners)):
        first, last, k_first, k_last, a_index, b_index, _out = span_at(
            span, sizes, bounds, owners, PLAN.layout, PLAN.zero_rest
        )
        origin, down, across = span_tiles(first, last, N, 64 * SLABS, 128 * PLAN.across)
        while tile < down * across:
            tile_row, tile_column = tile_at(tile, down, across, PLAN.band)
            row, column = origin + tile_row * 64 * SLABS, tile_column * 128 * PLAN.across
            apart = 128
            if PAIRS is not None:
                column, apart = tile_column * 128, N // 2
            for block in range(k_first, k_last):
                # One scale a panel is too little for TMA, and this warp has the time to fetch it.
                scales = ()
                for i in gl.static_range(0 if PLAN.row_scaled else PLAN.across):
                    at = b_index * gl.cdiv(N, 128) + gl.minimum(column + apart * i, N - 1) // 128
                    scales += (gl.load(b_scale + at * blocks + block + one),)
                _wait(EMPTY + stage, 128 * PLAN.warpgroups + 32)
                for i in gl.static_range(len(scales)):
                    b_scale_ring.index(stage * PLAN.across + i).store(scales[i])
                arrived = full.index(stage)
                mbarrier.expect(arrived, BYTES)
                for i in gl.static_range(SLABS):
                    slot, at = stage * SLABS + i, row + 64 * i
                    tma_load(a, [a_index * M + at, block * 128], arrived, a_ring.index(slot))
                    at += (a_index * blocks + block) * a_scale_stride
                    tma_load(a_scale, [at], arrived, a_scale_ring.index(slot))
                for i in gl.static_range(PLAN.across):
                    slot, at = stage * PLAN.across + i, column + apart * i
                    tma_load(b, [b_index * N + at, block * 128], arrived, b_ring.index(slot))
                    if PLAN.row_scaled:
                        at += (b_index * blocks + block) * b_scale_stride
                        tma_load(b_scale, [at], arrived, b_scale_ring.index(slot))
                stage = gl.where(stage == PLAN.stages - 1, 0, stage + 1)
            tile += gl.num_programs(0)
        tile -= down * across
    for stage in range(PLAN.stages):  # leave no barrier half reached
        _wait(EMPTY + stage, 128 * PLAN.warpgroups + 32)


@gluon.jit
def _promote(total, partial, a_scale, b_scale, ROW_SCALED: gl.constexpr):
    """total + partial × scales. Impure, or the compiler sinks it past the next product and spills."""
    if ROW_SCALED:
        return gl.inline_asm_elementwise(
            "{ .reg .f32 scaled; mul.f32 scaled, $1, $3; fma.rn.f32 $0, scaled, $2, $4; }", "=f,f,f,f,0",
            [partial, a_scale[:, None], b_scale[None, :], total], gl.float32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        return gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,0",
            [partial, (a_scale * b_scale)[:, None], total], gl.float32, is_pure=False, pack=1,
        )  # fmt: skip


@gluon.jit
def _slots(stage, panel: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Where in the rings a panel's operands and scales are."""
    a_slot = (stage * PLAN.warpgroups + GROUP) * PLAN.down + panel % PLAN.down
    return a_slot, stage * PLAN.across + panel % PLAN.across


@gluon.jit
def _multiply_block(
    state, ring, output, held_place, more, GROUP: gl.constexpr, PLAN: gl.constexpr, FIRST: gl.constexpr
):
    """Add a block of K that has arrived to the totals, and if there is `more`, wait for the next.

    A tile's `FIRST` block starts from zero, after storing the last total, which is the tile before's.
    Any other finds its first panel's scales in `state`.
    """
    a_ring, b_ring, a_scale_ring, b_scale_ring, full = ring
    stage, phase, totals, partial, a_scale, b_scale = state
    BY_ROW: gl.constexpr = gl.SliceLayout(1, partial.type.layout)
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, partial.type.layout) if PLAN.row_scaled else BY_ROW
    LAST: gl.constexpr = len(totals) - 1
    wraps = stage == PLAN.stages - 1
    next_stage, next_phase = gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)
    never = gl.num_programs(0) == 0  # unknown to the compiler, so every product reuses `partial`'s registers
    promoted = ()
    for i in gl.static_range(len(totals)):
        a_slot, b_slot = _slots(stage, i, GROUP, PLAN)
        left, right = a_ring.index(a_slot), b_ring.index(b_slot).permute((1, 0))
        if PLAN.takes_turns:
            _wait(TURN + GROUP, 256)
        product = hopper.warpgroup_mma(left, right, partial, use_acc=never, is_async=True)
        if PLAN.takes_turns:
            _arrive(TURN + 1 - GROUP, 256)
        if FIRST and i == 0 and held_place is not None and held_place[0] >= 0:
            store_panel(totals[LAST], output, held_place, LAST, GROUP, PLAN)
        if (FIRST or i > 0) and i < PLAN.down:
            a_scale = a_scale_ring.index(a_slot).load(BY_ROW)
        if (FIRST or i > 0) and i < PLAN.across:
            b_scale = b_scale_ring.index(b_slot).load(BY_COLUMN)
        if i == LAST:
            mbarrier.wait(full.index(next_stage), next_phase, pred=more)
            warpgroup_barrier()  # Triton would put one ahead of the next product, where it costs time
        partial = hopper.warpgroup_mma_wait(0, deps=[product])
        if i == LAST:
            _arrive(EMPTY + stage, 128 * PLAN.warpgroups + 32)
        total = gl.zeros_like(partial) if FIRST else totals[i]
        promoted += (_promote(total, partial, a_scale, b_scale, PLAN.row_scaled),)

    # These loads interleave with the promotion above. The `mov` keeps them from sinking into the next block.
    a_slot, b_slot = _slots(next_stage, 0, GROUP, PLAN)
    a_scale, b_scale = a_scale_ring.index(a_slot).load(BY_ROW), b_scale_ring.index(b_slot).load(BY_COLUMN)
    b_scale = gl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [b_scale], gl.float32, False, 1)
    return next_stage, next_phase, promoted, partial, a_scale, b_scale


@gluon.jit
def _consume(ring, output, work, GROUP: gl.constexpr, PLAN: gl.constexpr, PAIRS: gl.constexpr):
    LAST: gl.constexpr = PLAN.down * PLAN.across - 1
    MAY_LACK_K: gl.constexpr = PLAN.zero_rest or PLAN.layout == "depth"
    zeros = gl.zeros((64, 128), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
    sizes, bounds, owners = work
    for slot in range(PLAN.stages):
        _arrive(EMPTY + slot, 128 * PLAN.warpgroups + 32)
    if PLAN.takes_turns and GROUP == 1:
        _arrive(TURN, 256)
    tile = gl.program_id(0)
    stage, phase = 0, 0
    held, held_place = zeros, (-1, 0, 0, 0)
    for span in range(span_count(sizes[3], owners)):
        first, last, k_first, k_last, _a, _b, out_index = span_at(
            span, sizes, bounds, owners, PLAN.layout, PLAN.zero_rest
        )
        origin, down, across = span_tiles(
            first, last, sizes[1], 64 * PLAN.warpgroups * PLAN.down, 128 * PLAN.across
        )
        while tile < down * across:
            tile_row, tile_column = tile_at(tile, down, across, PLAN.band)
            shift = out_index * output[4]
            row = shift + origin + (tile_row * PLAN.warpgroups + GROUP) * 64 * PLAN.down
            place = (row, tile_column * 128 * PLAN.across, shift + first, shift + last)
            if MAY_LACK_K and k_first >= k_last:
                for i in gl.static_range(LAST + 1):
                    store_panel(zeros, output, place, i, GROUP, PLAN)
            else:
                mbarrier.wait(ring[4].index(stage), phase)
                warpgroup_barrier()
                state = (stage, phase, (held,) * (LAST + 1), zeros, 0, 0)
                state = _multiply_block(
                    state,
                    ring,
                    output,
                    held_place if PAIRS is None else None,
                    k_first + 1 < k_last,
                    GROUP,
                    PLAN,
                    True,
                )
                for block in range(k_first + 1, k_last):
                    state = _multiply_block(
                        state, ring, output, place, block + 1 < k_last, GROUP, PLAN, False
                    )
                stage, phase = state[0], state[1]
                if PAIRS is None:
                    for i in gl.static_range(LAST):
                        store_panel(state[2][i], output, place, i, GROUP, PLAN)
                    held, held_place = state[2][LAST], place
                else:
                    PAIRS(state[2], output, place, GROUP, PLAN)
            tile += gl.num_programs(0)
        tile -= down * across
    if PAIRS is None and held_place[0] >= 0:
        store_panel(held, output, held_place, LAST, GROUP, PLAN)
    if PLAN.takes_turns and GROUP == 0:
        _wait(TURN, 256)
    tma.store_wait(0)


SIZES = ["a_scale_stride", "b_scale_stride", "out_stride", "out_rows", "M", "N", "K", "spans", "groups"]


@gluon.jit(do_not_specialize=SIZES)
def fp8_gemm_hopper(
    a, b, a_scale, b_scale, out_map, out, bounds, owners,
    a_scale_stride, b_scale_stride, out_stride, out_rows, M, N, K, spans, groups, PLAN: gl.constexpr,
    PAIRS: gl.constexpr, second_map, scales, rotary,
):  # fmt: skip
    BITS: gl.constexpr = out.dtype.element_ty.primitive_bitwidth
    A_SLOTS: gl.constexpr = PLAN.stages * PLAN.warpgroups * PLAN.down
    B_SLOTS: gl.constexpr = PLAN.stages * PLAN.across
    staging = gl.allocate_shared_memory(
        out.dtype.element_ty,
        [PLAN.warpgroups * PLAN.buffers, 64, 1024 // BITS],
        gl.NVMMASharedLayout(128, BITS),
    )
    a_ring = gl.allocate_shared_memory(a.dtype, [A_SLOTS, 64, 128], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [B_SLOTS, 128, 128], b.layout)
    a_scale_ring = gl.allocate_shared_memory(gl.float32, [A_SLOTS, 64], a_scale.layout)
    if PLAN.row_scaled:
        b_scale_ring = gl.allocate_shared_memory(gl.float32, [B_SLOTS, 128], b_scale.layout)
    else:
        b_scale_ring = gl.allocate_shared_memory(
            gl.float32, [B_SLOTS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
        )
    full = gl.allocate_shared_memory(gl.int64, [PLAN.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(PLAN.stages):
        mbarrier.init(full.index(stage), count=1)
    hopper.fence_async_shared()

    sources = (a, b, a_scale, b_scale, a_scale_stride, b_scale_stride)
    ring = (a_ring, b_ring, a_scale_ring, b_scale_ring, full)
    output = (staging, out_map, out, out_stride, out_rows, N, second_map, scales, rotary)
    work = ((M, N, K, spans, groups), bounds, owners)
    if PLAN.warpgroups == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, output, work, 0, PLAN, PAIRS)),
                (_consume, (ring, output, work, 1, PLAN, PAIRS)),
                (_produce, (sources, ring, work, PLAN, PAIRS)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, output, work, 0, PLAN, PAIRS)),
                (_produce, (sources, ring, work, PLAN, PAIRS)),
            ],
            [1],
            [96],
        )


@gluon.jit
def store_panel(total, output, place, INDEX: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """Write a warpgroup's panel number `INDEX`, [64, 128], through shared memory in pieces 128 bytes wide.

    `place` is the row and column of its first panel, and the range of rows that it may write.
    """
    staging, out_map, rotary = output[0], output[1], output[8]
    row, column, first, last = place
    row, column = row + INDEX % PLAN.down * 64, column + INDEX % PLAN.across * 128
    WIDTH: gl.constexpr = staging.shape[2]
    buffers = [staging.index(GROUP * PLAN.buffers + i) for i in (0, 1)[: PLAN.buffers]]
    pieces = _pieces(total.to(staging.dtype), WIDTH)
    if rotary is not None:
        turns = column < rotary[3]
        cos, sin = load_angles(rotary, row, turns, PLAN.half_head)
    for start in gl.static_range(0, len(pieces), PLAN.buffers):
        tma.store_wait(0)
        for i in gl.static_range(PLAN.buffers):
            buffers[i].store(pieces[start + i])
        if rotary is not None and turns:
            turn_staged(buffers, cos, sin)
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
def _pieces(panel, WIDTH: gl.constexpr):
    left, right = halves(panel)
    if WIDTH == 64:
        return left, right
    else:
        return halves(left) + halves(right)


@gluon.jit
def _store_masked(staged, output, row, column, first, last, ACCUMULATE: gl.constexpr, VECTOR: gl.constexpr):
    """Copy a staged piece with ordinary stores: for a group's edge, or an output that TMA cannot address."""
    out, stride, N = output[2], output[3], output[5]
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
