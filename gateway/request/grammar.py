"""Writes one grammar for all that a request demands of its answer: a format, calls, or either."""

import json
from collections.abc import Callable
from contextlib import suppress

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from draftmesh.sampling.grammar import GrammarError, Grammars
from draftmesh.v1.gateway_pb2 import GenerateRequest, StructuredOutput, Tool
from gateway.chat_formats import harmony
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.format import ChatFormat, Function, first_tag
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.markup import Markup, Thinking
from gateway.chat_formats.rules import ANY, Rules, literal
from gateway.chat_formats.schemas import CONSTRAINTS
from gateway.errors import invalid
from gateway.request import schemas, tools

_BARE_OBJECT = {"type", "properties", "required"}
_MAX_GRAMMAR_CHARACTERS = 64 << 10  # GBNF is converted in Python
_MAX_TRIALS = 1024  # of subschemas, in one request

_Check = Callable[[str], None]  # of a grammar; raises GrammarError


def _lark(grammar: str) -> str:
    if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"it has over {_MAX_GRAMMAR_CHARACTERS} characters")
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter has no class of its own for most errors
        problem = str(error).partition("\n")[0][:200]
        raise GrammarError(f"it has no Lark start rule, and is not GBNF ({problem})") from None


def _enforceable(whole: Schema, grammars: Grammars) -> Schema:
    """As much of an answer's schema as can be enforced."""
    reductions: list[Callable[[Schema], Schema]] = [dict, _Functions(HERMES, grammars).pruned]
    if "properties" in whole:
        reductions.append(lambda schema: schemas.outline(schema) | {"type": "object"})
    for reduce in reductions:
        with suppress(GrammarError):
            schema = schemas.simplified(reduce(whole), grammars, strict=False)
            rules = Rules(grammars.tokenizer)
            grammars.try_out(rules.grammar(rules.json(schema)))
            return schema
    return {"type": whole["type"]} if whole.get("type") in ("object", "array") else {}


def _output(rules: Rules, output: StructuredOutput, grammars: Grammars) -> str:
    if len(output.ListFields()) - output.best_effort != 1:
        kinds = "json_object, json_schema, regex, choice and grammar"
        raise invalid("structured_output", f"give one of {kinds}")
    if output.json_object:
        return rules.json({"type": "object"})
    if output.json_schema:
        schema = tools.json_object("json_schema", output.json_schema)
        enforceable = _enforceable if output.best_effort else schemas.simplified
        return rules.json(enforceable(schema, grammars))
    if output.regex:
        if (len(output.regex) - len(output.regex.rstrip("\\"))) % 2:  # llguidance would mend it
            raise invalid("structured_output", "the regex ends in half an escape")
        return f"/{regex_to_lark(output.regex)}/"
    if output.grammar:
        return rules.rule(f"%lark {{\n{_lark(output.grammar)}\n}}")
    # As one terminal: the parser would follow each alternative of a rule on its own.
    texts = " | ".join(map(literal, filter(None, output.choice)))
    return (rules.terminal(texts) + "?" * ("" in output.choice)) if texts else ""


def _reasoning(rules: Rules, markup: Markup) -> str:
    if markup.thinking is Thinking.NEVER:
        return ""
    tags = markup.tags
    rest = f"{rules.thought(tags.end, markup.thinking_budget)} {rules.text(tags.gap)}"
    return rest if markup.thinking is Thinking.BEGUN else f"({rules.text(tags.begin)} {rest})?"


def _calls(rules: Rules, chat_format: ChatFormat, functions: list[Function], several: bool) -> str:
    """All that follows the opening of the calls."""
    call = rules.rule(" | ".join(chat_format.call_grammar(rules, each) for each in functions))
    call += f" {rules.text(chat_format.call_end)}"
    more = f"({rules.text(chat_format.separator + chat_format.call_begin)} {call})*"
    return rules.rule(f"{call} {more if several else ''} {rules.text(chat_format.calls_end)}")


def _text_or_calls(rules: Rules, chat_format: ChatFormat, calls: str, text: str) -> str:
    """The free `text`, in which any opening that the parser knows must lead to `calls`."""
    # A marker's token must not pass as free text. Where a marker is ordinary text, its lazy rule
    # takes over from the free text as soon as it is complete.
    tokens = [m for m in chat_format.opening_markers if rules.token_of(m) is not None]
    text = rules.without(*tokens, text=text)
    for opening in chat_format.openings:
        if not first_tag(opening):
            text = rules.terminal(rf'{text} & ~(/\s*/ {literal(opening)} /\s*/ "{{" {ANY})')
    answers = []
    for opening in chat_format.openings:
        if tag := first_tag(opening):
            start = f"{rules.through(tag, text)} {rules.text(opening.removeprefix(tag))}"
        else:
            start = rules.text(opening)
        answers.append(f"{start} {calls}")
    return " | ".join([*answers, text])


def _turn(rules: Rules, markup: Markup, calls: str, output: str, forced: bool) -> str:
    """`calls` and `output` are rules, or empty. With neither forced, the text is free."""
    answers = [output] if output and not forced else []
    # Reasoning that passed as free text would escape its budget.
    text = ANY if markup.thinking_budget is None else rules.without(markup.tags.begin)
    if not (calls or output):
        answers.append(text)
    if calls:
        assert markup.calls
        if forced or output:
            answers.append(f"{rules.text(markup.calls.openings[0])} {calls}")
        else:
            answers.append(_text_or_calls(rules, markup.calls, calls, text))
    return f"{_reasoning(rules, markup)} {rules.rule(' | '.join(answers))}"


