"""A checkpoint's manifest.json, and the checks of its files against it."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

VERSION = 1
NAME = "manifest.json"

Manifest = dict[str, Any]


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


def write_manifest(folder: Path, fields: Manifest) -> None:
    # The checksum is of what a reader will see: JSON turns tuples into lists and keys into text.
    manifest = json.loads(json.dumps({"version": VERSION, **fields}))
    with (folder / NAME).open("w", encoding="utf-8") as file:
        json.dump({**manifest, "sha256": _checksum(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / NAME).read_bytes())
    except OSError as error:
        raise DamagedError(f"{NAME} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{NAME} is not valid JSON") from None
    if not isinstance(manifest, dict):
        raise DamagedError(f"{NAME} is not a JSON object")
    intact = manifest.pop("sha256", None) == _checksum(manifest)
    if manifest.get("version") != VERSION:
        problem = f"has format version {manifest.get('version')}, and this release reads version {VERSION}"
        raise ValueError(f"checkpoint {folder} {problem}") if intact else DamagedError(f"it {problem}")
    if not intact:
        raise DamagedError(f"{NAME} does not match its checksum")
    return manifest


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        expected, path = manifest["files"][name], folder / name
        if path.name != name:
            raise DamagedError(f"{NAME} lists {name!r}, which is outside its folder")
        try:
            if (size := path.stat().st_size) != expected["bytes"]:
                raise DamagedError(f"{name} has {size} bytes, not {expected['bytes']}")
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                    raise DamagedError(f"{name} does not match its checksum")
        except OSError as error:
            raise DamagedError(f"{name} cannot be read: {error.strerror}") from None


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
