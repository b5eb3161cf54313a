"""One choice of a reply, joined from its chunks, and where two of them first differ."""

import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from draftmesh.tools.verify.replies import Choice, PromptFields, Reply

_TEXTS = ("reasoning", "reasoning_content", "text", "refusal")
_REQUIRED = (*_TEXTS, "finish_reason")  # as are calls; the others count only if they were logged
_SHOWN_CHARACTERS = 80


@dataclass
class _Field:
    items: list[Any] = field(default_factory=list)  # characters, token ids or logprobs
    # For each item, the first and the last token that it may be from, counted from 1. They differ
    # after tokens that gave no text: markup, part of a character, or what may be a stop string.
    tokens: list[tuple[int, int]] = field(default_factory=list)

    def extend(self, items: Sequence[Any], tokens: tuple[int, int]) -> None:
        self.items += items
        self.tokens += [tokens] * len(items)

    @property
    def text(self) -> str:
        return "".join(self.items)


@dataclass
class _Call:
    name: _Field = field(default_factory=_Field)
    arguments: _Field = field(default_factory=_Field)

    def values(self) -> Any:
        """None unless the call is whole."""
        try:
            return json.loads(self.arguments.text)
        except (ValueError, RecursionError):
            return None


def _pieces(choice: Choice, reply: Reply) -> Iterator[tuple[str, Sequence[Any] | None]]:
    for name in PromptFields.__struct_fields__:
        yield name, getattr(choice, name) or getattr(reply, name)
    yield "text", choice.text
    for message in filter(None, (choice.message, choice.delta)):
        yield "role", message.role and [message.role]
        # A client may have kept only one of the two names.
        yield "reasoning", message.reasoning or message.reasoning_content
        yield "reasoning_content", message.reasoning_content or message.reasoning
        yield "text", message.content
        yield "refusal", message.refusal
    yield "token_ids", choice.token_ids
    for name, entries in (choice.logprobs or {}).items():
        yield f"logprobs.{name}", entries
    yield "finish_reason", choice.finish_reason and [choice.finish_reason]
    yield "stop_reason", None if choice.stop_reason is None else [choice.stop_reason]


