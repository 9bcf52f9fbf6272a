"""Which column of a table holds the text."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from galore_fp8.data.decoding import peek

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200
# Chats and token ids. Beside one of these, the only column of strings is an id or a label.
_NOT_PLAIN_TEXT = ("messages", "conversation", "conversations", "input_ids")


def same_name(name: str, wanted: str | None) -> bool:
    return name.strip().casefold() == (wanted or "text").strip().casefold()


def choose_column(
    names: Sequence[str], strings: Sequence[str], wanted: str | None, where: str, lists: Sequence[str] = ()
) -> str:
    """`wanted` or "text", in any letter case; failing that, the only one of the string columns."""
    exact = [name for name in names if name == (wanted or "text")]
    matches = exact or [name for name in names if same_name(name, wanted)]
    if not matches and wanted is None:
        if other := [name for name in lists if name in _NOT_PLAIN_TEXT]:
            raise ValueError(
                f"{where}: {other[0]!r} is not plain text, and there is no column called 'text' among "
                f"{list(names)}; add one, or set text_column"
            )
        matches = list(strings)
    if len(matches) == 1:
        return matches[0]
    raise ValueError(
        f"{where}: found no single column called {wanted or 'text'!r} among {list(names)}; "
        "set text_column to the one that holds the text"
    )


def record_texts(records: Iterable[tuple[int, Any]], wanted: str | None, place: str) -> Iterator[str]:
    """The text of each (number, dict or string). `place` and the number say where it is, in a message."""
    head, records = peek(records, SAMPLE_ROWS)
    rows = [record for _, record in head if isinstance(record, dict)]
    names = list(dict.fromkeys(name for row in rows for name in row))
    strings = [name for name in names if any(isinstance(row.get(name), str) for row in rows)]
    lists = [name for name in names if any(isinstance(row.get(name), list) for row in rows)]
    column = (
        choose_column(names, strings, wanted, f"{place} {head[0][0]}", lists) if names else wanted or "text"
    )
    warned = False
    for number, text in records:
        if isinstance(text, dict):
            key = column if column in text else next((key for key in text if same_name(key, column)), None)
            if key is None and not warned:
                logger.warning("%s %d: skipping this and any later record without %r", place, number, column)
                warned = True
            text = text.get(key)
        if isinstance(text, str):
            yield text
        elif text is not None and text == text:  # pandas writes a missing value as NaN
            raise ValueError(f"{place} {number}: expected a string for {column!r}, got {text!r:.60}")
