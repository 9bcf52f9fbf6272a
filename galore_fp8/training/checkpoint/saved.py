"""Find a whole checkpoint by its manifest, and read tensors from it however they were sharded."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

from galore_fp8.kernels.fp8.coded import CodedMatrix
from galore_fp8.ops.weight import Shard
from galore_fp8.training.folder import CHECKPOINTS, checkpoint_folders

logger = logging.getLogger(__name__)
T = TypeVar("T")

VERSION = 2  # Version 1 is the same, with no 8-bit weights.
# The key of an 8-bit weight's scales, after its name and a "/".
SCALES = "scales"
MANIFEST = "manifest.json"

Manifest = dict[str, Any]


class DamagedError(ValueError):
    """A checkpoint is not as it was written."""


def write_manifest(folder: Path, fields: Manifest) -> None:
    # The checksum is of what a reader will see: JSON turns tuples into lists and keys into text.
    manifest = json.loads(json.dumps({"version": VERSION, **fields}))
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump({**manifest, "sha256": _checksum(manifest)}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise DamagedError(f"{MANIFEST} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict):
        raise DamagedError(f"{MANIFEST} is not a JSON object")
    intact = manifest.pop("sha256", None) == _checksum(manifest)
    if manifest.get("version") not in range(1, VERSION + 1):
        problem = f"has format version {manifest.get('version')}, and this release reads up to {VERSION}"
        raise ValueError(f"checkpoint {folder} {problem}") if intact else DamagedError(f"it {problem}")
    if not intact:
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    return manifest


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        expected, path = manifest["files"][name], folder / name
        if path.name != name:
            raise DamagedError(f"{MANIFEST} lists {name!r}, which is outside its folder")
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


class LazyMapping(Mapping[str, T], Generic[T]):
    def __init__(self, keys: list[str], read: Callable[[str], T]) -> None:
        self._keys, self._read = dict.fromkeys(keys), read

    def __getitem__(self, key: str) -> T:
        if key not in self._keys:
            raise KeyError(key)
        return self._read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Checkpoint:
    """A checkpoint that has been verified.

    Attributes:
        step: How many steps were complete.
        extra: What the training loop saved with it.
        keys: Of its tensors. A weight's is its name, and any other has a "/".
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.step: int = manifest["step"]
        self.extra: dict[str, Any] = manifest["extra"]
        self._holders: dict[str, list[Any]] = defaultdict(list)
        for name in sorted(manifest["files"]):
            file = safe_open(path / name, framework="pt")
            for key in file.keys():  # noqa: SIM118
                self._holders[key].append(file)
        self.keys = list(self._holders)

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Whole CPU tensors by Hugging Face name, each read when asked for. A tied head is left out."""
        return LazyMapping([key for key in self.keys if "/" not in key], self._values)

    def is_coded(self, name: str) -> bool:
        """Whether a weight is stored in 8 bits. `weights` gives those in fp32."""
        return f"{name}/{SCALES}" in self._holders

    def _values(self, name: str) -> Tensor:
        stored = self.read(name)
        return (
            CodedMatrix(stored, self.read(f"{name}/{SCALES}")).to_float() if self.is_coded(name) else stored
        )

    def read(self, key: str, shard: Shard | None = None) -> Tensor:
        """The tensor, or the slice of it that belongs with `shard`."""
        return join(self.pieces(key), self.split_dim(key), shard)

    def pieces(self, key: str) -> list[Tensor]:
        """What each rank saved of the tensor, mapped into memory."""
        return [file.get_tensor(key) for file in self._holders[key]]

    def split_dim(self, key: str) -> int:
        return self.manifest["split"].get(key, 0)

    def shape(self, key: str) -> tuple[int, ...]:
        shapes, dim = [file.get_slice(key).get_shape() for file in self._holders[key]], self.split_dim(key)
        return *shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]


def join(pieces: list[Tensor], dim: int, shard: Shard | None) -> Tensor:
    """`shard`'s slice of the concatenation of `pieces` along `dim`. Nothing outside it is copied."""
    if shard is not None:
        start, stop, wanted = shard.start, shard.start + shard.length, []
        for piece in pieces:
            wanted.append(piece[(slice(None),) * shard.dim + (slice(max(start, 0), max(stop, 0)),)])
            if shard.dim == dim:
                start, stop = start - piece.shape[dim], stop - piece.shape[dim]
        pieces = wanted
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def first_whole(folders: list[Path], verify: Callable[[Path], Manifest]) -> Checkpoint | None:
    """The first of `folders` that is not damaged. None only if there are no folders."""
    problems = []
    for folder in folders:
        try:
            manifest = verify(folder)
        except DamagedError as error:
            problems.append(f"checkpoint {folder} is damaged: {error}")
            continue
        for problem in problems:
            logger.warning("%s; using %s instead", problem, folder.name)
        return Checkpoint(folder, manifest)
    if problems:
        raise DamagedError(f"{'; '.join(problems)}; no whole one is left")
    return None


def find_checkpoint(path: str | Path) -> Checkpoint:
    """The newest whole checkpoint of a run's folder or of its checkpoints/, or the one that `path` is."""
    path = Path(path)
    if (path / MANIFEST).exists():
        folders = [path]
    else:
        folders = list((checkpoint_folders(path / CHECKPOINTS) or checkpoint_folders(path)).values())
    found = first_whole(folders, _verify)
    if found is None:
        raise ValueError(f"{path} holds no checkpoint" if path.is_dir() else f"{path} is not a folder")
    return found


def _verify(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    verify_files(folder, manifest, manifest["files"])
    return manifest