def _lists_its_arguments(schema: Schema) -> bool:
    """JSON Schema would allow others too, but a function that is given one fails."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
        and schema.keys() & CONSTRAINTS <= _BARE_OBJECT
    )


class _Functions:
    """Holds each tool to as much of its schema as can be enforced, and a strict one to all."""

    def __init__(self, chat_format: ChatFormat, grammars: Grammars) -> None:
        self._format, self._grammars = chat_format, grammars
        self._trials: dict[str, bool] = {}  # whether a subschema compiles, by its JSON

    def of(self, candidates: list[Tool], forced: bool, check: _Check | None) -> list[Function]:
        """Each must pass `check` alone. Unless a call is forced, only strict tools are held."""
        functions, room = [], schemas.MAX_SUBSCHEMAS
        for tool in sorted(candidates, key=lambda tool: not tool.strict):
            whole, function = tools.parameters(tool), Function(tool.name, {"type": "object"}, False)
            reductions: list[Callable[[Schema], Schema]] = [dict, self.pruned, schemas.outline]
            for reduce in reductions if forced or tool.strict else []:
                try:
                    if (size := schemas.size(schema := reduce(whole))) > room:
                        raise GrammarError(
                            f"the tools have over {schemas.MAX_SUBSCHEMAS} properties and other "
                            "subschemas together"
                        )
                    function, room = self._function(tool, schema, check), room - size
                    break
                except GrammarError as error:
                    if tool.strict:
                        raise invalid(
                            "tools", f"the strict schema of {tool.name} cannot be enforced: {error}"
                        ) from None
            functions.append(function)
        return functions

    def _function(self, tool: Tool, schema: Schema, check: _Check | None) -> Function:
        if _lists_its_arguments(schema):
            schema = schema | {"additionalProperties": False}
        schema = schemas.simplified(schema, self._grammars, tool.strict) | {"type": "object"}
        function, rules = Function(tool.name, schema, tool.strict), Rules(self._grammars.tokenizer)
        if tool.strict and '"oneOf"' in tool.parameters:  # a tagged format would read it as anyOf
            self._grammars.check(rules.grammar(rules.json(schema)))
        if check:
            check(rules.grammar(self._format.call_grammar(rules, function)))
        return function

    def pruned(self, schema: Schema) -> Schema:
        return schemas.pruned(schema, self._compiles)

    def _compiles(self, subschema: Schema) -> bool:
        if (key := json.dumps(subschema)) not in self._trials:
            if len(self._trials) == _MAX_TRIALS:
                raise GrammarError("it has too many subschemas to try each")
            self._trials[key] = False
            with suppress(GrammarError):
                schema = {"properties": {"x": subschema}, "required": ["x"]}
                self._function(Tool(name="f"), schema, self._grammars.check)
                self._trials[key] = True
        return self._trials[key]


def _is_forced(request: GenerateRequest) -> bool:
    return bool(request.required_tool) or request.tool_choice == "required"


def unfailing_tools(request: GenerateRequest) -> frozenset[str]:
    """The names of those whose calls are held to their schemas, and end only at the token limit."""
    if request.sampling.stop or request.sampling.stop_token_ids:
        return frozenset()
    if _is_forced(request):
        return frozenset(tool.name for tool in request.tools)
    if request.HasField("structured_output"):  # which may spell a call
        return frozenset()
    return frozenset(tool.name for tool in request.tools if tool.strict)


def write_grammar(request: GenerateRequest, markup: Markup, grammars: Grammars) -> str:
    """Empty if the answer is free. Can take long: it runs in a preparer."""
    candidates = tools.callable_tools(request)
    forced, budgeted = _is_forced(request), markup.thinking_budget is not None
    formatted = request.HasField("structured_output")
    narrowed = 0 < len(candidates) < len(request.tools)
    if not (forced or formatted or narrowed or budgeted or any(t.strict for t in candidates)):
        return ""

    def write(functions: list[Function]) -> str:
        rules, calls, output = Rules(grammars.tokenizer), "", ""
        if functions:
            assert markup.calls
            calls = _calls(rules, markup.calls, functions, markup.parallel_calls)
        if formatted:
            output = rules.rule(_output(rules, request.structured_output, grammars))
        turn = harmony.turn_grammar if markup.tags.channels else _turn
        grammar = rules.grammar(turn(rules, markup, calls, output, forced))
        if len(grammar) > tools.MAX_SCHEMA_CHARACTERS:
            raise GrammarError(f"it comes to over {tools.MAX_SCHEMA_CHARACTERS} characters")
        grammars.check(grammar)
        for start in filter(None, (calls, output)):  # or the trial would be spent on free text
            grammars.try_out(rules.grammar(start))
        return grammar

    try:
        if not candidates:
            return write([])
        assert markup.calls
        functions = _Functions(markup.calls, grammars)
        # Compiling each tool alone, to find the one at fault, is seldom needed.
        for check in (None, grammars.check, grammars.try_out):
            with suppress(GrammarError):
                return write(functions.of(candidates, forced, check))
        return write(functions.of(candidates, False, None))
    except GrammarError as error:
        field = "structured_output" if formatted and not forced else "tools"
        if not (formatted or candidates):
            field = "thinking_token_budget"
        raise invalid(field, f"cannot be enforced: {error}") from None
