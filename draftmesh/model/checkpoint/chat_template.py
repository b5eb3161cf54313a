"""Renders chat messages as transformers does, in Jinja's sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files
from draftmesh.runtime.textfile import read_text

_PROBE = "Hello."
_PASSING = "{% for ITEM in items %}{% if TEST %}{{ loop.index0 }} {% endif %}{% endfor %}"


class Refused(ValueError):
    """Of some messages, by a template."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _break_early(loop: nodes.For) -> None:
    """Ends a loop over a range once a flag has made its body do nothing.

    Gemma 4's template searches with such loops, in a time that is quadratic in the messages.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=counter),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as branch],
            else_=[],
            test=None,
        ):
            match branch:
                case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[] as idle):
                    pass
                case nodes.If(test=flag, body=[] as idle):
                    pass
                case _:
                    return
            match flag:
                case nodes.Getattr(node=nodes.Name(name=name)) if name not in (counter, "loop"):
                    idle.append(nodes.Break())


def _look_ahead_once(loop: nodes.For, environment: jinja2.Environment) -> None:
    """Has a loop that only sets a flag, if any later item passes a test, visit the last that does.

    gpt-oss's template has one for each call, so its time too is quadratic in the messages.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=item),
            iter=nodes.Getitem(node=items, arg=nodes.Slice(start=start, stop=None, step=None)),
            body=[nodes.If(body=[nodes.Assign(node=nodes.Const())], elif_=[], else_=[]) as branch],
            else_=[],
            test=None,
        ) if start and {name.name for name in branch.find_all(nodes.Name)} == {item}:
            pass
        case _:
            return
    search = environment.parse(_PASSING)
    next(search.find_all(nodes.For)).target = loop.target
    next(search.find_all(nodes.If)).test = branch.test
    passing = environment.from_string(search)
    searched, last = None, list[int]()

    def last_from(items: list[Any], start: int) -> list[Any]:
        nonlocal searched, last
        if items is not searched:  # the sandbox lets no template change it
            searched, last = items, [*map(int, passing.render(items=items).split()[-1:])]
        return [items[index] for index in last if index in range(len(items))[start:]]

    environment.filters[name := f"last_from_{len(environment.filters)}"] = last_from
    loop.iter = nodes.Filter(items, name, [start], [], None, None)


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda layout: datetime.now().strftime(layout),
        )
        self.source = source
        self.variables = meta.find_undeclared_variables(environment.parse(source))
        tree = environment.parse(source)
        for loop in tree.find_all(nodes.For):
            _break_early(loop)
            _look_ahead_once(loop, environment)
        self._template = environment.from_string(tree)
        # Some templates of models that see take a content only as a list of parts.
        question = {"role": "user", "content": _PROBE}
        self._needs_parts = not self._shows(question) and self._shows(_in_parts(question))

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        return self._render(
            [*map(_in_parts, messages)] if self._needs_parts else messages, variables
        )

    def _shows(self, message: dict[str, Any]) -> bool:
        try:
            return _PROBE in self._render([message], {})
        except Refused:
            return False

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # a template is code, and can raise anything
            raise Refused(f"the chat template refused them: {error}") from None


def _sources(files: Files) -> dict[str, Any]:
    """A checkpoint's templates, by name."""
    if source := files.text("chat_template.jinja"):
        return {
            "default": source,
            "tool_use": files.text("additional_chat_templates/tool_use.jinja"),
        }
    config = files.json("chat_template.json") | files.json("tokenizer_config.json")
    entries = config.get("chat_template")
    if isinstance(entries, list):
        return {e.get("name", ""): e.get("template") for e in entries if isinstance(e, dict)}
    return {"default": entries}


def _given_source(given: str) -> str:
    """Jinja's tags tell a template's text from a file's path."""
    is_text = not given.strip() or _has_tags(given)
    if not _has_tags(source := given if is_text else read_text(Path(given))):
        problem = "has no Jinja tags" if source.strip() else "is empty"
        raise DraftmeshError(
            f"the chat template given by --chat-template {problem}; give a Jinja file or its text"
        )
    return source


def _has_tags(text: str) -> bool:
    return "{{" in text or "{%" in text


def load_templates(
    files: Files, named_tokens: dict[str, str], override: str | None
) -> tuple[ChatTemplate, ChatTemplate] | None:
    """The template for requests without tools, and the one for those with."""
    sources = _sources(files)
    if override:
        sources = {"default": _given_source(override)}
    if not (isinstance(sources.get("default"), str) and sources["default"].strip()):
        return None
    try:
        default = ChatTemplate(sources["default"], named_tokens)
        for_tools = sources.get("tool_use")
        return default, ChatTemplate(str(for_tools), named_tokens) if for_tools else default
    except Exception as error:  # Jinja leaves some faults for Python's compiler to find
        origin = "given by --chat-template" if override else f"of {files.model}"
        problem = error.msg if isinstance(error, SyntaxError) else " ".join(str(error).split())
        if isinstance(error, jinja2.TemplateSyntaxError):
            problem = f"line {error.lineno}: {problem}"
        raise DraftmeshError(
            f"the chat template {origin} is damaged ({problem}); correct it"
        ) from None
