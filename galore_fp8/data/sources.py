"""What a `path` names: local files or a Hub dataset, by split, as shards that can be read one by one."""

import collections
import contextlib
import dataclasses
import glob
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from galore_fp8.data.cache import Cache, fingerprint
from galore_fp8.data.files import ReadOptions, format_by_name, format_of, holds_ids, text_documents
from galore_fp8.data.pieces import Piece, cut, take_chars
from galore_fp8.data.read import read_documents, whole_records
from galore_fp8.data.records import by_name, documents_of, form_of, hides_ids, without_nulls
from galore_fp8.data.tables import is_plain_table

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]

SAMPLE = Path(__file__).parent / "sample" / "moby_dick.txt.xz"
_GLANCE = 1 << 16  # how much of a stream identifies it
_FIRST_RECORDS = 16  # which say what a source holds
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_(info|infos|dict)|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "eval"},
}


@dataclasses.dataclass(eq=False)
class Source:
    """Local files, or one split of a `datasets` dataset, downloaded or streamed."""

    label: str
    options: ReadOptions
    files: Sequence[Path] = ()
    dataset: Any = None
    skipped: dict[int, int] = dataclasses.field(default_factory=dict)  # null or blank records, by shard

    @property
    def shards(self) -> int:
        return len(self.files) or getattr(self.dataset, "num_shards", 1)

    def __iter__(self) -> Iterator[Piece]:
        for shard in range(self.shards):
            yield from self.read(shard)

    def read(self, shard: int) -> Iterator[Piece]:
        if not self.files:
            place = f"{self.label}, shard {shard}, row"
            documents = documents_of(enumerate(self._rows(shard), 1), self.options.text_column, place)
        elif (kind := format_of(self.files[shard])) == "text":
            documents = text_documents(self.files[shard], self.options)
        else:
            documents = read_documents(self.files[shard], kind, self.options)
        self.skipped[shard] = 0
        for document in documents:
            piece = None
            for piece in cut(document, self.options.markers):
                yield piece
            self.skipped[shard] += piece is None

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each whole record, after where it is."""
        for file in self.files:
            if (first := next(records := whole_records(file, self.options), None)) is None:
                if next(iter(Source(self.label, self.options, [file])), None):
                    raise ValueError(
                        f"{file} is plain text among other data; give each its place in data.mix"
                    )
                continue
            yield from itertools.chain([first], records)
        for shard in range(0 if self.files else self.shards):
            for row, record in enumerate(self._rows(shard), 1):
                yield f"{self.label}, shard {shard}, row {row}", without_nulls(record)

    def form(self, has_template: bool) -> str:
        """That of its first records, or "arrays". A `text` column gives way only to what has a mask."""
        if arrays := [file for file in self.files if holds_ids(file)]:
            if len(arrays) < len(self.files):
                raise ValueError(
                    f"{arrays[0]} is token ids among other data; give each its place in data.mix"
                )
            return "arrays"
        head, column = [], self.options.text_column
        with contextlib.suppress(ValueError):  # Reading it as text raises this again.
            if self.files and is_plain_table(self.files[0], self.options):
                return "text"
            records = whole_records(self.files[0], self.options) if self.files else self.records()
            for _, record in itertools.islice(records, _FIRST_RECORDS):
                head.append(record)
        form = next((form for record in head if (form := form_of(record, column)) != "text"), "text")
        name = (column or "text").strip().casefold()
        if any(isinstance(by_name(record).get(name), str) for record in head):
            masked = has_template if form == "chats" else form == "ids" and any(map(hides_ids, head))
            return form if masked and self.options.markers else "text"
        if form == "preferences":
            raise ValueError(
                f"{self.label} is preference data, whose rejected answers must not be learned; "
                "keep the good answers alone, or for a column of chats set data.text_column=chosen"
            )
        return form

    def key(self, cache: Cache) -> str:
        """Changes with the content, not with its place. A stream is too large to hash, and is sampled."""
        options = self.options
        if not self.files:
            content = take_chars(self, _GLANCE) if options.streaming else self.dataset._fingerprint
            return fingerprint(content, self.shards, options.text_column)
        digest = _glance if options.streaming else cache.file_digest
        try:
            files = [(format_by_name(file), digest(file)) for file in self.files]
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from error
        return fingerprint(files, options.text_column or "", options.sample_by)

    def _rows(self, shard: int) -> Iterator[dict[str, Any]]:
        dataset = self.dataset.shard(self.shards, shard) if self.shards > 1 else self.dataset
        try:
            for batch in dataset.iter(256):
                yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
        except Exception as error:  # It raises its own, Arrow's, the Hub client's and the HTTP library's.
            raise ValueError(f"{self.label}, shard {shard}: {' '.join(str(error).split())}") from error


def open_sources(path: Paths, validation_path: Paths | None, options: ReadOptions) -> list[Source]:
    """The training data, and then the validation data if it is given or the dataset has some."""
    datasets = _open_each(path, options)
    train = _joined([_choose(splits, "train") for splits in datasets])
    if validation_path is None:
        own = [splits["validation"] for splits in datasets if "validation" in splits and len(splits) > 1]
        return [train, _joined(own)] if own else [train]

    validation = open_held_out(validation_path, dataclasses.replace(options, name=None, revision=None))
    held_out = {file.resolve() for file in validation.files}
    kept = [file for file in train.files if file.resolve() not in held_out]
    if train.files and not kept:
        raise ValueError(f"validation_path covers all of {train.label}, which leaves nothing to train on")
    return [dataclasses.replace(train, files=kept), validation]


def open_held_out(path: Paths, options: ReadOptions) -> Source:
    return _joined([_choose(splits, "validation", "test") for splits in _open_each(path, options)])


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
    if len(sources) > 1 and (remote := [source.label for source in sources if not source.files]):
        raise ValueError(f"a list of paths takes files, folders and globs, not the dataset {remote[0]}")
    files = [file for source in sources for file in source.files]
    return dataclasses.replace(sources[0], label=", ".join(source.label for source in sources), files=files)


def _open_each(path: Paths, options: ReadOptions) -> list[dict[str, Source]]:
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return [_open_splits(os.fspath(each), options) for each in paths or [""]]


def _open_splits(path: str, options: ReadOptions) -> dict[str, Source]:
    if not path.strip():
        raise ValueError("the data path is empty")
    local = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    is_data_file = format_by_name(local) or holds_ids(local)
    if local.is_dir() and options.name:  # a clone of a Hub repository: its card defines the names
        return _load_dataset(str(local), options)
    if local.is_dir():
        splits = _folder_splits(local, options.strict)
    elif local.is_file():
        splits = {"train": [local]}
    elif local.exists():
        raise ValueError(f"{path} is a pipe or a device; the data is read more than once, so give a file")
    elif re.search(r"[*?[]", path):
        matches = sorted(map(Path, glob.glob(str(local), recursive=True)))  # noqa: PTH207 (absolute patterns)
        files = [file for file in matches if file.is_file() and not _NOT_DATA.fullmatch(file.name)]
        splits = {"train": files} if files else {}
    elif _HUB_NAME.fullmatch(path) and not is_data_file and not Path(local.parts[0]).is_dir():
        return _load_dataset(path, options)
    else:
        raise ValueError(f"no such file or folder: {path}")
    if not splits:
        raise ValueError(f"found no text, JSON, CSV, Parquet or Arrow files in {path}")
    return {split: Source(path, options, files) for split, files in splits.items()}


def _load_dataset(path: str, options: ReadOptions) -> dict[str, Source]:
    import datasets

    hub = {"name": options.name, "revision": options.revision, "streaming": options.streaming}
    try:
        splits = datasets.load_dataset(path, **hub)
    except Exception as error:  # it raises its own, the Hub client's and the HTTP library's
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is neither a local file nor a dataset that loads: {cause}") from error
    meanings = [_split_named(str(name)) for name in splits]  # "train_sft" is "train", if no other could be.
    return {
        meaning if meaning and meanings.count(meaning) == 1 else str(name): Source(path, options, (), dataset)
        for meaning, (name, dataset) in zip(meanings, splits.items(), strict=True)
    }


def _glance(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_GLANCE)).hexdigest()}"


def _folder_splits(folder: Path, strict: bool) -> dict[str, list[Path]]:
    """A folder's data files by split, or all as "train" if it is one of documents. Covers `save_to_disk`."""
    files = _data_files(folder, strict)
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
        _pass_over(unnamed, splits["train"], "whose names give no split", strict)
        return splits
    # A folder of documents, of which some happen to be about a train or a test. But no story is a table, is
    # called just "test", or differs from another's name by that word alone.
    subjects = collections.Counter(map(_subject, files))
    for file in splits.get("validation", []) + splits.get("test", []) if strict else []:
        named_so = any(map(_split_named_outright, file.relative_to(folder).parts))
        if named_so or format_by_name(file) != "text" or subjects[_subject(file)] > 1:
            raise ValueError(
                f"{file} is named as held-out data, but its folder is not one of splits; give data.path the "
                "training files alone, as a list or a glob, or set data.strict=false to train on all"
            )
    return {"train": files}


