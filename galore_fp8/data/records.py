"""What a record holds, and which of its columns is the text. What could be either of two is refused."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from galore_fp8.data.files import Document
from galore_fp8.kernels.layers.cross_entropy import IGNORED

Record = tuple[int, Any]  # its line or row, and a dict of columns, a string or None

_SAMPLE_RECORDS = 200
CHAT_COLUMNS = ("messages", "conversations", "conversation")
MASK_COLUMNS = {"labels": IGNORED, "assistant_masks": 0, "completion_mask": 0}  # with what hides an id
_CHAT_PAIRS = ({"prompt", "completion"}, {"instruction", "output"})
_ANSWERS = {"answer", "response", "output", "completion", "solution"}
_QUESTIONS = {"question", "prompt", "instruction", "input", "query", "problem"}
_PREFERENCES = ({"chosen", "rejected"}, {"prompt", "completion", "label"})
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|model)["']""", re.IGNORECASE)
_NUMBER = re.compile(r"[\W\d_]*|[\d.]+e[-+]?\d+|true|false|null|nan|n/?a", re.IGNORECASE)  # or a date, a flag
# Two words, or a script without spaces: Thai to Burmese, Khmer, Japanese and Chinese.
_PROSE = re.compile(r"[^\W\d_]\W*\s\W*[^\W\d_]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")
_FILE_NAME = re.compile(r".{0,250}\w\.[A-Za-z]\w{1,3}")


def by_name(record: Any) -> dict[str, Any]:
    """A record's fields, under names in lower case."""
    return {name.strip().casefold(): value for name, value in record.items()} if type(record) is dict else {}


def form_of(record: Any, column: str | None = None) -> str:
    """What a record, or its `column`, holds: "chats", "ids", "preferences" or "text"."""
    fields = by_name(record)
    if column is None and any(names <= fields.keys() for names in _PREFERENCES):
        return "preferences"
    for name in [column.strip().casefold()] if column else [*CHAT_COLUMNS, "input_ids"]:
        value = fields.get(name)
        if spells_turns(value):
            return "chats"
        if value and isinstance(value, list):
            if by_name(value[0]).keys() & {"role", "from"}:
                return "chats"
            if type(value[0]) is int and name not in CHAT_COLUMNS:
                return "ids"
    return "chats" if column is None and any(names <= fields.keys() for names in _CHAT_PAIRS) else "text"


def hides_ids(record: Any) -> bool:
    """Whether it keeps some of its ids out of the loss."""
    fields = by_name(record)
    return any(isinstance(mask := fields.get(name), list) and x in mask for name, x in MASK_COLUMNS.items())


def spells_turns(value: Any) -> bool:
    """Whether it is a list of turns as a table's cell holds one: as text, in JSON's spelling or Python's."""
    return isinstance(value, str) and bool(_LIST_OF_OBJECTS.match(value) and _ROLE.search(value))


def without_nulls(value: Any) -> Any:
    """Arrow gives every nested object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def names_chats(header: list[str]) -> bool:
    names = set(by_name(dict.fromkeys(header)))
    return any(each <= names for each in (*_CHAT_PAIRS, *_PREFERENCES, {"messages"}, {"conversations"}))


def documents_of(records: Iterable[Record], wanted: str | None, place: str) -> Iterator[Document]:
    """The text of each record. `place` and the record's number say where it is, in a message."""
    head, records = peek(records, _SAMPLE_RECORDS)
    rows = [record for _, record in head if isinstance(record, dict)]
    column = _text_column(rows, wanted, f"{place} {head[0][0]}") if any(rows) else wanted or "text"
    usual = {name for row in rows if column in row for name in row}
    for number, text in records:
        if isinstance(text, dict):
            keys = [column] if column in text else called(text, column)
            if not keys and text.keys() - usual:  # Some writers leave a null out, but add nothing for it.
                raise ValueError(
                    f"{place} {number}: this record has {list(text)} but no {column!r}; "
                    "every record needs the one column that data.text_column names"
                )
            text = text[keys[0]] if keys else None
        if isinstance(text, str):
            yield [_normalized(text)]
        elif text is None or text != text:  # pandas writes a missing value as NaN
            yield []
        else:
            raise ValueError(f"{place} {number}: expected a string for {column!r}, got {text!r:.60}")


def _text_column(rows: list[dict[str, Any]], wanted: str | None, where: str) -> str:
    """`wanted` or "text"; failing that, the only column of strings, unless it is an ID or a label."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    matches = called(names, wanted)
    if not matches and wanted is None:
        values = {name: [row[name] for row in rows if row.get(name)] for name in names}
        nested = {name for name in names if any(isinstance(value, list | dict) for value in values[name])}
        # Beside a chat, token ids or longer lists of text, a lone column of strings only describes them.
        ids = any(type(value) is list and type(value[0]) is int for name in nested for value in values[name])
        described = ids or nested.intersection(CHAT_COLUMNS)
        nested_chars = math.inf if described else sum(_chars(values[name]) for name in nested)
        strings = [name for name in names if 2 * sum(map(is_words, values[name])) > len(values[name])]
        if len(strings) == 1 and _chars(texts := values[strings[0]]) > nested_chars:
            matches = strings if len(names) == 1 or any(map(_is_prose, map(str, texts))) else []
        asks = any(called(matches or names, name) for name in _QUESTIONS)
        if asks and any(called(names, name) for name in _ANSWERS):  # Numeric answers would be left behind.
            raise ValueError(
                f"{where}: {names} look like questions and their answers; call those columns prompt and "
                "completion to train on chats, or set data.text_column to train on one as text"
            )
    if len(matches) != 1:
        raise ValueError(
            f"{where}: found no single column called {wanted or 'text'!r} among {names}; "
            "set data.text_column to one of plain text or of turns, or add one"
        )
    return matches[0]


def called(names: Iterable[str], wanted: str | None) -> list[str]:
    """The names that are `wanted`, or "text": exactly, else in any letter case."""
    wanted = wanted or "text"
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return [wanted] if wanted in alike else alike


def is_words(value: Any) -> bool:
    return isinstance(value, str) and not _NUMBER.fullmatch(value.strip())


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(text)) and not _FILE_NAME.fullmatch(text)


def _chars(value: Any, depth: int = 8) -> int:
    if isinstance(value, list | dict) and depth:
        return sum(_chars(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half an emoji, and scraped text does
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text


def _normalized(text: str) -> str:
    text = encodable(text)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def peek(items: Iterable[Any], count: int) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` items, and an iterator that still yields all of them."""
    rest = iter(items)
    head = list(itertools.islice(rest, count))
    return head, itertools.chain(head, rest)
