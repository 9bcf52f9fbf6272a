"""Ways to keep Hopper's memory busy while a kernel computes, starts or ends. None changes a result."""

from galore_fp8.kernels.language import tl, triton


@triton.jit
def prefetch(matrix, row, column, M, N, row_stride, column_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Start a tile on its way to L2, which takes no registers, so that a later load waits less for it."""
    STEP: tl.constexpr = 512 // matrix.dtype.element_ty.primitive_bitwidth
    place = tl.arange(0, ROWS * COLUMNS // STEP) * STEP
    rows, columns = tl.minimum(row + place // COLUMNS, M - 1), tl.minimum(column + place % COLUMNS, N - 1)
    lines = matrix + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit
def let_next_start():
    """Once every program has come here, the next kernel may start, if it is launched with `launch_pdl`."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous():
    """A kernel launched with `launch_pdl` must touch no memory before this, except to prefetch it."""
    tl.extra.cuda.gdc_wait()
