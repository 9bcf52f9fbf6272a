"""What lets one launch update many separately allocated tensors, or leave them all alone."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from galore_fp8.kernels.language import tl, triton

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
Matrices = Sequence[Tensor] | Tensor  # A stack stands for its matrices, and spares the host a loop over them.
_CACHED_TABLES = 1024
_tables: OrderedDict[tuple[torch.device, tuple[int, ...]], Tensor] = OrderedDict()
_captured: dict[int, Tensor] = {}


def device_table(values: Sequence[int], device: torch.device) -> Tensor:
    """`values` as int64 on `device`, with no host sync. Cached by content, so it is never stale."""
    key = (device, tuple(values))
    table = _tables.get(key)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        if table is None:  # A graph cannot own a host buffer, but it can replay fills.
            return torch.stack([torch.full((), value, dtype=torch.int64, device=device) for value in values])
        _captured[id(table)] = table  # The graph may outlive the cache's entry.
    if table is None:
        table = torch.tensor(values, dtype=torch.int64, device="cpu")
        if device.type == "cuda":
            table = table.pin_memory().to(device, non_blocking=True)
        _tables[key] = table
        if len(_tables) > _CACHED_TABLES:
            _tables.popitem(last=False)
    _tables.move_to_end(key)
    return table


def distances(tensors: Matrices) -> list[int]:
    """How many elements each tensor lies past the first. A kernel takes that one and a table of these."""
    if isinstance(tensors, Tensor):
        return list(range(0, len(tensors) * tensors.stride(0), tensors.stride(0)))
    origin, width = tensors[0].data_ptr(), tensors[0].element_size()
    return [(tensor.data_ptr() - origin) // width for tensor in tensors]


def all_aligned(offsets: Sequence[int]) -> bool:
    return all(offset % 16 == 0 for offset in offsets)


@triton.jit
def member(first, table, entry, ALIGNED: tl.constexpr):
    """The pointer `table[entry]` elements past `first`; `first` itself when there is no table."""
    if table is not None:
        distance = tl.load(table + entry)
        if ALIGNED:
            distance = tl.multiple_of(distance, 16)
        first += distance
    return first


@triton.jit
def is_finite(value):
    return tl.abs(value) < float("inf")


def assign_unless_skipped(target: Tensor, value: Tensor, gain: Tensor | None) -> None:
    """The references' store: nothing changes when `gain` is not finite, and the host does not wait."""
    value = value.to(target.dtype)
    target.copy_(value if gain is None else torch.where(gain.reshape(()).isfinite(), value, target))


@contextlib.contextmanager
def contiguous(tensors: Matrices) -> Iterator[Matrices]:
    """Row-major stand-ins to write to. The rare tensor that needed a copy gets it back at the end."""
    if isinstance(tensors, Tensor) and tensors.is_contiguous():
        yield tensors
        return
    dense = [tensor.contiguous() for tensor in tensors]
    yield dense
    for tensor, stand_in in zip(tensors, dense, strict=True):
        if stand_in is not tensor:
            tensor.copy_(stand_in)


def check_floats(name: str, tensors: Matrices, shape: Sequence[int], device: torch.device) -> None:
    """All of `tensors` have this shape and device, and one floating dtype that the kernels know."""
    dtype = tensors[0].dtype
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} must be float32, bfloat16 or float16, not {dtype}")
    for tensor in tensors[:1] if isinstance(tensors, Tensor) else tensors:
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"{name} must be {dtype} {list(shape)} on {device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def check_gain(gain: Tensor | None, device: torch.device) -> None:
    if gain is not None and (gain.numel() != 1 or gain.dtype != torch.float32 or gain.device != device):
        raise ValueError(f"gain must be one float32 on {device}, not {gain.dtype} {list(gain.shape)}")