def _subject(file: Path) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", file.name.lower())).difference(*_SPLIT_WORDS.values())


def _pass_over(skipped: list[Path], kept: list[Path], why: str, strict: bool) -> None:
    """Pictures, a script or a list of words may lie beside a corpus. More text may well be part of it."""

    def is_text(file: Path) -> bool:
        with file.open("rb") as stream:
            return bool(format_by_name(file)) or b"\0" not in stream.read(1024)

    if strict and kept:
        readable = (file for file in skipped if file.is_file() and os.access(file, os.R_OK))
        sizes = {file: file.stat().st_size for file in readable if is_text(file)}
        if 10 * sum(sizes.values()) > sum(file.stat().st_size for file in kept if file.exists()):
            raise ValueError(
                f"{len(sizes)} file(s) {why}, such as {max(sizes, key=sizes.__getitem__)}, hold too much "
                "text to pass over; give data.path a list or a glob, or set data.strict=false to skip them"
            )
    logger.warning("skipping %d file(s) %s, such as %s", len(skipped), why, skipped[0])


def _split_named(name: str) -> str | None:
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, marks in _SPLIT_WORDS.items() if words & marks), None)


def _split_named_outright(name: str) -> str | None:
    """For a name that says nothing else: "valid", "test.txt", "train-00000-of-00004.jsonl.gz"."""
    words = set(re.findall(r"[^\W\d_]+", name.partition(".")[0].lower())) - {"of"}
    return next((split for split, marks in _SPLIT_WORDS.items() if words and words <= marks), None)


def _data_files(folder: Path, strict: bool) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if name[0] != "." and not _NOT_DATA.fullmatch(name)]
    known = sorted(filter(format_by_name, files)) or sorted(filter(holds_ids, files))
    if unknown := sorted(set(files) - set(known)):
        why = "of token ids, beside text" if all(map(holds_ids, unknown)) else "of unknown format"
        _pass_over(unknown, known, why, strict)
    return known
