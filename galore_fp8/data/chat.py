"""From a conversation to the ids of its chat template, and the ones that count."""

import collections
import contextlib
import functools
import itertools
import json
import os
import re
from typing import Any, NamedTuple

import jinja2
import numpy as np

from galore_fp8.data.conversation import Conversation, Message, Note, UnusableError, as_function, parsed
from galore_fp8.data.records import encodable
from galore_fp8.data.tokens import Tokenizer

_DUMMY = "\ue000dummy\ue001"  # private-use characters, which no template trims or splits at
_MAX_PREAMBLE = 64  # characters between an assistant's header and its words, such as an empty <think> block


class Rendered(NamedTuple):
    ids: np.ndarray
    counted: np.ndarray  # bool, for each id


class _Frame(NamedTuple):
    """What a template writes around an assistant's words."""

    header: str
    closing: str
    last_closing: str  # at the end of the conversation


class _CallStyle(NamedTuple):
    """What a template needs if it is to write a tool call."""

    needs_ids: bool
    takes_text: bool  # It writes arguments that are given as text as they are.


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

    def render(self, conversation: Conversation, train_on: str, note: Note) -> Rendered:
        messages, settings = self._with_writable_calls(conversation.messages), conversation.settings
        conversation = Conversation(messages, settings)
        spoken = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
        wanted = [index for index in spoken if messages[index].get("weight") != 0]  # as in OpenAI's files
        answers = [index for index in wanted if not self._is_empty(messages[index])]
        if any("tool_calls" in turn for turn in messages) and not self._call_style:
            note("found {} with tool calls, which this chat template does not write")
        if train_on == "assistant" and not answers:
            raise UnusableError("only empty answers" if wanted else "no assistant turn")
        text = self.text(messages, settings)
        if train_on == "assistant" and answers != wanted:
            note("kept {} with an empty answer, which is not learned")
        if any(turn["role"] == "system" and not _holds(text, turn["content"]) for turn in messages):
            note("kept {} with a system turn that this chat template drops (see data.chat_template)")
        if answers and not _holds(text, messages[answers[-1]]["content"]):
            note("kept {} whose last answer this chat template shortens (see data.chat_template)")
        encoded = self.backend.encode(text, add_special_tokens=False)
        ids = np.array(encoded.ids, np.int64)
        counted = np.full(len(ids), train_on == "all")
        if train_on == "all":
            return Rendered(ids, counted)

        source = self.loaded.get_chat_template(None, settings["tools"])
        if re.search(r"\{%-?\s*generation\s*-?%\}", source) and answers == spoken:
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

    def _is_empty(self, turn: Message) -> bool:
        """Whether learning it would teach the model to answer with nothing."""
        thinks = turn.get("reasoning_content") or turn.get("thinking")
        return not (turn["content"].strip() or thinks or ("tool_calls" in turn and self._call_style))

    def _with_writable_calls(self, messages: list[Message]) -> list[Message]:
        """OpenAI's arguments are JSON text, which most templates would quote. ShareGPT's calls have no id."""
        fitted: list[Message] = []
        unanswered = collections.deque[str]()
        for turn in messages:
            calls = turn.get("tool_calls")
            if type(calls) is list and all(type(x) is dict for x in calls) and (style := self._call_style):
                if not style.takes_text:
                    calls = list(map(_with_parsed_arguments, calls))
                if style.needs_ids:
                    calls = [{"id": f"call{len(fitted):03}{i:02}"} | call for i, call in enumerate(calls)]
                    unanswered = collections.deque(call["id"] for call in calls)
                turn = turn | {"tool_calls": calls}
            elif turn["role"] == "tool" and unanswered:
                turn = {"tool_call_id": unanswered.popleft()} | turn
            fitted.append(turn)
        return fitted

    @functools.cached_property
    def _call_style(self) -> _CallStyle | None:
        """Found by trial. None if the template writes no calls."""
        spelled = '{"a":"b"}'
        for needs_ids, arguments in itertools.product([False, True], [spelled, {}]):
            call = as_function({"name": _DUMMY, "arguments": arguments})
            calls = [call | {"id": "call00000"} if needs_ids else call]
            answer: Message = {"role": "assistant", "content": "", "tool_calls": calls}
            with contextlib.suppress(UnusableError):
                if _DUMMY in (text := self.text([{"role": "user", "content": "?"}, answer], {})):
                    return _CallStyle(needs_ids, spelled in text)
        return None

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


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := call.get("function"), dict):
        return call | {"function": _with_parsed_arguments(function)}
    if isinstance(arguments := call.get("arguments"), str):
        return call | {"arguments": parsed(arguments, "a call's arguments") or {}}
    return call


def _holds(text: str, content: str) -> bool:
    """Whether `text` has every word of `content`. Templates respace, and rewrite the tags around thinking."""
    return content.strip() in text or all(word in text for word in set(re.findall(r"\w+", content)))


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    if second.startswith(first):
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (they are no paths)
