"""One GaLore Adam step on one matrix: project the gradient down, run Adam, project up into the weight.

The left side is the right side on transposed views, so the kernels see only R [L, r] = G [L, S] Qᵀ.
"""

from typing import Literal

import torch
from torch import Tensor

from galore_fp8.kernels import stacks
from galore_fp8.kernels.dispatch import Tier, opaque, tier
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.product.kernel import launch_product, loop_arguments, tile_product
from galore_fp8.kernels.product.operands import (
    fp32_product,
    padded_empty,
    projection_operands,
    round_to_tf32,
    tf32_matmuls,
)
from galore_fp8.kernels.product.tiles import down_tiles, update_tiles
from galore_fp8.kernels.rounding import Seeds, checked_streams, round_reference
from galore_fp8.kernels.update.adam import advance, advance_reference

_KERNELS = ("auto", "hybrid", "fused", "reference")
_FINISH_TILE = 32


@triton.jit
def _adam_epilogue(
    projected, row, column, direction, firsts, seconds, L, rank,
    first_stride, first_step, second_stride, second_step, rate1, rate2, eps,
    TF32: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Adam on the tile of R at (row, column), in SLICES strips. `direction` has padded rows."""
    HEIGHT: tl.constexpr = projected.shape[0]
    WIDTH: tl.constexpr = projected.shape[1]
    if SLICES > 1:
        halves = projected.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            _adam_epilogue(
                halves[half], row, column + half * (WIDTH // 2), direction, firsts, seconds, L, rank,
                first_stride, first_step, second_stride, second_step, rate1, rate2, eps, TF32, SLICES // 2,
            )  # fmt: skip
    else:
        rows = (row + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
        columns = (column + tl.arange(0, WIDTH)[None, :]).to(tl.int64)
        inside = (rows < L) & (columns < rank)
        firsts += rows * first_stride + columns * first_step
        seconds += rows * second_stride + columns * second_step
        first, second = tl.load(firsts, inside, 0).to(tl.float32), tl.load(seconds, inside, 1).to(tl.float32)
        first, second, result = advance(projected, first, second, rate1, rate2, eps)
        tl.store(firsts, first, inside)
        tl.store(seconds, second, inside)
        if TF32:
            result = round_to_tf32(result)
        tl.store(direction + rows * (tl.cdiv(rank, 16) * 16) + columns, result, inside)


@triton.jit
def _project_and_adam_kernel(
    grad, basis, basis_low, grad_stride, basis_stride, S, direction, firsts, seconds, L, rank,
    first_stride, first_step, second_stride, second_step, rate1, rate2, eps, TF32: tl.constexpr,
    GRAD_K_MAJOR: tl.constexpr, BASIS_K_MAJOR: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, TMA: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(rank, BLOCK_N)
    row, column = tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N
    projected = tile_product(
        grad, basis, basis_low, grad_stride, basis_stride, 0, row, column, L, rank, S, 0, tl.cdiv(S, BLOCK_K),
        GRAD_K_MAJOR, BASIS_K_MAJOR, "tf32", tl.float32, BLOCK_M, BLOCK_N, BLOCK_K, TMA,
    )  # fmt: skip
    _adam_epilogue(
        projected, row, column, direction, firsts, seconds, L, rank,
        first_stride, first_step, second_stride, second_step, rate1, rate2, eps, TF32, SLICES,
    )  # fmt: skip


@triton.jit
def _sum_and_adam_kernel(
    parts, direction, firsts, seconds, L, rank,
    first_stride, first_step, second_stride, second_step, rate1, rate2, eps, TF32: tl.constexpr,
    PARTS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """R is the sum of the contiguous `parts` [PARTS, L, rank]."""
    across = tl.cdiv(rank, TILE)
    row, column = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    rows, columns = (row + tl.arange(0, TILE)[:, None]).to(tl.int64), column + tl.arange(0, TILE)[None, :]
    projected = tl.zeros((TILE, TILE), tl.float32)
    for part in tl.static_range(PARTS):
        offsets = (part * L + rows) * rank + columns
        projected += tl.load(parts + offsets, (rows < L) & (columns < rank), 0).to(tl.float32)
    _adam_epilogue(
        projected, row, column, direction, firsts, seconds, L, rank,
        first_stride, first_step, second_stride, second_step, rate1, rate2, eps, TF32, 1,
    )  # fmt: skip


def _direction(
    grad: Tensor, basis: Tensor, first: Tensor, second: Tensor,
    betas: tuple[float, float], eps: float, fused: bool, allow_tf32: bool,
) -> Tensor:  # fmt: skip
    """Advance the moments [L, r] by grad [L, S] @ basis [r, S]ᵀ, and return N in the basis's dtype."""
    L, rank = first.shape
    direction = padded_empty(basis, (L, rank), basis.dtype)
    adam = (
        direction, first, second, L, rank, *first.stride(), *second.stride(),
        1.0 - betas[0], 1.0 - betas[1], eps, allow_tf32 and basis.dtype == torch.float32,
    )  # fmt: skip
    if fused:
        a, b = projection_operands(grad, basis, allow_tf32)
        tiles = down_tiles(a, b)
        if tiles.splits == 1:
            _project_and_adam_kernel[(ceil_div(L, tiles.rows) * ceil_div(rank, tiles.columns),)](
                *loop_arguments(a, b, tiles), a.stride, b.stride, grad.shape[1], *adam, a.k_major, b.k_major,
                tiles.rows, tiles.columns, tiles.depth, tiles.tma, tiles.slices,
                num_warps=tiles.warps, num_stages=tiles.stages,
            )  # fmt: skip
            return direction
        # A split product ends with the sum of its parts, and Adam is the epilogue of that.
        count, parts = tiles.splits, grad.new_empty((tiles.splits, L, rank), dtype=torch.float32)
        launch_product(a, b, [parts], tiles)
    else:
        count, parts = 1, _library_projection(grad, basis, allow_tf32)
    programs = ceil_div(L, _FINISH_TILE) * ceil_div(rank, _FINISH_TILE)
    _sum_and_adam_kernel[(programs,)](parts, *adam, count, _FINISH_TILE)
    return direction


def _library_projection(grad: Tensor, basis: Tensor, allow_tf32: bool) -> Tensor:
    shape = (grad.shape[0], basis.shape[0])
    # Autocast leaves a call with `out` alone.
    if grad.dtype == basis.dtype != torch.float32:
        return torch.mm(grad, basis.mT, out=grad.new_empty(shape))
    with tf32_matmuls(allow_tf32):
        return torch.mm(grad.float(), basis.mT.float(), out=grad.new_empty(shape, dtype=torch.float32))


def _fused_is_faster(grad: Tensor, basis: Tensor, allow_tf32: bool) -> bool:
    """The library does true fp32 without the tensor cores; ours is slow to transpose TF32 on the way in."""
    in_16_bits = grad.dtype == basis.dtype != torch.float32
    if not in_16_bits and not allow_tf32:
        return True
    if tier(grad.device) != Tier.HOPPER:
        return False
    # In 16 bits ours saves a launch, which counts only while the product is short.
    return grad.numel() < 2**25 if in_16_bits else grad.stride(1) == 1


def _update_reference(
    grad: Tensor, basis: Tensor, first: Tensor, second: Tensor, betas: tuple[float, float], eps: float
) -> Tensor:
    """Advance the moments, and return N Q [L, S] in fp32."""
    projected = fp32_product(grad, basis.mT)
    new_first, new_second, direction = advance_reference(projected, first.float(), second.float(), betas, eps)
    first.copy_(new_first)
    second.copy_(new_second)
    return fp32_product(direction, basis)


def _seeds(param: Tensor, first: Tensor) -> Seeds | None:
    """For an fp16 `param`. The step has no count, so its state seeds it.

    Replicas then round alike, and each replay of a CUDA graph draws new noise.
    """
    if param.dtype != torch.float16:
        return None
    weights, moments = (x.sum(dtype=torch.float32).view(torch.int32) for x in (param, first))
    return Seeds(0, (weights * 31 + moments).reshape(1))


@opaque("galore_adam_step", mutates=("first", "second", "param"))
def _step(
    grad: Tensor, proj: Tensor, first: Tensor, second: Tensor, param: Tensor,
    step_size: float, beta1: float, beta2: float, eps: float, kernel: str, allow_tf32: bool, right: bool,
) -> None:  # fmt: skip
    if param.numel() == 0:
        return
    views = (grad, proj, first, second) if right else (grad.mT, proj.mT, first.mT, second.mT)
    with torch.no_grad():
        seeds = _seeds(param, first)
        if kernel == "reference" or tier(grad.device) < Tier.TRITON:
            update = _update_reference(*views, (beta1, beta2), eps)
            updated = param.float() - step_size * (update if right else update.mT)
            param.copy_(round_reference(updated, param.dtype, seeds))
            return
        fused = _fused_is_faster(views[0], views[1], allow_tf32) if kernel == "auto" else kernel == "fused"
        direction = _direction(*views, (beta1, beta2), eps, fused, allow_tf32)
        a, b = projection_operands(*((direction, proj.mT) if right else (proj, direction)), allow_tf32)
        tiles, streams = update_tiles(a, b, param), checked_streams(seeds, 1, param.device)
        launch_product(a, b, [param], tiles, alpha=-step_size, source=param, streams=streams)


def galore_adam_step(
    grad: Tensor,
    proj: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    param: Tensor,
    *,
    step_size: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    kernel: Literal["auto", "hybrid", "fused", "reference"] = "auto",
    allow_tf32: bool = False,
    side: Literal["left", "right"] | None = None,
) -> None:
    """Update `exp_avg`, `exp_avg_sq` and `param` in place from the gradient G [M, N].

    R = G Qᵀ or Pᵀ G goes into Adam's moments, and `param -= step_size * (N Q or P N)` with
    N = m/(√v + eps). Each tensor is fp32, BF16 or fp16, with any strides. An fp16 `param` is rounded
    stochastically.

    Args:
        proj: Q [r, N] on the right side, P [M, r] on the left.
        exp_avg, exp_avg_sq: [M, r] on the right side, [r, N] on the left.
        step_size: The learning rate, with any bias correction and scale folded in.
        kernel: "hybrid" runs torch's down-projection and then an Adam kernel; "fused" runs Adam as the
            epilogue of our own. Both end with an up-projection whose epilogue updates `param`. "auto" picks
            the faster. "reference" is plain torch, and what a CPU always runs.
        allow_tf32: Multiply fp32 operands as TF32. torch's global switch has no effect here.
        side: By default "right" when M ≥ N, else "left".
    """
    if kernel not in _KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(_KERNELS)}, not {kernel!r}")
    if side not in (None, "left", "right"):
        raise ValueError(f"side must be 'left', 'right' or None, not {side!r}")
    if grad.dim() != 2 or proj.dim() != 2:
        raise ValueError(f"grad and proj must be matrices, not {list(grad.shape)} and {list(proj.shape)}")
    if not (0 <= betas[0] < 1 and 0 <= betas[1] < 1 and eps >= 0):
        raise ValueError(f"betas must lie in [0, 1) and eps must not be negative, not {betas} and {eps}")
    (M, N), device = grad.shape, grad.device
    right = M >= N if side is None else side == "right"
    rank = proj.shape[0 if right else 1]
    if rank == 0:
        raise ValueError(f"proj of shape {list(proj.shape)} has rank 0")
    name, proj_shape, low_rank = ("right", (rank, N), (M, rank)) if right else ("left", (M, rank), (rank, N))
    stacks.check_floats("grad", [grad], (M, N), device)
    stacks.check_floats(f"proj, on the {name} side,", [proj], proj_shape, device)
    stacks.check_floats("exp_avg", [exp_avg], low_rank, device)
    stacks.check_floats("exp_avg_sq", [exp_avg_sq], low_rank, device)
    stacks.check_floats("param", [param], (M, N), device)
    _step(
        grad, proj, exp_avg, exp_avg_sq, param, float(step_size), float(betas[0]), float(betas[1]),
        float(eps), kernel, bool(allow_tf32), right,
    )  # fmt: skip
