"""Writes one grammar for all that a request demands of its answer: a format, calls, or either."""

from llguidance import regex_to_lark

from draftmesh.sampling.grammar import GrammarError, Grammars, allowed_tokens
from draftmesh.v1.gateway_pb2 import GenerateRequest, StructuredOutput
from gateway.chat_formats.cursor import MARKER
from gateway.chat_formats.format import ChatFormat, Function
from gateway.chat_formats.markup import Markup, Thinking
from gateway.chat_formats.rules import ANY, Rules, literal
from gateway.errors import invalid
from gateway.request import tools


def _output(rules: Rules, output: StructuredOutput) -> str:
    if len(output.ListFields()) != 1:
        raise invalid("structured_output", "give one of json_object, json_schema, regex and choice")
    if output.json_object:
        return rules.json({"type": "object"})
    if output.json_schema:
        return rules.json(tools.json_object("json_schema", output.json_schema))
    if output.regex:
        if (len(output.regex) - len(output.regex.rstrip("\\"))) % 2:  # llguidance would mend it
            raise invalid("structured_output", "the regex ends in half an escape")
        return f"/{regex_to_lark(output.regex)}/"
    return " | ".join(map(literal, output.choice))


def _reasoning(rules: Rules, markup: Markup) -> str:
    if markup.thinking is Thinking.NEVER:
        return ""
    tags = markup.tags
    rest = f"{rules.through(tags.end)} {rules.text(tags.gap)}"
    return rest if markup.thinking is Thinking.BEGUN else f"({rules.text(tags.begin)} {rest})?"


def _calls(rules: Rules, chat_format: ChatFormat, functions: list[Function], several: bool) -> str:
    """All that follows the opening of the calls."""
    call = rules.rule(" | ".join(chat_format.call_grammar(rules, each) for each in functions))
    call += f" {rules.text(chat_format.call_end)}"
    more = f"({rules.text(chat_format.separator + chat_format.call_begin)} {call})*"
    return rules.rule(f"{call} {more if several else ''} {rules.text(chat_format.calls_end)}")


def _text_or_calls(rules: Rules, chat_format: ChatFormat, calls: str) -> str:
    """Free text, in which any opening that the parser knows must lead to `calls`."""
    # A special token must not be spelt out in its place. Where a marker is ordinary text, its
    # lazy rule takes over from the free text as soon as it is complete.
    special = [m for m in chat_format.opening_markers if rules.special_token(m) is not None]
    text = rules.without(*special)
    for opening in chat_format.openings:
        if not MARKER.match(opening):
            text = rules.terminal(rf'{text} & ~(/\s*/ {literal(opening)} /\s*/ "{{" {ANY})')
    answers = []
    for opening in chat_format.openings:
        if marker := MARKER.match(opening):
            start = f"{rules.through(marker[0], text)} {rules.text(opening[marker.end() :])}"
        else:
            start = rules.text(opening)
        answers.append(f"{start} {calls}")
    return " | ".join([*answers, text])


def write_grammar(request: GenerateRequest, markup: Markup, grammars: Grammars) -> str:
    """Empty if the answer is free. Can take long: call it off the event loop."""
    candidates = tools.callable_tools(request)
    forced = bool(request.required_tool) or request.tool_choice == "required"
    formatted = request.HasField("structured_output")
    narrowed = 0 < len(candidates) < len(request.tools)
    if not (forced or formatted or narrowed or any(tool.strict for tool in candidates)):
        return ""
    try:
        rules, answers = Rules(grammars.tokenizer), []
        if candidates:
            assert markup.calls
            functions = [
                Function(
                    tool.name,
                    (tools.parameters(tool) if tool.strict or forced else {}) | {"type": "object"},
                    tool.strict,
                )
                for tool in candidates
            ]
            calls = _calls(rules, markup.calls, functions, markup.parallel_calls)
            if forced or formatted:
                answers.append(f"{rules.text(markup.calls.openings[0])} {calls}")
            else:
                answers.append(_text_or_calls(rules, markup.calls, calls))
        if formatted:
            answer = _output(rules, request.structured_output)
            answers += [] if forced else [rules.rule(answer)]
        grammar = rules.grammar(f"{_reasoning(rules, markup)} {rules.rule(' | '.join(answers))}")
        if len(grammar) > tools.MAX_SCHEMA_CHARACTERS:
            raise GrammarError(f"it comes to over {tools.MAX_SCHEMA_CHARACTERS} characters")
        allowed_tokens(grammars.matcher(grammar))
    except GrammarError as error:
        field = "structured_output" if formatted and not forced else "tools"
        raise invalid(field, f"cannot be enforced: {str(error)[:500]}") from None
    return grammar
