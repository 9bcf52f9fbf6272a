"""Causal attention, within documents and sliding windows."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from galore_fp8.kernels.dispatch import Tier, multiprocessors, tier
from galore_fp8.kernels.language import ceil_div

# The kernel takes fewer heads of keys than of queries. Newer torch wants to be told, and older cannot be.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Documents:
    """Where the documents of `sequences` × `length` tokens lie. Nothing here waits for the device.

    Args:
        offsets: As in a `Batch`. The end of a sequence also ends a document.
    """

    def __init__(self, sequences: int, length: int, offsets: Tensor | None, device: torch.device) -> None:
        self._shape, self._packed = (sequences, length), offsets is not None
        self._offsets = torch.arange(0, (sequences + 1) * length, length, dtype=torch.int32, device=device)
        self._masks: dict[int | None, Tensor] = {}
        # Each token's place in its document; without offsets, of one sequence, since all are alike.
        self.positions = torch.arange(length, dtype=torch.int32, device=device)
        if offsets is not None:
            self._offsets = torch.cat([self._offsets, offsets.int()]).sort().values
            places = torch.arange(sequences * length, dtype=torch.int32, device=device)
            self.positions = places - self._offsets[torch.bucketize(places, self._offsets, right=True) - 1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Each is [tokens, heads, head size], as the result is. A `window` counts the token itself."""
        length = self._shape[1]
        window = None if window is None or window >= length else window
        is_plain = window is None and not self._packed
        if not is_plain and _takes_varlen(q.device, q.dtype, q.shape[2]):
            offsets, sides = self._offsets_for(q), (-1 if window is None else window - 1, 0)
            mixed = varlen_attn(q, k, v, offsets, offsets, length, length, window_size=sides, **_GROUPED)  # type: ignore[arg-type]
            assert isinstance(mixed, Tensor)
            return mixed
        heads = [x.unflatten(0, self._shape).transpose(1, 2) for x in (q, k, v)]
        mask = None if is_plain else self._mask(window)
        mixed = F.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], mask, is_causal=is_plain, enable_gqa=q.shape != k.shape
        )
        return mixed.transpose(1, 2).flatten(0, 1)

    def _offsets_for(self, q: Tensor) -> Tensor:
        """The deterministic backward splits its sums unless documents × heads fill the GPU.

        Empty documents see to that, so that the bits do not depend on how far a batch was padded.
        """
        if not torch.are_deterministic_algorithms_enabled():
            return self._offsets
        return F.pad(self._offsets, (0, ceil_div(multiprocessors(q.device), q.shape[1])), value=len(q))

    def _mask(self, window: int | None) -> Tensor:
        """[sequences or 1, 1, length, length]"""
        if window not in self._masks:
            places = torch.arange(self._shape[1], device=self.positions.device)
            reach = self.positions if window is None else self.positions.clamp(max=window - 1)
            first = places - reach.view(-1, len(places))
            self._masks[window] = (places >= first[:, None, :, None]).tril()
        return self._masks[window]


def attention_path(device: torch.device, dtype: torch.dtype, head_size: int, restricted: bool) -> str:
    """For a run's log. Documents `restrict` attention, and so does a window shorter than a sequence."""
    if not restricted:
        return "sdpa"
    return "varlen" if _takes_varlen(device, dtype, head_size) else "sdpa with a mask (slower)"


def _takes_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    has_flash = device.type == "cuda" and tier(device) >= Tier.TRITON
    return has_flash and dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 256
