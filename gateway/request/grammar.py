"""Writes one grammar for all that a request demands of its answer: a format, calls, or either."""

import json
from typing import Any

from llguidance import regex_to_lark

from draftmesh.sampling.grammar import GrammarError, Grammars, allowed_tokens
from draftmesh.v1.gateway_pb2 import GenerateRequest, StructuredOutput, Tool
from gateway.chat_formats.markup import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    CallFormat,
    Markup,
    Thinking,
)
from gateway.errors import invalid
from gateway.request import tools

# With white space free, a small model can spend all its tokens on it.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(?s:.*)/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}"


def _format(output: StructuredOutput) -> str:
    if len(output.ListFields()) != 1:
        raise invalid("structured_output", "give one of json_object, json_schema, regex and choice")
    if output.json_object:
        return _json({"type": "object"})
    if output.json_schema:
        return _json(tools.json_object("json_schema", output.json_schema))
    if output.regex:
        if (len(output.regex) - len(output.regex.rstrip("\\"))) % 2:  # llguidance would mend it
            raise invalid("structured_output", "the regex ends in half an escape")
        return f"/{regex_to_lark(output.regex)}/"
    return " | ".join(map(_literal, output.choice))


class _Writer:
    def __init__(self, grammars: Grammars, markup: Markup) -> None:
        self.rules: list[str] = []
        self._tokenizer = grammars.tokenizer
        self._markup = markup

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def marker(self, text: str) -> str:
        """llguidance never matches a special token by its text."""
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        special = len(ids) == 1 and self._tokenizer.is_special_token(ids[0])
        return f"<[{ids[0]}]>" if special else _literal(text)

    def text_without(self, marker: str) -> str:
        name = f"TEXT{len(self.rules)}"
        self.rules.append(f"{name}: {_ANY} & ~({_ANY} {_literal(marker)} {_ANY})")
        return name

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        if self.marker(marker) == _literal(marker):
            return self.rule(f"{_ANY} {_literal(marker)}", "[lazy]")
        return f"{self.text_without(marker)} {self.marker(marker)}"

    def thinking(self) -> str:
        if self._markup.thinking is Thinking.NEVER:
            return ""
        rest = f'{self.text_through(END_THINK)} "\\n\\n"'
        return (
            rest if self._markup.thinking is Thinking.BEGUN else f"({self.marker(THINK)} {rest})?"
        )

    def calls(self, candidates: list[Tool], forced: bool, text_first: bool) -> str:
        """One call or more; with `text_first`, also text where the format has room for it."""
        assert self._markup.calls
        key = self._markup.calls.arguments_key
        objects = []
        for tool in candidates:
            schema = tools.parameters(tool) if tool.strict or forced else {}
            head = _literal(f'{{"name": "{tool.name}", "{key}": ')
            objects.append(f'{head} {self.rule(_json(schema | {"type": "object"}))} "}}"')
        first = call = self.rule(" | ".join(objects))
        separator, text = '"; "', "/\\s*[^{\\s](?s:.*)/"
        if self._markup.calls is CallFormat.HERMES:
            rest = f'"\\n" {call} "\\n" {self.marker(END_CALL)}'
            call = f"{self.marker(CALL)} {rest}"
            first = f"{self.text_through(CALL)} {rest}" if text_first else call
            separator, text = '"\\n"', self.text_without(CALL)
            if self.marker(CALL) == _literal(CALL):
                text = _ANY  # the lazy rule takes over as soon as the marker is spelled
        more = f" ({separator} {call})*" if self._markup.parallel_calls else ""
        return f"{first}{more} | {text}" if text_first else f"{first}{more}"


def write_grammar(request: GenerateRequest, markup: Markup, grammars: Grammars) -> str:
    """Empty if the answer is free. Can take long: call it off the event loop."""
    candidates = tools.callable_tools(request)
    forced = bool(request.required_tool) or request.tool_choice == "required"
    formatted = request.HasField("structured_output")
    if not (forced or formatted or any(tool.strict for tool in candidates)):
        return ""
    try:
        writer = _Writer(grammars, markup)
        answers = (
            [writer.calls(candidates, forced, not (forced or formatted))] if candidates else []
        )
        if formatted:
            answer = _format(request.structured_output)
            answers += [] if forced else [writer.rule(answer)]
        start = f"start: {writer.thinking()} {writer.rule(' | '.join(answers))}"
        grammar = "\n".join([start, *writer.rules])
        if len(grammar) > tools.MAX_SCHEMA_CHARACTERS:
            raise GrammarError(f"it comes to over {tools.MAX_SCHEMA_CHARACTERS} characters")
        allowed_tokens(grammars.matcher(grammar))
    except GrammarError as error:
        field = "structured_output" if formatted and not forced else "tools"
        raise invalid(field, f"cannot be enforced: {str(error)[:500]}") from None
    return grammar
