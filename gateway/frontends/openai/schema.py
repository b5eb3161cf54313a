"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from gateway.frontends.bodies import Body, Int32, Json, Many, Shape
from gateway.frontends.content import Content, Text
from gateway.frontends.options import Function, Options
from gateway.request.limits import MAX_ANSWERS, MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]


class FunctionCall(Shape):
    name: str
    arguments: str | Json = ""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


class Message(Shape):
    unsupported: ClassVar = {"audio": None, "images": [], "prefix": False}

    role: str
    type: Literal["text", "message"] = "text"  # lm-evaluation-harness adds it
    content: Content = []
    name: str = ""
    refusal: str = ""
    reasoning: Text = ""
    reasoning_content: str = ""
    tool_calls: Annotated[Many[ToolCall], Field(max_length=MAX_TOOL_CALLS)] = []
    tool_call_id: str = ""
    function_call: FunctionCall | None = None  # deprecated

    @model_validator(mode="before")
    @classmethod
    def _move_thinking_parts(cls, data: Any) -> Any:
        parts = data.get("content") if isinstance(data, dict) else None
        if not isinstance(parts, list) or not any(map(_is_thinking, parts)):
            return data
        content = [part for part in parts if not _is_thinking(part)]
        return data | {"content": content, "reasoning": [*filter(_is_thinking, parts)]}


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[Many[Tool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Tools, Field(min_length=1)]


class ToolChoice(Shape):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class JsonSchema(Shape):
    name: str = ""
    description: str = ""
    schema_: Json = Field({}, alias="schema")
    strict: bool = False  # a schema is always enforced


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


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
    response_format: ResponseFormat = ResponseFormat.model_construct(type="text")
    prediction: Prediction | None = None
    return_token_ids: bool = False
    return_sources: bool = False


def _prompts(value: Any) -> Any:
    """One prompt, as text or as ids, becomes a list of one."""
    many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if many else [value]


class CompletionBody(GenerateBody):
    unsupported: ClassVar = Options.unsupported | {"add_special_tokens": True}

    prompt: Annotated[
        Many[str | Many[TokenId]], Field(max_length=MAX_ANSWERS), BeforeValidator(_prompts)
    ]
    suffix: str = ""
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: bool = False


Messages = Annotated[Many[Message], Field(max_length=MAX_MESSAGES)]


class Conversation(Body):
    messages: Messages = []
    tools: Tools = []
    functions: Annotated[Many[Function], Field(max_length=MAX_TOOLS)] = []  # deprecated
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str = ""


class ChatBody(GenerateBody, Conversation):
    renamed: ClassVar = {k: v for k, v in Options.renamed.items() if k != "max_completion_tokens"}
    unsupported: ClassVar = Options.unsupported | {"add_special_tokens": False}

    messages: Annotated[Messages, Field(min_length=1)]
    max_completion_tokens: Int32 | None = None  # with both, it wins over max_tokens
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    function_call: Literal["auto", "none"] | Function | None = None  # deprecated
    parallel_tool_calls: bool | None = None


class TokenizeBody(Conversation):
    unsupported: ClassVar = {"chat_template": None, "return_token_strs": False}

    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Many[TokenId]
