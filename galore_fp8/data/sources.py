"""What a `path` names: local files or a Hub dataset, by split, as shards that can be read one by one."""

import abc
import glob
import hashlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.pieces import Piece, cut, take_chars
from galore_fp8.data.read import Document, ReadOptions, documents_of, format_by_name, read_file

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]

SAMPLE = Path(__file__).parent / "sample" / "moby_dick.txt.xz"
_GLANCE = 1 << 16  # how much of a stream identifies it
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_(info|infos|dict)|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "eval"},
}


class Source(abc.ABC):
    def __init__(self, label: str, shards: int, options: ReadOptions) -> None:
        self.label, self.shards, self.options = label, shards, options
        self._skipped: dict[int, int] = {}

    @property
    def skipped(self) -> int:
        """The null and blank records in each shard, as far as it was last read."""
        return sum(self._skipped.values())

    def read(self, shard: int) -> Iterator[Piece]:
        self._skipped[shard] = 0
        for document in self._documents(shard):
            piece = None
            for piece in cut(document, self.options.markers):
                yield piece
            self._skipped[shard] += piece is None

    def __iter__(self) -> Iterator[Piece]:
        for shard in range(self.shards):
            yield from self.read(shard)

    @abc.abstractmethod
    def _documents(self, shard: int) -> Iterator[Document]: ...

    @abc.abstractmethod
    def key(self, cache: Cache, streaming: bool) -> str:
        """Changes with the content, not with its place. A stream is too large to hash, and is sampled."""

    def opening(self) -> str:
        """A fingerprint of how the text starts, which an edit further on leaves as it is."""
        return fingerprint(take_chars(self, _GLANCE), self.shards, self.options.text_column)


class FileSource(Source):
    def __init__(self, label: str, files: list[Path], options: ReadOptions) -> None:
        super().__init__(label, len(files), options)
        self.files = files

    def _documents(self, shard: int) -> Iterator[Document]:
        return read_file(self.files[shard], self.options)

    def key(self, cache: Cache, streaming: bool) -> str:
        digest = _glance if streaming else cache.file_digest
        try:
            files = [(format_by_name(file), digest(file)) for file in self.files]
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
        return fingerprint(files, self.options.text_column or "", self.options.sample_by)

    def opening(self) -> str:
        return fingerprint([fingerprint(take_chars(self.read(n), _GLANCE)) for n in range(self.shards)])


class HubSource(Source):
    """One split of a `datasets` dataset, downloaded or streamed."""

    def __init__(self, label: str, dataset: Any, options: ReadOptions) -> None:
        super().__init__(label, getattr(dataset, "num_shards", 1), options)
        self.dataset = dataset

    def _documents(self, shard: int) -> Iterator[Document]:
        place = f"{self.label}, shard {shard}"
        return documents_of(enumerate(self._rows(shard, place), 1), self.options.text_column, f"{place}, row")

    def _rows(self, shard: int, place: str) -> Iterator[dict[str, Any]]:
        dataset = self.dataset.shard(self.shards, shard) if self.shards > 1 else self.dataset
        try:
            for batch in dataset.iter(256):
                yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
        except Exception as error:  # It raises its own, Arrow's, the Hub client's and the HTTP library's.
            raise ValueError(f"{place}: {' '.join(str(error).split())}") from error

    def key(self, cache: Cache, streaming: bool) -> str:
        if streaming:
            return self.opening()
        return fingerprint(self.dataset._fingerprint, self.shards, self.options.text_column)


def open_sources(
    path: Paths | None, validation_path: Paths | None, options: ReadOptions, **hub: Any
) -> tuple[Source, Source | None]:
    """The training data, and the validation data if it is given or the dataset has some."""
    datasets = _open_each(SAMPLE if path is None else path, options, hub)
    train = _joined([_choose(splits, "train") for splits in datasets])
    if validation_path is None:
        own = [splits["validation"] for splits in datasets if "validation" in splits and len(splits) > 1]
        return train, _joined(own) if own else None

    validation = open_held_out(validation_path, options, streaming=hub["streaming"])
    if isinstance(train, FileSource) and isinstance(validation, FileSource):
        held_out = {file.resolve() for file in validation.files}
        train = FileSource(train.label, [f for f in train.files if f.resolve() not in held_out], options)
        if not train.shards:
            raise ValueError(f"validation_path covers all of {train.label}, which leaves nothing to train on")
    return train, validation


