"""Reads a file of prompts: JSON Lines, a JSON array, or plain lines."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftmesh.client import Prompt
from draftmesh.errors import DraftmeshError, one_line
from draftmesh.runtime.textfile import read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_KEYS = ("prompt", "question", "turns")
# Spec-Bench names five sub-tasks. The records of its sixth keep the categories of MT-Bench.
_SPEC_BENCH = {"translation", "summarization", "qa", "math_reasoning", "rag"}
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    category: str = ""

    def to_send(self, chat: bool) -> Prompt:
        return self.messages if chat else "\n".join(m["content"] for m in self.messages)


def read_prompts(path: Path) -> list[Conversation]:
    text = read_text(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text)
    if is_json:
        prompts = [_conversation(record, f"{path}, {at},") for at, record in _records(text, path)]
    else:
        prompts = [_asking(line.strip()) for line in text.split("\n") if line.strip()]
    if not prompts:
        raise DraftmeshError(f"{path} has no prompts; give it one a line")
    if {prompt.category for prompt in prompts} - _MT_BENCH == _SPEC_BENCH:
        return [replace(p, category="mt_bench") if p.category in _MT_BENCH else p for p in prompts]
    return prompts


def _records(text: str, path: Path) -> list[tuple[str, Any]]:
    """Each JSON value with its location, for errors. A top-level array gives its items."""
    records: list[tuple[str, Any]] = []
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    end, line, counted = 0, 1, 0
    while match := visible.search(text, end):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            at = error.lineno if match[0] == "[" else line
            raise DraftmeshError(
                f"{path}, line {at}, is not JSON ({error.msg}); correct it"
            ) from None
        if isinstance(value, list):
            records += [(f"line {line}, item {n}", item) for n, item in enumerate(value, 1)]
        else:
            records.append((f"line {line}", value))
    return records


def _asking(question: str, category: str = "") -> Conversation:
    return Conversation([{"role": "user", "content": question}], category)


def _conversation(record: Any, where: str) -> Conversation:
    if re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False)):
        raise DraftmeshError(f"{where} has half of a surrogate pair; correct it")
    fields = record if isinstance(record, dict) else {"prompt": record}
    category = "" if fields.get("category") is None else one_line(fields["category"])
    question = next((fields[key] for key in _TEXT_KEYS if fields.get(key)), None)
    if isinstance(question, list) and isinstance(question[0], str):
        question = question[0]
    if isinstance(question, str) and question.strip():
        return _asking(question, category)
    messages = fields.get("messages") or question
    if isinstance(messages, list) and all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in messages
    ):
        while messages and messages[-1]["role"] == "assistant":  # a data set's own answer
            messages.pop()
        if messages:
            turns = [{"role": m["role"], "content": m["content"]} for m in messages]
            return Conversation(turns, category)
    raise DraftmeshError(
        f"{where} has no prompt; give it text under {', '.join(_TEXT_KEYS)} or messages"
    )
