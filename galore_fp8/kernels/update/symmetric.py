"""Products that are known to be symmetric, as all but the last of Newton-Schulz's are.

Only the tiles on and below the diagonal are computed, which is little more than half of them. Each is
stored twice.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.language import ceil_div, tl, triton

# Below this side the triangle saves few tiles, and cuBLAS takes the host less time to launch.
SMALLEST_SIDE = 1024
# Two programs fit on an SM, so one multiplies while the other stores.
TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}


@triton.jit
def _operand_tile(
    descriptor, matrix, line, k, LINES: tl.constexpr, DEPTH: tl.constexpr, K_MAJOR: tl.constexpr
):
    if K_MAJOR:
        tile = descriptor.load([matrix, line, k]).reshape(LINES, DEPTH)
    else:
        tile = descriptor.load([matrix, k, line]).reshape(DEPTH, LINES).T
    return tile


@triton.jit
def _symmetric_kernel(
    a, b, addend, out, mirror, side, depth, alpha, beta, diagonal,
    A_K_MAJOR: tl.constexpr, B_K_MAJOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Band i of ROWS rows has its tiles up to the end of its square on the diagonal."""
    RATIO: tl.constexpr = ROWS // COLUMNS
    matrix, square = tl.program_id(1), tl.program_id(0) // RATIO
    band = ((tl.sqrt(8.0 * square + 4.0) - 1) / 2).to(tl.int32)
    row, column = band * ROWS, (tl.program_id(0) - band * (band + 1) // 2 * RATIO) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, depth, DEPTH):
        left = _operand_tile(a, matrix, row, k, ROWS, DEPTH, A_K_MAJOR)
        total = tl.dot(left, _operand_tile(b, matrix, column, k, COLUMNS, DEPTH, B_K_MAJOR).T, total)
    if addend is not None:
        total = (
            total * alpha + addend.load([matrix, row, column]).reshape(ROWS, COLUMNS).to(tl.float32) * beta
        )
        on_diagonal = row + tl.arange(0, ROWS)[:, None] == column + tl.arange(0, COLUMNS)[None, :]
        total = tl.where(on_diagonal, total + diagonal, total)
    result = total.to(out.dtype)
    if column < side:
        out.store([matrix, row, column], result.reshape(1, ROWS, COLUMNS))
    if column < row:
        mirror.store([matrix, column, row], result.T.reshape(1, COLUMNS, ROWS))


def symmetric_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for stacks [n, d, k] and [n, k, d] whose product is symmetric but for rounding."""
    return _launch(a, b, None) if _has_kernel(a, b) else a @ b


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Σ coefficients[i] · xⁱ for a stack of symmetric matrices, of degree 2 or 4.

    The latter takes two products: the square of a quadratic gives its three highest terms. So its last
    coefficient must be positive.
    """
    if len(coefficients) == 3:
        return _square_plus(x, coefficients[2], x, coefficients[1], coefficients[0])
    c0, c1, c2, c3, c4 = coefficients
    square = c4**0.5
    linear = c3 / (2 * square)
    constant = (c2 - linear**2) / (2 * square)
    root = _square_plus(x, square, x, linear, constant)
    return _square_plus(root, 1.0, x, c1 - 2 * linear * constant, c0 - constant**2)


def _square_plus(x: Tensor, square: float, addend: Tensor, linear: float, constant: float) -> Tensor:
    """square · x² + linear · addend + constant · I."""
    if _has_kernel(x, x):
        return _launch(x, x, addend, square, linear, constant)
    result = torch.baddbmm(addend, x, x, beta=linear, alpha=square)
    result.diagonal(dim1=1, dim2=2).add_(constant)
    return result


def _has_kernel(a: Tensor, b: Tensor) -> bool:
    """TMA wants every row to start on a multiple of 16 bytes."""
    is_dense = all((x.is_contiguous() or x.mT.is_contiguous()) and x.data_ptr() % 16 == 0 for x in (a, b))
    is_aligned = a.shape[1] % 8 == 0 and (a.shape[2] % 8 == 0 or (a.stride(1) == b.stride(2) == 1))
    fits = a.shape[1] >= SMALLEST_SIDE and a.dtype == torch.float16
    return fits and is_dense and is_aligned and tier(a.device) == Tier.HOPPER


def _launch(
    a: Tensor, b: Tensor, addend: Tensor | None, alpha: float = 1.0, beta: float = 0.0, diagonal: float = 0.0
) -> Tensor:
    from triton.tools.tensor_descriptor import TensorDescriptor

    def describe(stack: Tensor, rows: int, columns: int) -> TensorDescriptor:
        if not stack.is_contiguous():
            return describe(stack.mT, columns, rows)
        _, height, width = stack.shape
        return TensorDescriptor(stack, list(stack.shape), [height * width, width, 1], [1, rows, columns])

    (count, side, depth), rows, columns = a.shape, TILE["ROWS"], TILE["COLUMNS"]
    out, bands = a.new_empty(count, side, side), ceil_div(side, rows)
    with on_device(a.device):
        _symmetric_kernel[bands * (bands + 1) // 2 * (rows // columns), count](
            describe(a, rows, TILE["DEPTH"]), describe(b.mT, columns, TILE["DEPTH"]),
            None if addend is None else describe(addend.contiguous(), rows, columns),
            describe(out, rows, columns), describe(out, columns, rows), side, depth, alpha, beta, diagonal,
            a.is_contiguous(), b.mT.is_contiguous(), **TILE,
        )  # fmt: skip
    return out
