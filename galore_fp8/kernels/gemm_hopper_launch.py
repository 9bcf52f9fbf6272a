"""Launching the Hopper GEMM: TMA descriptors, and a repacking of operands that TMA cannot address."""

from __future__ import annotations

import dataclasses
import functools

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from galore_fp8.kernels.dispatch import multiprocessors
from galore_fp8.kernels.gemm_hopper import fp8_gemm_hopper
from galore_fp8.kernels.gemm_schedule import Problem
from galore_fp8.kernels.gemm_tiles import Tiling
from galore_fp8.kernels.language import ceil_div, round_up
from galore_fp8.kernels.quantized import BLOCK, ROW_BLOCK, Quantized

SCALE_LAYOUT = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
REGISTERS = 240


def launch_hopper(problem: Problem, tiling: Tiling) -> None:
    out = problem.out
    M, N, _, spans, _ = problem.sizes
    out_rows = _rows_between_matrices(out)
    if out_rows is None:
        packed = out.new_empty(out.shape).copy_(out)
        launch_hopper(dataclasses.replace(problem, out=packed), tiling)
        out.copy_(packed)
        return
    row_scaled = problem.b.block == ROW_BLOCK
    a_scale, a_scale_stride = _scale_map(problem.a, 64)
    b_scale, b_scale_stride = (
        _scale_map(problem.b, BLOCK) if row_scaled else (problem.b.scale.contiguous(), 0)
    )
    out_map = None
    if _is_aligned(out) and N * out.itemsize % 16 == 0:
        out_map = _matrix_map(out, (len(out) - 1) * out_rows + M, 64)
    most_tiles = spans * ceil_div(M, tiling.rows) * ceil_div(N, tiling.columns)
    fp8_gemm_hopper[(min(most_tiles, multiprocessors(out.device)),)](
        _data_map(problem.a, 64), _data_map(problem.b, BLOCK), a_scale, b_scale, out_map, out,
        problem.bounds, problem.owners, a_scale_stride, b_scale_stride, out.stride(1), out_rows, *problem.sizes,
        LAYOUT=problem.layout, ZERO_REST=problem.zero_rest, SLABS=tiling.slabs, PANELS=tiling.panels,
        BAND=tiling.band, ROW_SCALED=row_scaled, ACCUMULATE=problem.accumulate,
        A_IN_REGISTERS=tiling.a_in_registers, STAGES=tiling.stages,
        BUFFERS=tiling.buffers, STAGING_LAYOUT=_swizzled(out.itemsize), REGISTERS=REGISTERS, num_warps=4, maxnreg=168,
    )  # fmt: skip


@functools.cache
def _swizzled(itemsize: int) -> NVMMASharedLayout:
    return NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * itemsize, rank=2)


def _rows_between_matrices(stack: Tensor) -> int | None:
    """The kernel sees a stack as one tall row-major matrix. None if it is not one."""
    between, stride, step = stack.stride()
    if step != 1 or stride < stack.shape[2]:
        return None
    if len(stack) == 1:
        return stack.shape[1]
    return between // stride if between % stride == 0 else None


def _is_aligned(stack: Tensor) -> bool:
    return stack.data_ptr() % 16 == 0 and stack.stride(1) * stack.itemsize % 16 == 0


def _matrix_map(stack: Tensor, height: int, box_rows: int) -> TensorDescriptor:
    """Boxes 128 bytes wide. TMA reads zeros past the edges and writes nothing there."""
    box = [box_rows, 128 // stack.itemsize]
    return TensorDescriptor(
        stack, [height, stack.shape[2]], [stack.stride(1), 1], box, _swizzled(stack.itemsize)
    )


def _data_map(q: Quantized, box_rows: int) -> TensorDescriptor:
    data = q.data
    if _rows_between_matrices(data) != data.shape[1] or not _is_aligned(data):
        data = Quantized.empty(q.shape, q.block, data.device).data.copy_(data)
    return _matrix_map(data, data.shape[0] * data.shape[1], box_rows)


def _scale_map(q: Quantized, box: int) -> tuple[TensorDescriptor, int]:
    """1×128 scales as one vector in which a block of K's rows are adjacent, and the stride between blocks."""
    scale = q.scale
    count, height, blocks = scale.shape
    between, step, stride = scale.stride()
    if step != 1 or stride % 4 or scale.data_ptr() % 16 or (count > 1 and between != blocks * stride):
        stride = round_up(height, 4)
        scale = scale.new_empty(count, blocks, stride)[..., :height].mT.copy_(scale)
    length = (count * blocks - 1) * stride + height
    return TensorDescriptor(scale, [length], [1], [box], SCALE_LAYOUT), stride
