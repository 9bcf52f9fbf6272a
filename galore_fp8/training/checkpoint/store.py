"""A run's checkpoints/ folder: atomic saves in the background, and the choice of what to resume from.

A checkpoint is written under a hidden name, and gets its own by one rename once every rank's file is on the
disk. An old one is hidden again before it is deleted. So whatever is called step_N was whole when written.
"""

import hashlib
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from galore_fp8.training.checkpoint import state
from galore_fp8.training.checkpoint.saved import (
    Checkpoint,
    Manifest,
    first_whole,
    read_manifest,
    verify_files,
    write_manifest,
)
from galore_fp8.training.folder import checkpoint_folders
from galore_fp8.training.parallel import Parallel

logger = logging.getLogger(__name__)

_HIDDEN = ".partial-"
# torch rounds pinned allocations up to a power of two, so one buffer could waste half of its size.
_CHUNK = 2**26
_DTYPES = {
    torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16",
    torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip


class Staging:
    """A copy of some tensors in host memory, laid out as the safetensors file that it will become.

    The library's own writer wants each tensor in one piece, and gives neither a checksum nor an fsync. This
    one goes from the pinned buffers straight to the file, with the GIL released.
    """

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


class Checkpoints:
    """Every rank makes the same calls, and all see one file system. No other run may use `directory`."""

    def __init__(self, directory: Path, parallel: Parallel, *, keep: int = 2) -> None:
        self.directory, self.keep = Path(directory), keep
        self.spared: int | None = None  # a step whose checkpoint stays besides those that are kept
        self._parallel, self._world = parallel, parallel.world
        self._staging = Staging(self._world.device)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._last_step: int | None = None

    def latest(self, up_to: float = math.inf) -> Checkpoint | None:
        """The newest whole checkpoint, or None for a new run. Damaged ones after it are set aside."""
        steps = self._world.from_main(lambda: checkpoint_folders(self.directory))
        folders = [folder for step, folder in steps.items() if step <= up_to]
        found = first_whole(folders, self._verify)
        damaged = [] if found is None else folders[: folders.index(found.path)]
        self._world.from_main(lambda: self._tidy(damaged))
        return found

    def restore(self, saved: Checkpoint) -> None:
        """Load the weights, the optimizer's state and the random generators."""
        self._world.setup.on_all(lambda: state.restore(saved, self._parallel))
        self._last_step = saved.step

    def reserve(self) -> None:
        """Set the host memory for saves aside now. Call it after a step, when the moments exist."""
        self._staging.reserve(sum(tensor.nbytes for tensor in state.capture(self._parallel).tensors.values()))

    def save(self, step: int, extra: dict[str, Any], *, prune: bool = True) -> None:
        """Copy the state to the host and start writing it, with rank 0's `extra`. A step is saved once.

        Without `prune`, no older checkpoint is deleted.
        """
        if step == self._last_step:
            return
        start = time.perf_counter()
        self.wait()
        share = state.capture(self._parallel)
        self._staging.fill(share.tensors)
        extra = json.loads(json.dumps(extra))  # The loop goes on changing its own.
        fields = {"step": step, "extra": extra, "optimizer": share.optimizer, "split": share.split}
        self._pending = self._writer.submit(self._write, fields, prune, time.perf_counter() - start)
        self._last_step = step

    def check(self) -> None:
        """Raise the OSError of a save that has failed in the background."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Return once the last save is on the disk."""
        pending, self._pending = self._pending, None
        if pending is not None:
            try:
                pending.result()
            except OSError:
                self._last_step = None
                raise

    def prune(self) -> None:
        """Delete all but the newest checkpoints. Only one rank calls it."""
        for step, folder in list(checkpoint_folders(self.directory).items())[self.keep :]:
            if step != self.spared:
                _remove(folder)

    def _verify(self, folder: Path) -> Manifest:
        world = self._world
        manifest = world.from_main(lambda: read_manifest(folder))
        names = sorted(manifest["files"])[world.rank :: world.size]
        world.setup.on_all(lambda: verify_files(folder, manifest, names))
        return manifest

    def _tidy(self, damaged: list[Path]) -> None:
        # Left in place, they would count among those that are kept, and push whole ones out.
        for folder in damaged:
            aside = folder.with_name(f"damaged-{folder.name}")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
        for folder in self.directory.glob(f"{_HIDDEN}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _write(self, fields: Manifest, prune: bool, stall: float) -> None:
        world, name, start = self._world, f"step_{fields['step']:08d}", time.perf_counter()
        partial = self.directory / f"{_HIDDEN}{name}"

        def write_share() -> dict[str, Any]:
            partial.mkdir(parents=True, exist_ok=True)
            path = partial / f"rank_{world.rank:05d}.safetensors"
            return {path.name: self._staging.write(path)}

        try:
            files = {
                file: facts for share in world.saves.on_all(write_share) for file, facts in share.items()
            }
            manifest = {"files": files, **fields}
            world.saves.on_all(
                lambda: self._commit(partial, name, manifest, prune) if world.is_main else None
            )
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                f"cannot save step {fields['step']} in {self.directory}: {error.strerror or error}. "
                "Earlier checkpoints are whole, and the same command resumes from the last"
            ) from error
        size, seconds = sum(facts["bytes"] for facts in files.values()), time.perf_counter() - start
        logger.info(
            "saved %s: %.0f MiB in %.1f s, after a pause of %.2f s", name, size / 2**20, seconds, stall
        )

    def _commit(self, partial: Path, name: str, manifest: Manifest, prune: bool) -> None:
        for file in manifest["files"]:
            if not (partial / file).exists():
                raise OSError(f"rank 0 cannot see {file}; run_dir must be on a disk that all nodes share")
        write_manifest(partial, manifest)
        _sync(partial)
        final = self.directory / name
        if final.exists():
            _remove(final)
        partial.rename(final)
        _sync(self.directory)
        if prune:
            self.prune()


def remove_checkpoints(directory: Path, *, after: int) -> None:
    for step, folder in checkpoint_folders(directory).items():
        if step > after:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f"{_HIDDEN}old-{folder.name}")), ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
