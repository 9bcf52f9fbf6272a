"""A run's numbers, in `metrics.jsonl`."""

import contextlib
import json
import logging
import math
from pathlib import Path
from typing import Any

from galore_fp8.training.folder import METRICS, write_text

logger = logging.getLogger(__name__)

VERSION = 1
Row = dict[str, Any]


def read_metrics(folder: Path) -> list[Row]:
    """The rows of a run, without any line that a crash cut short."""
    file, rows = folder / METRICS, []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


class MetricsFile:
    """Opening it drops the rows after `step`, which the resumed run is about to write again."""

    def __init__(self, folder: Path, step: int) -> None:
        self._file = folder / METRICS
        kept = [row for row in read_metrics(folder) if row["step"] <= step]
        write_text(self._file, "".join(map(_line, kept)))
        self._unwritten = ""
        self._whole_bytes: int | None = None  # the file's size before a write that has not succeeded

    def log(self, row: Row) -> None:
        """A row that the disk has no room for waits, and goes with the next."""
        was_behind = bool(self._unwritten)
        self._unwritten += _line(row | {"version": VERSION})
        try:
            self.flush()
        except OSError as error:
            if not was_behind:
                logger.warning("%s. Make room before the next save", error)

    def flush(self) -> None:
        try:
            with self._file.open("ab") as stream:
                if self._whole_bytes is None:
                    self._whole_bytes = stream.tell()
                else:
                    stream.truncate(self._whole_bytes)
                stream.write(self._unwritten.encode())
        except OSError as error:
            raise OSError(f"cannot write {self._file}: {error.strerror}") from error
        self._unwritten, self._whole_bytes = "", None


def _line(row: Row) -> str:
    # JSON has no NaN.
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    return json.dumps(finite) + "\n"
