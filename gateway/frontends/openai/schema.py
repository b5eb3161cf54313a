"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from gateway.chat_formats.schemas import CONSTRAINTS
from gateway.frontends.bodies import Body, Int32, Many, Shape
from gateway.frontends.content import Content, Text
from gateway.frontends.hosted_tools import HostedSearch
from gateway.frontends.openai.tools import Call, Choice, Mode, Tool, Tools
from gateway.frontends.options import Options, OutputFormat
from gateway.frontends.template_fields import TemplateFields
from gateway.request.limits import MAX_ANSWERS, MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Id = Annotated[str, Field(coerce_numbers_to_str=True)]


class ToolCall(Shape):
    renamed: ClassVar = {"custom": "function"}

    id: Id = ""
    type: str = "function"
    function: Call
    index: int = 0


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _media(kind: str, given: Any) -> Any:
    """As content. An entry of `images` is a file in base64, or a part."""
    if kind == "images" and isinstance(given, list):
        return [{"type": "image", "data": e} if isinstance(e, str) else e for e in given]
    return {"type": kind}


class Message(Shape):
    role: str
    type: Literal["text", "message"] = "text"  # lm-evaluation-harness adds it
    content: Content = []
    name: str = ""
    refusal: str = ""
    reasoning: Text = ""
    reasoning_content: str = ""
    tool_calls: Annotated[Many[ToolCall], Field(max_length=MAX_TOOL_CALLS)] = []
    tool_call_id: Id = ""
    function_call: Call | None = None  # deprecated
    prefix: bool = False  # DeepSeek's and Mistral's continue_final_message

    @model_validator(mode="before")
    @classmethod
    def _move_media(cls, data: Any) -> Any:
        """Ollama's `images` and OpenAI's `audio` stand beside the content."""
        if not isinstance(data, dict) or not (kinds := [*filter(data.get, ("images", "audio"))]):
            return data
        content = [data.get("content") or None, *(_media(kind, data[kind]) for kind in kinds)]
        return data | dict.fromkeys(kinds) | {"content": content}

    @model_validator(mode="before")
    @classmethod
    def _move_thinking_parts(cls, data: Any) -> Any:
        parts = data.get("content") if isinstance(data, dict) else None
        if not isinstance(parts, list) or not any(map(_is_thinking, parts)):
            return data
        content = [part for part in parts if not _is_thinking(part)]
        return data | {"content": content, "reasoning": [*filter(_is_thinking, parts)]}


def _output_format(given: Any) -> Any:
    """Some clients give as `json_schema` the schema itself, or put the schema beside it."""
    if not (isinstance(given, dict) and given):
        return given
    kind = {"type": given.get("type") or "json_schema"}
    if not isinstance(inner := given.get("json_schema"), dict):
        return given | kind
    if "schema" not in inner and inner.keys() & CONSTRAINTS:
        inner = {"schema": inner}
    return given | inner | kind | {"json_schema": None}


class Prediction(Shape):
    type: Literal["content"] = "content"
    content: Text


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerateBody(Options):
    n: Int32 | None = None
    prompt_logprobs: Int32 | None = None
    stream_options: StreamOptions = StreamOptions.model_construct()
    response_format: Annotated[OutputFormat, BeforeValidator(_output_format)] = (
        OutputFormat.model_construct()
    )
    prediction: Prediction | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_sources: bool = False


def _prompts(value: Any) -> Any:
    """One prompt, as text or as ids, becomes a list of one."""
    many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if many else [value]


class CompletionBody(GenerateBody):
    prompt: Annotated[
        Many[str | Many[TokenId]], Field(max_length=MAX_ANSWERS), BeforeValidator(_prompts)
    ]
    suffix: str = ""
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: bool = False


Messages = Annotated[Many[Message], Field(max_length=MAX_MESSAGES)]


class Conversation(TemplateFields):
    messages: Messages = []
    tools: Tools = []
    functions: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = []  # deprecated
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatBody(GenerateBody, Conversation, HostedSearch):
    renamed: ClassVar = {k: v for k, v in Options.renamed.items() if k != "max_completion_tokens"}

    messages: Annotated[Messages, Field(min_length=1)]
    max_completion_tokens: Int32 | None = None  # with both, it wins over max_tokens
    logprobs: bool | Int32 = False  # a number is read as top_logprobs
    top_logprobs: Int32 = 0
    tool_choice: Choice = Mode.model_construct()
    function_call: Choice | None = None  # deprecated
    parallel_tool_calls: bool | None = None


class TokenizeBody(Conversation):
    unsupported: ClassVar = {"chat_template": None, "return_token_strs": False}

    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Many[TokenId]
