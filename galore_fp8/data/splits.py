"""Which files of a folder, or splits of a dataset, are for training, validation and test: by their names."""

import logging
import os
import re
from pathlib import Path
from typing import TypeVar

from galore_fp8.data.files import format_by_name

logger = logging.getLogger(__name__)

T = TypeVar("T")

NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_(info|infos|dict)|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "eval"},
}


def folder_splits(folder: Path) -> dict[str, list[Path]]:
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


def with_usual_names(splits: dict[str, T]) -> dict[str, T]:
    """Rename a dataset's "train_sft" to "train", and so on, where no other split could be meant."""
    meanings = [_split_named(name) for name in splits]
    return {
        meaning if meaning and meanings.count(meaning) == 1 else name: split
        for meaning, (name, split) in zip(meanings, splits.items(), strict=True)
    }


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
        files += [Path(parent, name) for name in names if name[0] != "." and not NOT_DATA.fullmatch(name)]
    if unknown := sorted(file for file in files if not format_by_name(file)):
        logger.warning("skipping %d file(s) of unknown format, such as %s", len(unknown), unknown[0])
    return sorted(filter(format_by_name, files))
