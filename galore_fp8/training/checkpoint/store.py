"""A run's checkpoints/ folder: atomic saves in the background, and the choice of what to resume from.

A checkpoint is written under a hidden name, and gets its own by one rename once every rank's file is on the
disk. An old one is hidden again before it is deleted. So whatever is called step_N was whole when written.
"""

import json
import logging
import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from galore_fp8.training.checkpoint import state
from galore_fp8.training.checkpoint.manifest import Manifest, read_manifest, verify_files, write_manifest
from galore_fp8.training.checkpoint.saved import Checkpoint, first_whole, folder_name, newest_first
from galore_fp8.training.checkpoint.staging import Staging
from galore_fp8.training.parallel import Parallel

logger = logging.getLogger(__name__)

_HIDDEN = ".partial-"


class Checkpoints:
    """Every rank makes the same calls, and all see one file system. No other run may use `directory`."""

    def __init__(self, directory: Path, parallel: Parallel, *, keep: int = 2) -> None:
        if keep < 1:
            raise ValueError(f"at least one checkpoint must be kept, not {keep}")
        self.directory, self.keep = Path(directory), keep
        self._parallel, self._world = parallel, parallel.world
        self._staging = Staging(self._world.device)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._last_step: int | None = None

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None for a new run. Damaged ones after it are set aside."""
        folders = self._world.from_main(lambda: newest_first(self.directory))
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
        world, name, start = self._world, folder_name(fields["step"]), time.perf_counter()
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
            folders = newest_first(self.directory)
            for old in folders[folders.index(final) + self.keep :]:
                _remove(old)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f"{_HIDDEN}old-{folder.name}")), ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
