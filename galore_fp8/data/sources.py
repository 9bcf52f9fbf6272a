"""What a `path` names: local files or a Hub dataset, as shards that can be read one by one."""

import abc
import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.columns import record_texts
from galore_fp8.data.files import ReadOptions, format_by_name, read_file
from galore_fp8.data.pieces import Piece, cut_documents, take_chars
from galore_fp8.data.splits import NOT_DATA, folder_splits, with_usual_names

SAMPLE = Path(__file__).parent / "sample" / "moby_dick.txt.xz"
_GLANCE = 1 << 16  # how much of a stream identifies it
_CHOOSE_A_SPLIT = "give the files of the one that you want, or save it with save_to_disk"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Source(abc.ABC):
    label: str
    shards: int

    @abc.abstractmethod
    def read(self, shard: int) -> Iterator[Piece]: ...

    @abc.abstractmethod
    def key(self, cache: Cache, streaming: bool) -> str:
        """Changes with the content, not with its place. A stream is too large to hash, and is sampled."""

    def __iter__(self) -> Iterator[Piece]:
        for shard in range(self.shards):
            yield from self.read(shard)


class FileSource(Source):
    def __init__(self, label: str, files: list[Path], options: ReadOptions) -> None:
        self.label, self.files, self.options, self.shards = label, files, options, len(files)

    def read(self, shard: int) -> Iterator[Piece]:
        return read_file(self.files[shard], self.options)

    def key(self, cache: Cache, streaming: bool) -> str:
        digest = _glance if streaming else cache.file_digest
        try:
            files = [(format_by_name(file), digest(file)) for file in self.files]
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
        return fingerprint(files, self.options.text_column or "", self.options.sample_by)


class HubSource(Source):
    """One split of a `datasets` dataset, downloaded or streamed."""

    def __init__(self, label: str, dataset: Any, column: str | None) -> None:
        self.label, self.dataset, self.column = label, dataset, column
        self.shards = getattr(dataset, "num_shards", 1)

    def read(self, shard: int) -> Iterator[Piece]:
        dataset = self.dataset.shard(self.shards, shard) if self.shards > 1 else self.dataset
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in dataset.iter(256)
            for values in zip(*batch.values(), strict=True)
        )
        place = f"{self.label}, shard {shard}, row"
        try:
            yield from cut_documents(record_texts(enumerate(rows, 1), self.column, place))
        except OSError as error:
            raise ConnectionError(f"{self.label}, shard {shard}: {error}") from error

    def key(self, cache: Cache, streaming: bool) -> str:
        content = take_chars(self, _GLANCE) if streaming else self.dataset._fingerprint
        return fingerprint(content, self.shards, self.column)


def open_sources(
    path: str | None, validation_path: str | None, options: ReadOptions, **hub: Any
) -> tuple[Source, Source | None]:
    """The training data, and the validation data if it is given or the dataset has some."""
    path = str(SAMPLE) if path is None else path
    splits = _open_splits(path, options, **hub)
    if "train" not in splits and len(splits) > 1:
        raise ValueError(f"{path} has no single train split among {list(splits)}; {_CHOOSE_A_SPLIT}")
    train = splits.pop("train", None) or splits.popitem()[1]
    if validation_path is None:
        return train, splits.get("validation")

    validation = open_held_out(validation_path, options, streaming=hub["streaming"])
    if isinstance(train, FileSource) and isinstance(validation, FileSource):
        held_out = {file.resolve() for file in validation.files}
        train = FileSource(path, [file for file in train.files if file.resolve() not in held_out], options)
        if not train.shards:
            raise ValueError(f"validation_path covers all of {path}, which leaves nothing to train on")
    return train, validation


def open_held_out(path: str, options: ReadOptions, **hub: Any) -> Source:
    splits = _open_splits(path, options, **hub)
    if held_out := splits.get("validation") or splits.get("test"):
        return held_out
    if len(splits) > 1:
        raise ValueError(
            f"{path} has no single validation or test split among {list(splits)}; {_CHOOSE_A_SPLIT}"
        )
    return splits.popitem()[1]


def _open_splits(path: str, options: ReadOptions, **hub: Any) -> dict[str, Source]:
    if not path.strip():
        raise ValueError("the data path is empty")
    local = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if local.is_dir() and hub.get("name"):  # a clone of a Hub repository: its card defines the names
        return _load_dataset(str(local), options, hub)
    if local.is_dir():
        splits = folder_splits(local)
    elif local.is_file():
        splits = {"train": [local]}
    elif local.exists():
        raise ValueError(f"{path} is a pipe or a device; the data is read more than once, so give a file")
    elif re.search(r"[*?[]", path):
        matches = sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207 (absolute patterns)
        files = [file for file in matches if file.is_file() and not NOT_DATA.fullmatch(file.name)]
        splits = {"train": files} if files else {}
    elif _HUB_NAME.fullmatch(path) and not format_by_name(local) and not Path(local.parts[0]).is_dir():
        return _load_dataset(path, options, hub)
    else:
        raise ValueError(f"no such file or folder: {path}")
    if not splits:
        raise ValueError(f"found no text, JSON, CSV, Parquet or Arrow files in {path}")
    return {split: FileSource(path, files, options) for split, files in splits.items()}


def _load_dataset(path: str, options: ReadOptions, hub: dict[str, Any]) -> dict[str, Source]:
    import datasets

    try:
        splits = datasets.load_dataset(path, **hub)
    except Exception as error:  # it raises its own, the Hub client's and the HTTP library's
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is neither a local file nor a dataset that loads: {cause}") from error
    named = with_usual_names({str(split): dataset for split, dataset in splits.items()})
    return {split: HubSource(path, dataset, options.text_column) for split, dataset in named.items()}


def _glance(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_GLANCE)).hexdigest()}"