class Answer:
    def __init__(self) -> None:
        self.seed: int | None = None
        self._fields: dict[str, _Field] = defaultdict(_Field)
        self._calls: dict[int, _Call] = defaultdict(_Call)
        self._num_tokens = self._num_shown = 0  # and those up to the last one that gave text
        self._num_checked: dict[str, int] = {}  # each field's items, by `has_strayed`

    def add(self, choice: Choice, reply: Reply) -> None:
        self._num_tokens += len(choice.token_ids or ())
        last = (self._num_tokens, self._num_tokens)
        unshown = (min(self._num_shown + 1, self._num_tokens), self._num_tokens)
        self.seed = self.seed if choice.seed is None else choice.seed
        for name, items in _pieces(choice, reply):
            if items and name in _TEXTS:
                self._num_shown = self._num_tokens
            if items:
                self._fields[name].extend(items, unshown if name in _TEXTS else last)
        for message in filter(None, (choice.message, choice.delta)):
            is_delta = message is choice.delta  # a client takes a whole message's calls as listed
            calls = [(c.index if is_delta else None, c.function) for c in message.tool_calls or ()]
            calls += [(0, message.function_call)] if message.function_call else []
            for index, function in calls:
                call = self._calls[len(self._calls) if index is None else index]
                call.name.extend(function.name or "", unshown)
                call.arguments.extend(function.arguments or "", unshown)
                self._num_shown = self._num_tokens

    @property
    def finish_reason(self) -> str:
        return self._fields.get("finish_reason", _Field()).text

    def prediction(self) -> str:
        """What the model wrote, but for its markup."""
        parts = [self._fields.get(name, _Field()).text for name in ("reasoning", "text")]
        for call in self._calls.values():
            parts += [call.name.text, call.arguments.text]
            if isinstance(values := call.values(), dict):  # some formats write strings unescaped
                parts += [value for value in values.values() if isinstance(value, str)]
        return "\n".join(filter(None, parts))

    def drop_withdrawn_calls(self) -> None:
        """As an unstreamed reply does. The call that the token limit has cut stays."""
        cut = max(self._calls, default=None) if self.finish_reason == "length" else None
        for index, call in list(self._calls.items()):
            is_cut = index == cut and not self._has_text_after(call)
            if call.values() is None and not is_cut:
                del self._calls[index]

    def has_strayed(self, logged: "Answer") -> bool:
        """Whether what has come since the last call differs. A call may yet be withdrawn."""
        for name, ours in self._fields.items():
            start, end = self._num_checked.get(name, 0), len(ours.items)
            self._num_checked[name] = end
            theirs = logged._fields.get(name, _Field() if name in _REQUIRED else ours)
            if ours.items[start:] != theirs.items[start:end]:
                return True
        return False

    def difference(self, logged: "Answer") -> str | None:
        """Names the first token that differs. This answer need not have finished."""
        all_ours, all_theirs = self._all_fields(), logged._all_fields()
        found = []
        for name in all_ours | all_theirs:
            is_text = name in _TEXTS or name.startswith("tool_calls")
            if not (is_text or name in _REQUIRED or name in all_theirs):
                continue
            ours, theirs = all_ours.get(name, _Field()), all_theirs.get(name, _Field()).items
            pairs = enumerate(zip(ours.items, theirs, strict=False))
            at = next((i for i, (a, b) in pairs if a != b), min(len(ours.items), len(theirs)))
            if at < len(ours.items):
                tokens = ours.tokens[at]
            elif at < len(theirs) and self.finish_reason:
                tokens = (ours.tokens[-1][1] + 1 if ours.tokens else self._num_tokens,) * 2
            else:
                continue
            excerpts = _texts(ours, theirs, at) if is_text else _items(ours.items, theirs, at)
            found.append((tokens, name, *excerpts))
        if not found:
            return None
        (first, last), name, given, kept = min(found, key=lambda each: each[0][1])
        place = f"token {last}" if first == last else f"one of tokens {first} to {last}"
        place = "the prompt" if name.startswith("prompt") or not last else place
        return f"{place} differs in {name}: the mesh gives {given}, and the log has {kept}"

    def _all_fields(self) -> dict[str, _Field]:
        fields = dict(self._fields)
        for number, (_, call) in enumerate(sorted(self._calls.items())):
            fields[f"tool_calls[{number}].name"] = call.name
            fields[f"tool_calls[{number}].arguments"] = call.arguments
        return fields

    def _has_text_after(self, call: _Call) -> bool:
        """A withdrawn call follows as text."""
        text = self._fields.get("text", _Field())
        return bool(text.tokens) and text.tokens[-1][1] > call.name.tokens[-1][1]


def _shown(values: Sequence[Any]) -> str:
    return repr(values[0])[:_SHOWN_CHARACTERS] if values else "no more"


def _texts(ours: _Field, theirs: list[str], at: int) -> tuple[str, str]:
    """The text of our token at that character, and the log's from the same place."""
    start = end = at
    if at < len(ours.items):
        start, end = (find(ours.tokens, ours.tokens[at]) for find in (bisect_left, bisect_right))
        start = max(start, at - _SHOWN_CHARACTERS // 4)  # an echoed prompt comes in one piece
    given, kept = ours.items[start:end], theirs[start : at + _SHOWN_CHARACTERS // 4]
    return _shown(given and ["".join(given)]), _shown(kept and ["".join(kept)])


def _items(ours: list[Any], theirs: list[Any], at: int) -> tuple[str, str]:
    if at >= min(len(ours), len(theirs)):
        return _shown(ours[at:]), _shown(theirs[at:])
    given, kept = _innermost_difference(ours[at], theirs[at])
    return _shown([given]), _shown([kept])


def _innermost_difference(ours: Any, theirs: Any) -> tuple[Any, Any]:
    pairs = []
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        pairs = [(ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        pairs = list(zip(ours, theirs, strict=True))
    return next((_innermost_difference(a, b) for a, b in pairs if a != b), (ours, theirs))
