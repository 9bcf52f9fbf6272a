"""A copy of some tensors in host memory, laid out as the safetensors file that it will become.

The library's own writer wants each tensor in one piece, and gives neither a checksum nor an fsync. This one
goes from the pinned buffers straight to the file, with the GIL released. The library reads the result.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned allocations up to a power of two, so one buffer could waste half of its size.
_CHUNK = 2**26
_DTYPES = {
    torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16",
    torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip


class Staging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chunks: list[Tensor] = []
        self._header = b""
        self._size = 0

    def reserve(self, size: int) -> None:
        """Pinning is far slower than copying, so the buffers are made ahead of time, and kept."""
        while len(self._chunks) * _CHUNK < size:
            pinned = self._device.type == "cuda"
            self._chunks.append(torch.empty(_CHUNK, dtype=torch.uint8, device="cpu", pin_memory=pinned))

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy `tensors` in. They may change as soon as this returns."""
        self.reserve(sum(tensor.nbytes for tensor in tensors.values()))
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._size = 0
        # The format allows no gaps, so only this order aligns every tensor.
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
            span = [self._size, self._size + tensor.nbytes]
            header[key] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
            self._append(tensor.detach().contiguous().view(-1).view(torch.uint8))
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def write(self, path: Path) -> dict[str, Any]:
        """Write the file through to the disk. Returns its size and checksum."""
        digest = hashlib.sha256(self._header)
        with path.open("wb") as file:
            file.write(self._header)
            for chunk, start in zip(self._chunks, range(0, self._size, _CHUNK), strict=False):
                data = chunk[: self._size - start].numpy().data
                file.write(data)
                digest.update(data)
            file.flush()
            os.fsync(file.fileno())
        return {"bytes": len(self._header) + self._size, "sha256": digest.hexdigest()}

    def _append(self, data: Tensor) -> None:
        while len(data):
            index, offset = divmod(self._size, _CHUNK)
            part, data = data[: _CHUNK - offset], data[_CHUNK - offset :]
            self._chunks[index][offset : offset + len(part)].copy_(part, non_blocking=True)
            self._size += len(part)
