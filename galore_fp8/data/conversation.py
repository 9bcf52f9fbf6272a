"""From a record, in any of the forms that chats come in, to its turns."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from galore_fp8.data.records import CHAT_COLUMNS, by_name, spells_turns

Message = dict[str, Any]
Note = Callable[[str], None]  # Takes what is amiss with a record, with `{}` for the count of such records.

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "ipython": "tool",
}  # fmt: skip
# A quoted string, or else the gap that numpy prints between two objects.
_STRING_OR_GAP = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|\}\s+(?=\{)""")


class UnusableError(Exception):
    """Why one record is left out. Records are counted by these words."""


@dataclasses.dataclass
class Conversation:
    messages: list[Message]
    settings: dict[str, Any]  # for the template: its `tools`, and the record's `chat_template_kwargs`


def conversation_of(record: dict[str, Any], column: str | None, note: Note) -> Conversation:
    """Of `messages`, ShareGPT's `conversations`, `prompt` with `completion`, or Alpaca's fields."""
    fields = {name: None if _is_missing(value) else value for name, value in by_name(record).items()}
    listed = [column.strip().casefold()] if column else [name for name in CHAT_COLUMNS if fields.get(name)]
    if listed:
        messages = _messages(parsed(fields.get(listed[0]), "a conversation"), "user")
        if messages and messages[0]["role"] == "assistant":  # such as `chosen`, which follows a `prompt`
            prompt = fields.get("prompt")
            messages = (
                _messages(parsed(prompt, "a prompt") if spells_turns(prompt) else prompt, "user") + messages
            )
    else:
        prompt, answer = fields.get("prompt"), fields.get("completion")
        if spells_turns(prompt) and spells_turns(answer):  # One alone may well be the subject of a question.
            prompt, answer = parsed(prompt, "a prompt"), parsed(answer, "a completion")
        if "instruction" in fields and (answer is None or fields.get("output") is not None):
            parts = (_text(fields.get(name)) for name in ("instruction", "input"))
            prompt, answer = "\n\n".join(filter(str.strip, parts)), fields.get("output")
        messages, history = [], parsed(fields.get("history"), "a history") or []
        for pair in history if isinstance(history, list) else [history]:
            if not isinstance(pair, list) or len(pair) != 2:
                raise UnusableError("a history that is not pairs of turns")
            messages += _messages(pair[0], "user") + _messages(pair[1], "assistant")
        if not (context := _messages(prompt, "user")):
            raise UnusableError("no prompt")
        for name in ("input", "context"):
            if isinstance(given := fields.get(name), str) and not any(
                given.strip() in turn["content"] for turn in context
            ):
                note(f"kept {{}} without their {name!r}, which is not read; add it to the prompt")
        messages += [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in context]
        messages += _messages(answer, "assistant")
    if not messages:
        raise UnusableError("no prompt")
    if messages[0]["role"] != "system":
        messages = _messages(fields.get("system"), "system") + messages
    settings = parsed(fields.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(settings, dict):
        raise UnusableError("chat_template_kwargs that are not an object")
    tools = parsed(fields.get("tools"), "tools")
    if listed == ["conversations"] and isinstance(tools, list):  # ShareGPT's are bare, like its calls.
        tools = [as_function(tool) if "name" in by_name(tool) else tool for tool in tools]
    return Conversation(messages, settings | {"tools": tools or None})


def as_function(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _messages(value: Any, role: str) -> list[Message]:
    """A list of turns, or the text of one turn by `role`."""
    if isinstance(value, list):
        return [_message(turn) for turn in value]
    return [{"role": role, "content": text}] if (text := _text(value)).strip() else []


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UnusableError("a turn that is not an object")
    rest = {key: value for key, value in turn.items() if not _is_missing(value) and value != []}
    if tool_calls := parsed(rest.pop("tool_calls", None), "tool_calls"):
        rest["tool_calls"] = tool_calls
    name = str(rest.pop("role", rest.pop("from", None))).strip().casefold()
    if name not in _ROLES:
        raise UnusableError(f"the unknown role {name[:30]!r}")
    content = rest.pop("content", rest.pop("value", None))
    calls = parsed(content, "a call") if name == "function_call" else rest.pop("function_call", None)
    if calls:
        rest["tool_calls"] = list(map(as_function, calls if isinstance(calls, list) else [calls]))
        content = None if name == "function_call" else content
    if content is None and "tool_calls" not in rest:
        raise UnusableError("a turn with no content")
    return {"role": _ROLES[name], "content": _text(content), **rest}


def _text(content: Any) -> str:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise UnusableError("content that is not text")
        return "".join(part["text"] for part in content)
    if _is_missing(content):
        return ""
    try:
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    except TypeError:  # Parquet has bytes and dates.
        raise UnusableError("content that is not text") from None


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN


def parsed(value: Any, what: str) -> Any:
    """Tables keep nested values as text: JSON, or from pandas Python's literals, or numpy's."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value.strip() or "null")
    try:
        literal = _STRING_OR_GAP.sub(lambda match: match[1] or "}, ", value.strip())
        return json.loads(json.dumps(ast.literal_eval(literal)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise UnusableError(f"{what} in text that is not JSON") from None