def open_held_out(path: Paths, options: ReadOptions, **hub: Any) -> Source:
    return _joined([_choose(splits, "validation", "test") for splits in _open_each(path, options, hub)])


def _choose(splits: dict[str, Source], *names: str) -> Source:
    """The first of `names` that there is, or the only split."""
    first = next(iter(splits.values()))
    chosen = [splits[name] for name in names if name in splits]
    if not chosen and len(splits) > 1:
        raise ValueError(
            f"{first.label} has no single {' or '.join(names)} split among {list(splits)}; "
            "give the files of the one that you want, or save it with save_to_disk"
        )
    return chosen[0] if chosen else first


def _joined(sources: list[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    files = []
    for source in sources:
        if not isinstance(source, FileSource):
            raise ValueError(
                f"a list of paths takes files, folders and globs, not the dataset {source.label}"
            )
        files += source.files
    return FileSource(", ".join(source.label for source in sources), files, sources[0].options)


def _open_each(path: Paths, options: ReadOptions, hub: dict[str, Any]) -> list[dict[str, Source]]:
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return [_open_splits(os.fspath(each), options, hub) for each in paths or [""]]


def _open_splits(path: str, options: ReadOptions, hub: dict[str, Any]) -> dict[str, Source]:
    if not path.strip():
        raise ValueError("the data path is empty")
    local = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if local.is_dir() and hub.get("name"):  # a clone of a Hub repository: its card defines the names
        return _load_dataset(str(local), options, hub)
    if local.is_dir():
        splits = _folder_splits(local)
    elif local.is_file():
        splits = {"train": [local]}
    elif local.exists():
        raise ValueError(f"{path} is a pipe or a device; the data is read more than once, so give a file")
    elif re.search(r"[*?[]", path):
        matches = sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207 (absolute patterns)
        files = [file for file in matches if file.is_file() and not _NOT_DATA.fullmatch(file.name)]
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
    meanings = [_split_named(str(name)) for name in splits]  # "train_sft" is "train", if no other could be.
    return {
        meaning if meaning and meanings.count(meaning) == 1 else str(name): HubSource(path, dataset, options)
        for meaning, (name, dataset) in zip(meanings, splits.items(), strict=True)
    }


def _glance(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_GLANCE)).hexdigest()}"


def _folder_splits(folder: Path) -> dict[str, list[Path]]:
    """A folder's data files by split, or all as "train" if it is one of documents. Covers `save_to_disk`."""
    files = _data_files(folder)
    splits: dict[str, list[Path]] = {}
    unnamed: list[Path] = []
    plain: set[str] = set()
    for file in files:
        parts = file.relative_to(folder).parts
        # test/train_robbery.txt is test data, and tweet_eval/train.txt training data.
        outright = next(filter(None, map(_split_named_outright, parts)), None)
        split = outright or next(filter(None, map(_split_named, reversed(parts))), None)
        (splits.setdefault(split, []) if split else unnamed).append(file)
        plain |= {outright} if outright else set()

    if "train" in splits and (not unnamed or (folder / "dataset_dict.json").exists()):
        return splits
    if not unnamed and plain == splits.keys():
        return splits
    if "train" in plain and len(plain) > 1 and 2 * len(unnamed) < len(files):
        logger.warning("skipping %d file(s) whose names give no split, such as %s", len(unnamed), unnamed[0])
        return splits
    # A folder of documents, of which some happen to be about a train or a test.
    if held_out := splits.get("validation") or splits.get("test"):
        logger.warning("%s is not taken for a split, but read with the rest of its folder", held_out[0])
    return {"train": files}


def _split_named(name: str) -> str | None:
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, marks in _SPLIT_WORDS.items() if words & marks), None)


def _split_named_outright(name: str) -> str | None:
    """For a name that says nothing else: "valid", "test.txt", "train-00000-of-00004.jsonl.gz"."""
    words = set(re.findall(r"[^\W\d_]+", name.partition(".")[0].lower())) - {"of"}
    return next((split for split, marks in _SPLIT_WORDS.items() if words and words <= marks), None)


def _data_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if name[0] != "." and not _NOT_DATA.fullmatch(name)]
    if unknown := sorted(file for file in files if not format_by_name(file)):
        logger.warning("skipping %d file(s) of unknown format, such as %s", len(unknown), unknown[0])
    return sorted(filter(format_by_name, files))
