"""The shapes of request bodies. Their ranges are checked where all frontends meet."""

from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from draftmesh.runtime.limits import MAX_BIASES
from gateway.errors import InvalidRequest, invalid

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Json = dict[str, Any]
Shape = TypeVar("Shape", bound="Strict")
Item = TypeVar("Item")
# Parsing and reporting errors hold the GIL, so the numbers of values and of errors are bounded.
Many = Annotated[list[Item], Field(fail_fast=True)]
_MAX_VALUES = 1 << 21

# These change no answer.
_IGNORED = {
    "annotations",
    "cache_control",
    "continuous_usage_stats",
    "include_obfuscation",
    "metadata",
    "parsed",
    "parsed_arguments",
    "prompt_cache_key",
    "prompt_cache_retention",
    "provider_specific_fields",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# We lack these, but clients send them with the value that changes nothing.
_NEUTRAL = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "functions": [],
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "skip_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}


class Strict(BaseModel):
    """null counts as absent, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {name: data[name] for name in fields if data.get(name) is not None}
        unknown = (
            (name, value)
            for name, value in data.items()
            if value is not None
            and name not in fields
            and name not in _IGNORED
            and _NEUTRAL.get(name) != value
        )
        return kept | dict(islice(unknown, 1))


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only text parts are supported, not {kind}")
    return "\n".join(part[part["type"]] for part in content)


def _listed(value: Any) -> Any:
    return ([value] if value else []) if isinstance(value, str) else value


def _few_biases(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"count must be from 0 to {MAX_BIASES}")
    return value


Text = Annotated[str, BeforeValidator(_text_of)]


class FunctionCall(Strict):
    name: str
    arguments: str | Json = ""


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0


class Message(Strict):
    role: str
    type: Literal["text", "message"] = "text"  # lm-evaluation-harness adds it
    content: Text = ""
    name: str = ""
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[ToolCall] = []
    tool_call_id: str = ""


class Function(Strict):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    schema_: Json = Field({}, alias="schema")
    strict: bool = False  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict):
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Many[str] = []


class Prediction(Strict):
    type: Literal["content"] = "content"
    content: Text


class StreamOptions(Strict):
    include_usage: bool = False


class SamplingFields(Strict):
    """Those that `Sampling` has under the same name."""

    max_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    n: Int32 | None = None
    seed: Int64 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[Int32, float], BeforeValidator(_few_biases)] = {}
    stop: Annotated[Many[str], BeforeValidator(_listed)] = []
    stop_token_ids: Many[Int32] = []
    ignore_eos: bool = False
    prompt_logprobs: Int32 | None = None
    draft_tokens: Int32 | None = None


class GenerateBody(SamplingFields):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None
    cache_salt: str = ""
    return_token_ids: bool = False
    return_sources: bool = False


def _prompts(value: Any) -> Any:
    """One prompt, as text or as ids, becomes a list of one."""
    many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if many else [value]


class CompletionBody(GenerateBody):
    prompt: Annotated[Many[str | Many[TokenId]], BeforeValidator(_prompts), Field(max_length=2048)]
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: bool = False


class Conversation(Strict):
    messages: Many[Message] = []
    tools: Many[Tool] = []
    chat_template_kwargs: Json = {}


class ChatBody(GenerateBody, Conversation):
    messages: Annotated[Many[Message], Field(min_length=1)]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    model: str = ""
    tokens: Many[TokenId]


def parse_body(shape: type[Shape], body: bytes) -> Shape:
    if body.count(b",") > _MAX_VALUES:
        raise InvalidRequest(f"the body must have {_MAX_VALUES} values or commas at most")
    try:
        data = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(
            str(part) for part in first["loc"] if "[" not in str(part) or len(first["loc"]) == 1
        )
        problem = "is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise invalid(field, problem.removeprefix("Value error, ")) from None
