"""Launching the Hopper GEMM: TMA descriptors, and a repacking of operands that TMA cannot address."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout, constexpr
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from galore_fp8.kernels.dispatch import free_multiprocessors
from galore_fp8.kernels.fp8.quantized import BLOCK, ROW_BLOCK, Quantized
from galore_fp8.kernels.gemm.hopper import fp8_gemm_hopper
from galore_fp8.kernels.gemm.hopper_swiglu import store_gated
from galore_fp8.kernels.gemm.schedule import Layout, Problem, Tiling
from galore_fp8.kernels.language import ceil_div, round_up
from galore_fp8.kernels.relaunch import Launch, launch

SCALE_LAYOUT = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
MATRIX_LAYOUTS = {
    size: NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * size) for size in (1, 2, 4)
}


class GemmPlan:
    """All that the kernel is specialised on, as one argument whose attributes are compile-time constants."""

    def __init__(self, tiling: Tiling, **problem: object) -> None:
        fields = vars(tiling) | problem
        vars(self).update({name: constexpr(value) for name, value in fields.items()})
        self.traits = "_".join(map(str, fields.values()))

    def __repr__(self) -> str:  # Triton's cache key
        return self.traits


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks would repeat those made here, at a fifth of a launch's time on the host."""

    @property
    def traits(self) -> tuple[object, ...]:  # the layout follows from these
        return self.base.dtype, *self.block_shape


_plan = functools.cache(GemmPlan)


def launch_gated(
    a: Quantized, b: Quantized, offsets: Tensor | None, gate_up: Quantized, inner: Quantized, tiling: Tiling
) -> None:
    """`gate_up` = a bᵀ, and its SwiGLU `inner`. Both are fresh, with a scale for each row's 128 values.

    Any `offsets` give each matrix of b its rows of a, in whole tiles.
    """
    inner_map = _matrix_map(inner.data[None], len(inner.data), 64)
    pairs = (store_gated, inner_map, (gate_up.scale, inner.scale, inner.scale.stride(1)))
    layout: Layout = "dense" if offsets is None else "offsets"
    launch_hopper(Problem(layout, a.as_stack(), b.as_stack(), gate_up.data[None], offsets), tiling, pairs)


def launch_rotated(
    a: Quantized, b: Quantized, out: Tensor, tables: Sequence[Tensor], columns: int, tiling: Tiling
) -> None:
    """A fresh BF16 `out` = a bᵀ, with RoPE's cos and sin `tables` applied to its first `columns`."""
    problem = Problem("dense", a.as_stack(), b.as_stack(), out[None])
    launch_hopper(problem, tiling, rotary=(*tables, len(tables[0]), columns))


def launch_hopper(
    problem: Problem, tiling: Tiling, pairs: Sequence[Any] = (None,) * 3, rotary: Sequence[Any] | None = None
) -> Launch | None:
    """Returns the same launch for other operands that are laid out alike, if this one was all it took."""
    a, b, out = problem.a, problem.b, problem.out
    sizes = M, N, _, spans, _ = problem.sizes
    out_rows = _rows_between_matrices(out)
    if out_rows is None:
        packed = out.new_empty(out.shape).copy_(out)
        launch_hopper(dataclasses.replace(problem, out=packed), tiling)
        out.copy_(packed)
        return None
    row_scaled = b.block == ROW_BLOCK
    a_scale, a_scale_stride = _scale_map(a, 64)
    b_scale, b_scale_stride = _scale_map(b, BLOCK) if row_scaled else (b.scale.contiguous(), 0)
    out_map = None
    if _is_aligned(out) and N * out.itemsize % 16 == 0:
        out_map = _matrix_map(out, (out.shape[0] - 1) * out_rows + M, 64)
    most_tiles = spans * ceil_div(M, tiling.rows) * ceil_div(N, tiling.columns)
    programs = min(most_tiles, free_multiprocessors(out.device))
    if problem.layout == "dense":  # as few as need no further wave: idle SMs leave their power to the others
        programs = ceil_div(most_tiles, ceil_div(most_tiles, programs))
    plan = _plan(
        tiling, layout=problem.layout, zero_rest=problem.zero_rest, accumulate=problem.accumulate,
        row_scaled=row_scaled, half_head=rotary and rotary[0].shape[1],
        # Whether a tile can reach into the rows of another span.
        has_edges=M % tiling.rows > 0 if problem.layout == "depth" else problem.layout != "dense",
    )  # fmt: skip
    tensors = (_data_map(a, 64), _data_map(b, BLOCK), a_scale, b_scale, out_map, out)
    strides = (a_scale_stride, b_scale_stride, out.stride(1), out_rows)
    rest = (problem.bounds, problem.owners, *strides, *sizes, plan, *pairs, rotary)
    again = launch(fp8_gemm_hopper, out.device, programs, *tensors, *rest, num_warps=4, maxnreg=168)
    sources = (a.data, b.data, a.scale, b.scale, out, out)
    as_given = all(x is y or getattr(x, "base", None) is y for x, y in zip(tensors, sources, strict=True))
    return _repeater(again, tensors, rest) if again and as_given and problem.layout == "dense" else None


def _repeater(again: Launch, tensors: Sequence[Any], rest: Sequence[Any]) -> Launch:
    """It keeps what the descriptors say, and none of their tensors."""
    maps = [
        (x.shape, x.strides, x.block_shape, x.layout) if isinstance(x, Descriptor) else None for x in tensors
    ]

    def repeat(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor) -> None:
        pairs = zip((a, b, a_scale, b_scale, out, out), maps, strict=True)
        again(*[x if fields is None else Descriptor(x, *fields) for x, fields in pairs], *rest)

    return repeat


def _rows_between_matrices(stack: Tensor) -> int | None:
    """The kernel sees a stack as one tall row-major matrix. None if it is not one."""
    (count, height, width), (between, stride, step) = stack.shape, stack.stride()
    if step != 1 or stride < width:
        return None
    if count == 1:
        return height
    return between // stride if between % stride == 0 else None


def _is_aligned(stack: Tensor) -> bool:
    return stack.data_ptr() % 16 == 0 and stack.stride(1) * stack.itemsize % 16 == 0


def _matrix_map(stack: Tensor, height: int, box_rows: int) -> Descriptor:
    """Boxes 128 bytes wide. TMA reads zeros past the edges and writes nothing there."""
    size = stack.itemsize
    return Descriptor(
        stack, [height, stack.shape[2]], [stack.stride(1), 1], [box_rows, 128 // size], MATRIX_LAYOUTS[size]
    )


def _data_map(q: Quantized, box_rows: int) -> Descriptor:
    data, (count, height, _) = q.data, q.shape
    if _rows_between_matrices(data) != height or not _is_aligned(data):
        data = Quantized.empty(q.shape, q.block, data.device).data.copy_(data)
    return _matrix_map(data, count * height, box_rows)


def _scale_map(q: Quantized, box: int) -> tuple[Descriptor, int]:
    """1×128 scales as one vector in which a block of K's rows are adjacent, and the stride between blocks."""
    scale = q.scale
    count, height, blocks = scale.shape
    between, step, stride = scale.stride()
    if step != 1 or stride % 4 or scale.data_ptr() % 16 or (count > 1 and between != blocks * stride):
        stride = round_up(height, 4)
        scale = scale.new_empty(count, blocks, stride)[..., :height].mT.copy_(scale)
    length = (count * blocks - 1) * stride + height
    return Descriptor(scale, [length], [1], [box], SCALE_LAYOUT), stride
