"""Small chat templates, each of which writes calls as its family does and has its quirks."""

# ruff: noqa: RUF001 - DeepSeek's markers are spelt with full-width bars
import json

from tokenizers import AddedToken, Tokenizer

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import ChatTemplate
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from gateway.request.chat import Chat

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_NINE = "{% if ID | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
_NAME, _JSON = "c.function.name", "(c.function.arguments | tojson)"
_EACH_ARGUMENT = "{% for key, value in c.function.arguments.items() %}"


def _template(call="", before="", between="", after="", head=_TOOLS, result=""):
    calls = (
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}"
    )  # fmt: skip
    return (
        head + "{% for m in messages %}<|start|>{{ m.role }}:"
        + "{% if m.role == 'tool' %}" + result + "{% endif %}{{ m.content }}"
        + (calls if call else "") + "<|end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    )  # fmt: skip


def _say(*expressions):
    return "{{ " + " ~ ".join(expressions) + " }}"


def _glm(line_break):
    value = "(value if value is string else value | tojson)"
    return _template(
        _say("'<tool_call>'", _NAME, f"'{line_break}'")
        + _EACH_ARGUMENT
        + _say("'<arg_key>'", "key", f"'</arg_key>{line_break}<arg_value>'", value)
        + _say(f"'</arg_value>{line_break}'")
        + "{% endfor %}</tool_call>",
        between=_say(f"'{line_break}'"),
    )


def _invoke(section, prefix="", says_type=""):
    return _template(
        f'<{prefix}invoke name="{{{{ c.function.name }}}}">\n{_EACH_ARGUMENT}'
        f'<{prefix}parameter name="{{{{ key }}}}"{says_type}>'
        f"{{{{ value if value is string else value | tojson }}}}</{prefix}parameter>\n"
        f"{{% endfor %}}</{prefix}invoke>\n",
        before=f"<{section}>\n",
        after=f"</{section}>",
    )


def _deepseek(head, tail, between):
    """It has no place for tools, and adds arguments to strings as if they were text."""
    call = f"'<｜tool▁call▁begin｜>' + {head} + c.function.arguments + '{tail}<｜tool▁call▁end｜>'"
    return _template(_say(call), "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>", head="")


_GEMMA4_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ show(each) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}}{% elif v is sequence %}[{% for each in v %}{{ show(each) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% elif v is boolean %}{{ v | lower }}"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)

# By the name of the format's constant.
TEMPLATES = {
    "GEMMA4": _template(
        "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>",
        before="{% if m.content %}{{ raise_exception('text would end the turn') }}{% endif %}"
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        head=_GEMMA4_VALUE + _TOOLS,
    ),
    "HERMES": _template(
        _say(r"'<tool_call>\n'", "(c.function | tojson)", r"'\n</tool_call>'"),
        between=_say(r"'\n'"),
    ),
    "LLAMA3": _template(
        _say("""'{"name": "'""", _NAME, """'", "parameters": '""", _JSON, "'}'"),
        between="{{ raise_exception('one call a turn') }}",
        result="ipython:",
    ),
    # These two leave out a turn's calls.
    "SMOLLM3": _template(head="{% set xml_tools = tools %}Use <tool_call>.{{ xml_tools }}<think>"),
    "GRANITE": _template(head=_TOOLS + "<|start_of_role|>Use <|tool_call|>, after <think>."),
    "MISTRAL": _template(
        _NINE.replace("ID", "c.id")
        + _say("'[TOOL_CALLS]'", _NAME, "'[CALL_ID]'", "c.id", "'[ARGS]'", _JSON),
        head=_TOOLS + "Use [THINK].",
        result=_NINE.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }}",
    ),
    "MISTRAL_LIST": _template(
        _NINE.replace("ID", "c.id") + "{{ dict(c.function, id=c.id) | tojson }}",
        "[TOOL_CALLS][",
        ", ",
        "]",
        result=_NINE.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }}",
    ),
    "QWEN3_CODER": _template(
        _say(r"'<tool_call>\n<function='", _NAME, r"'>\n'")
        + _EACH_ARGUMENT
        + "{% set nested = value is mapping or value is sequence and value is not string %}"
        + _say("'<parameter='", "key", r"'>\n'", "(value | tojson if nested else value)")
        + _say(r"'\n</parameter>\n'")
        + "{% endfor %}"
        + _say(r"'</function>\n</tool_call>'"),
        between=_say(r"'\n'"),
    ),
    "GLM45": _glm(r"\n"),
    "GLM47": _glm(""),
    "DEEPSEEK_V3": _deepseek(
        rf"'function<｜tool▁sep｜>' + {_NAME} + '\n```json\n'", r"\n```", _say(r"'\n'")
    ),
    "DEEPSEEK_V31": _deepseek(f"{_NAME} + '<｜tool▁sep｜>'", "", ""),
    "DEEPSEEK_V32": _invoke(
        "｜DSML｜function_calls", "｜DSML｜", ' string="{{ (value is string) | tojson }}"'
    ),
    "MINIMAX_M2": _invoke("minimax:tool_call"),
    "NEMOTRON": _template("{{ c.function | tojson }}", "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "KIMI": _template(
        _say("'<|tool_call_begin|>'", "c.id", "'<|tool_call_argument_begin|>'", _JSON)
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
        result="{{ m.tool_call_id }}",
    ),
}


