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
    for file in files:
        # The outermost name decides: test/great_train_robbery.txt is test data.
        split = next(filter(None, map(_split_named, file.relative_to(folder).parts)), None)
        (splits.setdefault(split, []) if split else unnamed).append(file)
    held_out = splits.get("validation") or splits.get("test")
    if not unnamed or ("train" in splits and (folder / "dataset_dict.json").exists()):
        return splits
    # A few such names among the rest mean documents, of which one happens to be about a train or a test.
    if not held_out or 2 * len(unnamed) >= len(files):
        if held_out:
            logger.warning("%s is read as ordinary text; to hold it out, set validation_path", held_out[0])
        return {"train": files}
    if "train" in splits:
        logger.warning("skipping %d file(s) whose names give no split, such as %s", len(unnamed), unnamed[0])
    else:
        logger.warning(
            "training on only the %d file(s) not named as held out, as %s is", len(unnamed), held_out[0]
        )
    return {"train": unnamed} | splits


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


def _data_files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if name[0] != "." and not NOT_DATA.fullmatch(name)]
    if unknown := sorted(file for file in files if not format_by_name(file)):
        logger.warning("skipping %d file(s) of unknown format, such as %s", len(unknown), unknown[0])
    return sorted(filter(format_by_name, files))
