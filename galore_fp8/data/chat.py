"""From a record to a conversation, and from that to the ids of its chat template and the ones that count."""

import ast
import contextlib
import dataclasses
import functools
import json
import os
import re
from typing import Any, NamedTuple

import jinja2
import numpy as np

from galore_fp8.data.records import CHAT_COLUMNS, by_name, encodable, spells_turns
from galore_fp8.data.tokens import Tokenizer

Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "ipython": "tool",
}  # fmt: skip
_DUMMY = "\ue000dummy\ue001"  # private-use characters, which no template trims or splits at
_MAX_PREAMBLE = 64  # characters between an assistant's header and its words, such as an empty <think> block


class UnusableError(Exception):
    """Why one record is left out. Records are counted by these words."""


@dataclasses.dataclass
class Conversation:
    messages: list[Message]
    settings: dict[str, Any]  # for the template: its `tools`, and the record's `chat_template_kwargs`

    @property
    def answers(self) -> list[int]:
        """The turns to learn. OpenAI's files give the assistant's other turns a `weight` of 0."""
        turns = enumerate(self.messages)
        return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]


def conversation_of(record: dict[str, Any], column: str | None) -> Conversation:
    """Of `messages`, ShareGPT's `conversations`, `prompt` with `completion`, or Alpaca's fields."""
    fields = {name: None if _is_missing(value) else value for name, value in by_name(record).items()}
    listed = [column.strip().casefold()] if column else [name for name in CHAT_COLUMNS if fields.get(name)]
    if listed:
        messages = _messages(_parsed(fields.get(listed[0]), "a conversation"), "user")
        if messages and messages[0]["role"] == "assistant":  # such as `chosen`, which follows a `prompt`
            prompt = fields.get("prompt")
            messages = (
                _messages(_parsed(prompt, "a prompt") if spells_turns(prompt) else prompt, "user") + messages
            )
    else:
        prompt, answer = fields.get("prompt"), fields.get("completion")
        if spells_turns(prompt) and spells_turns(answer):  # One alone may well be the subject of a question.
            prompt, answer = _parsed(prompt, "a prompt"), _parsed(answer, "a completion")
        if "instruction" in fields:
            parts = (_text(fields.get(name)) for name in ("instruction", "input"))
            prompt, answer = "\n\n".join(filter(str.strip, parts)), fields.get("output")
        messages, history = [], _parsed(fields.get("history"), "a history") or []
        for pair in history if isinstance(history, list) else [history]:
            if not isinstance(pair, list) or len(pair) != 2:
                raise UnusableError("a history that is not pairs of turns")
            messages += _messages(pair[0], "user") + _messages(pair[1], "assistant")
        if not (context := _messages(prompt, "user")):
            raise UnusableError("no prompt")
        messages += [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in context]
        messages += _messages(answer, "assistant")
    if not messages:
        raise UnusableError("no prompt")
    if messages[0]["role"] != "system":
        messages = _messages(fields.get("system"), "system") + messages
    settings = _parsed(fields.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(settings, dict):
        raise UnusableError("chat_template_kwargs that are not an object")
    return Conversation(messages, settings | {"tools": _parsed(fields.get("tools"), "tools") or None})


def _messages(value: Any, role: str) -> list[Message]:
    """A list of turns, or the text of one turn by `role`."""
    if isinstance(value, list):
        return [_message(turn) for turn in value]
    return [{"role": role, "content": text}] if (text := _text(value)).strip() else []


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UnusableError("a turn that is not an object")
    rest = {key: value for key, value in turn.items() if not _is_missing(value) and value != []}
    if tool_calls := _parsed(rest.pop("tool_calls", None), "tool_calls"):
        rest["tool_calls"] = tool_calls
    name = str(rest.pop("role", rest.pop("from", None))).strip().casefold()
    if name not in _ROLES:
        raise UnusableError(f"the unknown role {name[:30]!r}")
    content = rest.pop("content", rest.pop("value", None))
    calls = _parsed(content, "a call") if name == "function_call" else rest.pop("function_call", None)
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        rest["tool_calls"] = [{"type": "function", "function": call} for call in listed]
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


def _parsed(value: Any, what: str) -> Any:
    """Tables keep nested values as text: JSON, or from pandas Python's literals."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value.strip() or "null")
    try:
        return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise UnusableError(f"{what} in text that is not JSON") from None


class Rendered(NamedTuple):
    ids: np.ndarray
    counted: np.ndarray  # bool, for each id


class _Frame(NamedTuple):
    """What a template writes around an assistant's words."""

    header: str
    closing: str
    last_closing: str  # at the end of the conversation


class Template:
    """A tokenizer's chat template. It needs no generation markers, and may rewrite earlier turns."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.backend, self.loaded = tokenizer.backend, tokenizer.for_transformers()
        if not self.loaded.chat_template:
            raise ValueError(
                "the data is chats, and the tokenizer has no chat template; "
                "set data.chat_template to a Jinja file, or to a tokenizer that has one"
            )
        if self.backend is None or not tokenizer.markers:
            raise ValueError("chats need data.special_tokens=tokens, and a tokenizer with a tokenizer.json")
        self._frame = functools.cache(self._find_frame)
        try:
            self.end_of_turn, _ = self._first_marker(self._frame("{}").last_closing)
        except UnusableError as error:
            raise ValueError(f"cannot write even one question and its answer: {error}") from None

    def text(self, messages: list[Message], settings: dict[str, Any], **options: Any) -> str:
        return encodable(self._apply(messages, settings, tokenize=False, **options))

    def render(self, conversation: Conversation, train_on: str) -> Rendered:
        messages, settings, answers = conversation.messages, conversation.settings, conversation.answers
        if train_on == "assistant" and not answers:
            raise UnusableError("no assistant turn")
        text = self.text(messages, settings)
        encoded = self.backend.encode(text, add_special_tokens=False)
        ids = np.array(encoded.ids, np.int64)
        counted = np.full(len(ids), train_on == "all")
        if train_on == "all":
            return Rendered(ids, counted)

        source = self.loaded.get_chat_template(None, settings["tools"])
        if re.search(r"\{%-?\s*generation\s*-?%\}", source) and all(m.get("weight") != 0 for m in messages):
            marked = self._apply(messages, settings, return_dict=True, return_assistant_tokens_mask=True)
            counted[:] = marked["assistant_masks"]
            ends = ids == self.end_of_turn  # Some templates close their marker before it.
            counted[1:] |= counted[:-1] & ~ends[:-1] & ends[1:]
        else:
            token_ends, stop = np.array([end for _, end in encoded.offsets]), 0
            for index in answers:
                start, stop = self._by_dummy(conversation, index, text) or self._by_search(
                    conversation, index, text, stop
                )
                counted |= (token_ends > start) & (token_ends <= stop)
        return Rendered(ids, counted)

    def _by_dummy(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """Where turn `index` lies in `text`: what surrounds it also surrounds a dummy in its place."""
        messages, settings = list(conversation.messages), conversation.settings
        messages[index] = {"role": "assistant", "content": _DUMMY}
        try:
            before, dummy, after = self.text(messages, settings).partition(_DUMMY)
        except UnusableError:
            return None
        header, closing, last_closing = self._frame(json.dumps(settings | {"tools": None}, sort_keys=True))
        rest = after[_shared(after, last_closing if index == len(messages) - 1 else closing) :]
        start = _shared(before.rstrip(" "), text)
        if not dummy or not text.endswith(rest) or start < len(before) - _MAX_PREAMBLE:
            return None
        found = before.rfind(header, max(0, len(before) - len(header) - _MAX_PREAMBLE)) if header else -1
        return (start if found < 0 else min(start, found + len(header))), len(text) - len(rest)

    def _by_search(self, conversation: Conversation, index: int, text: str, after: int) -> tuple[int, int]:
        """For a tool call, which later turns may depend on: look for what it adds to the turns before it."""
        messages, settings = conversation.messages[: index + 1], conversation.settings
        answered = self.text(messages, settings)
        if span := self._by_dummy(Conversation(messages, settings), index, answered):
            turn = answered[slice(*span)]
        else:  # Only a last resort: Mistral's writes a question otherwise once it is answered.
            prompt = self.text(messages[:index], settings, add_generation_prompt=True)
            turn = answered[_shared(prompt, answered) :]
        if (start := text.find(turn, after)) < 0:
            raise UnusableError("an assistant turn that cannot be found in the template's text")
        return start, start + len(turn)

    def _find_frame(self, settings_json: str) -> _Frame:
        settings, question = json.loads(settings_json), [{"role": "user", "content": "?"}]
        asked = self.text(question, settings)
        prompted = self.text(question, settings, add_generation_prompt=True)
        exchange = [*question, {"role": "assistant", "content": _DUMMY}]
        closing = last = self.text(exchange, settings).partition(_DUMMY)[2]
        between = self.text([*exchange, *question], settings).partition(_DUMMY)[2].partition("?")[0]
        if not between.startswith(last):  # It runs up to a marker, and takes in the line's end.
            end = self._first_marker(between)[1] or _shared(between, last)
            closing = between[: len(between) - len(between[end:].lstrip("\n"))]
        if asked == prompted and last.startswith(closing):  # Some end by prompting, whether asked to or not.
            last = closing
        return _Frame(prompted[_shared(asked, prompted) :].rstrip(" "), closing, last)

    def _first_marker(self, text: str) -> tuple[int | None, int]:
        """The id of the first added token in `text`, and where it ends."""
        encoded, added = (
            self.backend.encode(text, add_special_tokens=False),
            self.backend.get_added_tokens_decoder(),
        )
        ends = zip(encoded.ids, encoded.offsets, strict=True)
        return next(((token, end) for token, (_, end) in ends if token in added), (None, 0))

    def _apply(self, messages: list[Message], settings: dict[str, Any], **options: Any) -> Any:
        try:
            return self.loaded.apply_chat_template(messages, **settings | options)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise UnusableError(f"the chat template's error {' '.join(str(error).split())[:120]!r}") from None


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    if second.startswith(first):
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (they are no paths)
