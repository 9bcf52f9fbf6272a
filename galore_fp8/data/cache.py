"""Folders that are built once, by one process, and are either whole or absent."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # raise it whenever the same input would give other tokens, or the files change form
_MANIFEST = "manifest.json"
_REMEMBER_BYTES = 1 << 26


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.root = Path(root or os.environ.get("GALORE_FP8_CACHE") or home / "galore_fp8").expanduser()

    def entry(self, kind: str, key: Any, build: Callable[[Path], Any]) -> tuple[Path, Any]:
        """The folder for `key`, and the JSON value that `build(folder)` returned when it filled it."""
        folder = self.root / kind / fingerprint(FORMAT_VERSION, key)
        manifest = _read_manifest(folder)  # before any lock, so that a read-only cache serves
        if manifest is None:
            try:
                manifest = _build_once(folder, build)
            except OSError as error:
                raise OSError(
                    f"cannot build the data cache in {self.root}: {error}; "
                    "cache_dir or GALORE_FP8_CACHE moves it"
                ) from error
        return folder, manifest["value"]

    def file_digest(self, path: Path) -> str:
        """A hash of the file's bytes. That of a large file is remembered until the file is touched."""

        def digest(_: Path | None = None) -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        stat = path.stat()
        if stat.st_size < _REMEMBER_BYTES:
            return digest()
        key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        try:
            return self.entry("digests", key, digest)[1]
        except OSError:
            return digest()


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return manifest if whole and manifest["version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build_once(folder: Path, build: Callable[[Path], Any]) -> dict[str, Any]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The system drops this lock when its holder dies, so a killed build blocks nobody.
    with filelock.FileLock(folder.with_suffix(".lock")):
        if manifest := _read_manifest(folder):
            return manifest
        if folder.exists():
            logger.warning("%s is damaged; building it again", folder)
            shutil.rmtree(folder)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            value = build(partial)
            sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
            manifest = {"version": FORMAT_VERSION, "sizes": sizes, "value": value}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            for path in partial.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return manifest
