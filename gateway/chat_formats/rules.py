"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json

from llguidance import LLTokenizer

from draftmesh.sampling.grammar import GrammarError
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.cursor import MARKER

ANY = "/(?s:.*)/"
# With white space free, a small model can spend all its tokens on it.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Rules:
    """Each method returns an expression for use in other rules."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._lines: list[str] = []
        self._tokenizer = tokenizer

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def declare(self) -> str:
        """A rule that can be used, also by itself, before `define` gives it its body."""
        return self.rule("")

    def define(self, name: str, body: str) -> None:
        self._lines[int(name.removeprefix("rule"))] += body

    def terminal(self, body: str) -> str:
        """Compiles to one regex, so it may use & and ~, but no rules or special tokens."""
        name = f"TEXT{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}")

    def text(self, text: str) -> str:
        """Exactly this text. A marker that has a token is that token, as the parser demands."""
        parts, plain = [], ""
        for piece in MARKER.split(text):
            if (token := self.token_of(piece)) is None:
                plain += piece
            else:
                parts += [literal(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
        return " ".join(parts + [literal(plain)] * bool(plain))

    def token_of(self, marker: str) -> int | None:
        ids = self._tokenizer.tokenize_str(marker, parse_special=True)
        return ids[0] if len(ids) == 1 and MARKER.fullmatch(marker) else None

    def without(self, *markers: str, text: str = ANY) -> str:
        """A terminal for the `text` that spells none of the markers."""
        return self.terminal(
            " & ".join([text, *(f"~({ANY} {literal(marker)} {ANY})" for marker in markers)])
        )

    def through(self, ending: str, text: str = ANY) -> str:
        """The terminal `text`, up to and with the first `ending`, which ends in a tag."""
        before, marker = MARKER.split(ending)[:2] if MARKER.search(ending) else (ending, "")
        if self.token_of(marker) is None:
            return self.rule(f"{text} {literal(ending)}", "[lazy]")
        spelt = self.terminal(f"{self.without(marker, text=text)} {literal(before)}")
        return f"{spelt} {self.text(marker)}"

    def thought(self, end: str, budget: int | None) -> str:
        """Reasoning through its end tag, which must come after `budget` tokens at the latest."""
        if budget is None:
            return self.through(end)
        if self.token_of(end) is None:
            raise GrammarError(f"a thinking budget needs a token for {end}, and the model has none")
        text = self.rule(self.without(end), f"[max_tokens={budget}]") if budget else ""
        return f"{text} {self.text(end)}"
