"""Moves tokens to their experts' rows and back, with no wait for the device and no atomics.

Each expert's rows are padded with zeros to whole blocks of 128. So no scale is shared between two experts,
and the kernels between the GEMMs are those of a dense MLP, which need know nothing of experts.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.fp8.forms import (
    SQUARE_TILE,
    THIN_TILE,
    Form,
    Forms,
    emit,
    load_raw,
    load_tile,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.gemm.schedule import tile_at
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.relaunch import launch

_COMBINED_TILE = (4, 512)
# Each token is read k times, far apart. Gathered a few blocks of columns at a time, it stays in L2 meanwhile.
_BAND = 2
_ROWS_TILE = THIN_TILE | {"ROWS": 32}


class Route(NamedTuple):
    """Where T tokens' k choices lie among the experts' M rows. All are int32.

    Attributes:
        offsets: [E + 1], where each expert's rows begin and the last one's end: multiples of 128.
        sources: [M], each row's index among the T × k choices; T × k for padding.
        places: [T, k], each choice's row.
    """

    offsets: Tensor
    sources: Tensor
    places: Tensor


def padded_rows(choices: int, experts: int) -> int:
    """M: enough however the choices fall, so that shapes never depend on them."""
    return (choices + min(experts, choices) * (BLOCK - 1)) // BLOCK * BLOCK


def plan_route(chosen: Tensor, experts: int) -> Route:
    """For the experts `chosen` [T, k]. Each expert has its tokens in their order, and none is dropped."""
    choices, device = chosen.numel(), chosen.device
    # A radix sort makes a pass for every byte.
    owners, order = chosen.flatten().to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
    bounds = torch.searchsorted(owners, torch.arange(experts + 1, dtype=owners.dtype, device=device))
    offsets = F.pad((bounds.diff().add_(BLOCK - 1) & -BLOCK).cumsum(0), (1, 0))
    rows = (offsets - bounds).index_select(0, owners.int()).add_(torch.arange(choices, device=device))
    sources = torch.full((padded_rows(choices, experts),), choices, dtype=torch.int32, device=device)
    places = torch.empty(choices, dtype=torch.int32, device=device).scatter_(0, order, rows.int())
    return Route(offsets.int(), sources.scatter_(0, rows, order.int()), places.view(chosen.shape))


def gather_tokens(x: Tensor, route: Route, wanted: Form, weights: Tensor | None = None) -> Forms:
    """The wanted forms of the rows [M, D] of x [T, D], each times its entry of the fp32 `weights` [T, k]."""
    x, (tokens, width), top_k = x.contiguous(), x.shape, route.places.shape[1]
    out = Forms.empty((len(route.sources), width), wanted, x)
    inputs = (x, route.sources, tokens, width, top_k, *(() if weights is None else (weights.contiguous(),)))
    if not out.takes_kernel(x.device):
        rows = F.pad(x, (0, 0, 0, 1))[route.sources // top_k].float()
        if weights is not None:
            rows *= F.pad(weights.flatten(), (0, 1))[route.sources, None]
        out.fill_reference(rows)
    elif out.takes_hopper_kernel(x):
        from galore_fp8.kernels.fp8.hopper import write_both_forms  # Gluon has no stand-in to import

        write_both_forms(_load_chosen, _weigh, inputs, [out], registers=80, ahead=2, band=_BAND)
        if out.plain is not None:
            _launch_gather(inputs, Forms(out.plain))
    else:
        _launch_gather(inputs, out)
    return out


def _launch_gather(inputs: tuple, out: Forms) -> None:
    x, sources, options = *inputs[:2], dict(SQUARE_TILE if out.columns else _ROWS_TILE)
    rows = options.pop("ROWS")
    programs = len(sources) // rows * ceil_div(x.shape[1], BLOCK)
    launch(gather_kernel, x.device, programs, inputs, *out.sinks(), rows, _BAND, **options)


def combine_rows(
    rows: Tensor, route: Route, weights: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """For each token, the sum [T, D] of its k `rows` [M, D], each times its entry of the fp32 `weights`."""
    (tokens, top_k), width = route.places.shape, rows.shape[1]
    out = rows.new_empty(tokens, width) if out is None else out
    if not Forms(out).takes_kernel(rows.device):
        chosen = rows[route.places].float()
        return out.copy_((chosen if weights is None else chosen * weights[..., None]).sum(1))
    launch(
        combine_kernel, rows.device, ceil_div(tokens, _COMBINED_TILE[0]) * ceil_div(width, _COMBINED_TILE[1]),
        rows, route.places, None if weights is None else weights.contiguous(), out, tokens, len(rows), width,
        top_k, *_COMBINED_TILE, num_warps=4,
    )  # fmt: skip
    return out


@triton.jit
def _load_chosen(inputs, row, block, column):
    tokens, width, top_k = inputs[2], inputs[3], inputs[4]
    choice = tl.load(inputs[1] + row)
    weight = tl.where(choice < tokens * top_k, 1.0, 0.0)
    if len(inputs) > 5:
        weight = tl.load(inputs[5] + choice, mask=choice < tokens * top_k, other=0.0)
    return load_raw(inputs[0], width, choice // top_k, column, tokens, width), weight


@triton.jit
def _weigh(values, weight):
    return (values.to(tl.float32) * weight[:, None],)


@triton.jit
def gather_kernel(inputs, plain, rows, columns, ROWS: tl.constexpr, BAND: tl.constexpr):
    blocks = tl.cdiv(inputs[3], 128)
    block, row_block = tile_at(tl.program_id(0), blocks, tl.num_programs(0) // blocks, BAND)
    (tile,) = _weigh(*_load_chosen(inputs, row_block * ROWS + tile_rows(ROWS), block, tile_columns(block)))
    emit(tile, row_block, block, plain, rows, columns)


@triton.jit
def combine_kernel(
    rows, places, weights, out, tokens, height, width,
    TOP_K: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    token = tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(places + token * TOP_K + choice, token < tokens, 0)
        term = load_tile(rows, width, row, column, height, width)
        if weights is not None:
            term *= tl.load(weights + token * TOP_K + choice, token < tokens, 0.0)[:, None]
        total += term
    inside = (token < tokens)[:, None] & (column < width)[None, :]
    tl.store(out + token.to(tl.int64)[:, None] * width + column[None, :], total, inside)