# It opens the reasoning itself.
QWEN35 = (
    TEMPLATES["QWEN3_CODER"] + "<think>{{ '' if enable_thinking is not false else '</think>' }}"
)

# It knows nothing of tools, has no system turn, and wants the others to alternate.
GEMMA3 = (
    "{% set skip = (messages[0].role == 'system') | int %}{% for m in messages[skip:] %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}"
    "{% endif %}<|start|>{{ m.role }}:{{ messages[0].content if skip and loop.first else '' }}"
    "{{ m.content }}<|end|>{% endfor %}<|start|>assistant:"
)

# It writes a turn's first call only, and drops all system and developer turns but the first.
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort }}<|end|>{% set last = namespace() %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}"
    "{% for each in (tool.function.parameters.properties or {}).values() %}"
    "{{ 'default: ' + each.default if each.enum and each.default is defined }}"
    "{% endfor %}{% endfor %}{% for m in messages %}"
    "{% if m.role in ('system', 'developer') and loop.first %}"
    "<|start|>developer<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}"
    "<|start|>functions.{{ last.name }}<|channel|>commentary<|message|>{{ m.content }}<|end|>"
    "{% elif m.role != 'assistant' %}"
    "{% elif '<|channel|>final<|message|>' in m.content or m.content and m.tool_calls %}"
    "{{ raise_exception('use the field thinking') }}"
    "{% elif m.tool_calls %}{% set c = m.tool_calls[0].function %}{% set last.name = c.name %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json"
    "<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def chat_with(source, **parsers):
    template = ChatTemplate(source, {"bos_token": "<|start|>", "eos_token": "<|end|>"})
    return Chat(template, template, **parsers)


def vocabulary_with(folder, markers, kind):
    """Markers are "spelled" in several tokens, "added" as one each, or "special" too."""
    vocabulary = Vocabulary(Checkpoint(str(folder)))
    bare = json.loads(vocabulary.tokenizer.to_str())
    bare["added_tokens"] = [token for token in bare["added_tokens"] if token["special"]]
    vocabulary.tokenizer = Tokenizer.from_str(json.dumps(bare))
    if kind != "spelled":
        tokens = [AddedToken(marker, special=kind == "special") for marker in sorted(markers)]
        vocabulary.tokenizer.add_tokens(tokens)
    if "<|end|>" in markers:  # in Harmony it ends only a message
        vocabulary.tokenizer.add_special_tokens(["<|return|>"])
        vocabulary.end_tokens = {vocabulary.tokenizer.token_to_id("<|return|>")}
    vocabulary.size = vocabulary.tokenizer.get_vocab_size()
    return vocabulary
