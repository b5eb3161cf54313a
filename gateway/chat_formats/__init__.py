"""How model families write reasoning and tool calls: a file for each, and the table of them."""

from gateway.chat_formats.cursor import IsSpelt
from gateway.chat_formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from gateway.chat_formats.format import ChatFormat
from gateway.chat_formats.gemma4 import GEMMA4
from gateway.chat_formats.glm import GLM45, GLM47
from gateway.chat_formats.granite import GRANITE
from gateway.chat_formats.harmony import HARMONY, HarmonyParser
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.invoke import DEEPSEEK_V32, MINIMAX_M2
from gateway.chat_formats.kimi import KIMI
from gateway.chat_formats.llama3 import LLAMA3
from gateway.chat_formats.markup import Markup
from gateway.chat_formats.mistral import MISTRAL, MISTRAL_LIST
from gateway.chat_formats.nemotron import NEMOTRON
from gateway.chat_formats.parser import ChatParser, Parser
from gateway.chat_formats.qwen3_coder import QWEN3_CODER
from gateway.chat_formats.smollm3 import SMOLLM3

# The name for --tool-call-parser, the texts that its templates contain, and the format.
# The first row that fits is taken, so the more specific ones come first.
FORMATS: list[tuple[str, tuple[str, ...], ChatFormat]] = [
    ("openai", ("<|channel|>analysis", "<|call|>"), HARMONY),
    ("gemma4", ("<|tool_call>call:",), GEMMA4),
    ("deepseek_v3", (DEEPSEEK_V3.call_begin, "```json"), DEEPSEEK_V3),
    ("deepseek_v31", (DEEPSEEK_V31.call_begin,), DEEPSEEK_V31),
    ("deepseek_v32", ("DSML", "function_calls"), DEEPSEEK_V32),
    ("minimax_m2", ("<minimax:tool_call>",), MINIMAX_M2),
    ("nemotron_json", ("<TOOLCALL>",), NEMOTRON),
    ("kimi_k2", (KIMI.calls_begin,), KIMI),
    ("mistral", ("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    ("mistral", ("[TOOL_CALLS]",), MISTRAL_LIST),
    ("granite", ("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    ("qwen3_coder", ("<tool_call>", "<function="), QWEN3_CODER),
    ("glm47", ("</arg_key><arg_value>",), GLM47),
    ("glm45", ("<arg_key>",), GLM45),
    ("smollm3", ("<tool_call>", "xml_tools"), SMOLLM3),
    ("hermes", ("<tool_call>",), HERMES),
    ("llama3_json", ("ipython", '"parameters": '), LLAMA3),
]


def parser_for(markup: Markup, is_spelt: IsSpelt | None = None) -> Parser:
    return (HarmonyParser if markup.tags.channels else ChatParser)(markup, is_spelt)
