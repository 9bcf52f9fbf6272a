"""JSON and JSON Lines. One reader serves both, since each is often given the other's suffix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data.columns import record_texts, same_name
from galore_fp8.data.decoding import check_record_size, peek, read_text

_SPACE = re.compile(r"[\s\ufeff]*")  # concatenated files leave byte-order marks between records
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "documents", "texts")


def json_texts(path: Path, column: str | None) -> Iterator[str]:
    head, records = peek(_records(path), 2)
    if len(head) == 1 and isinstance(head[0][1], dict):
        line, table = head[0]
        records = ((line, record) for record in _unwrap(table, column))
    return record_texts(records, column, f"{path}, line")


def _unwrap(table: dict[str, Any], column: str | None) -> list[Any]:
    """The records of a file that is one object: {"data": [records or strings]}, or one record."""
    for name, value in table.items():
        if same_name(name, column):
            if isinstance(value, dict) and all(key.isdigit() for key in value):  # pandas' default
                return list(value.values())
            return value if isinstance(value, list) else [table]
    lists = {name: value for name, value in table.items() if value and isinstance(value, list)}
    if len(lists) == 1:
        ((name, values),) = lists.items()
        # Under another name, a list of strings is one record's tags or authors.
        is_corpus = column is None and (len(table) == 1 or name.casefold() in _WRAPPERS)
        if isinstance(values[0], dict) or (is_corpus and isinstance(values[0], str)):
            return values
    return [table]


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """(line, value) for each top-level value, or each element of a top-level array, in flat memory."""
    cursor = _Cursor(path)
    in_array = False
    while char := cursor.next_char():
        if char == ("]" if in_array else "["):
            in_array = not in_array
            cursor.position += 1
        elif char == ",":
            cursor.position += 1
        else:
            yield cursor.line, cursor.value()
    if in_array:
        raise ValueError(f"{path}, line {cursor.line}: invalid JSON: the file ends inside an array")


class _Cursor:
    """A position in a text of which only a window is in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.chunks = path, read_text(path)
        self.text, self.position, self.line = "", 0, 1

    def next_char(self) -> str:
        """Skip white space and show the next character; "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.position)
            assert space is not None
            self._advance(space.end())
            if self.position < len(self.text) or not self._extend():
                return self.text[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # A literal or an escape that the window cuts in two is reported at its start.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_short and self._extend()):
                    self._advance(min(error.pos, len(self.text.rstrip())))
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise ValueError(f"{self.path}, line {self.line}: invalid JSON: {cause}") from None
            except RecursionError:
                raise ValueError(f"{self.path}, line {self.line}: the JSON is nested too deeply") from None
            else:
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _extend(self) -> bool:
        """Double the unread text, so that parsing a huge record again and again stays linear."""
        unread = self.text[self.position :]
        check_record_size(len(unread), f"{self.path}, line {self.line}")
        parts, added = [unread], 0
        while added <= len(unread) and (chunk := next(self.chunks, "")):
            parts.append(chunk)
            added += len(chunk)
        if added:
            self.text, self.position = "".join(parts), 0
        return added > 0
