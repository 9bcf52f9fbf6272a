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

FORMAT_VERSION = 3  # raise it whenever the same input would give other tokens, or the files change form
_MANIFEST = "manifest.json"
_REMEMBER_BYTES = 1 << 26

Entry = tuple[Path, Any]  # a folder, and the JSON value that `build(folder)` returned when it filled it


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: str | os.PathLike[str] | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.root = Path(root or os.environ.get("GALORE_FP8_CACHE") or home / "galore_fp8").expanduser()

    def find(self, kind: str, key: Any, version: int = FORMAT_VERSION) -> Entry | None:
        """Takes no lock, so that a read-only cache serves."""
        return _read(self.root / kind / fingerprint(version, key), version)

    def entry(self, kind: str, key: Any, build: Callable[[Path], Any]) -> Entry:
        try:
            return self.find(kind, key) or _build(self.root / kind / fingerprint(FORMAT_VERSION, key), build)
        except OSError as error:
            raise OSError(
                f"cannot build the data cache in {self.root}: {error}; cache_dir or GALORE_FP8_CACHE moves it"
            ) from error

    def remember(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        """The JSON value first computed for `key`; a new one if the cache cannot be written."""
        try:
            return self.entry(kind, key, lambda _: compute())[1]
        except OSError:
            return compute()

    def file_digest(self, path: Path) -> str:
        """A hash of the file's bytes. That of a large file is remembered until the file is touched."""

        def digest() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        stat = path.stat()
        key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return digest() if stat.st_size < _REMEMBER_BYTES else self.remember("digests", key, digest)


def _read(folder: Path, version: int) -> Entry | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return (folder, manifest["value"]) if whole and manifest["version"] == version else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build(folder: Path, build: Callable[[Path], Any]) -> Entry:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The system drops this lock when its holder dies, so a killed build blocks nobody.
    with filelock.FileLock(folder.with_suffix(".lock")):
        if entry := _read(folder, FORMAT_VERSION):
            return entry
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
        return folder, value
