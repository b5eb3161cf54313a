"""The options that every HTTP route that generates takes, under their native names."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from draftmesh.runtime.limits import MAX_BIASES
from draftmesh.v1 import gateway_pb2 as pb
from draftmesh.v1.common_pb2 import Sampling
from gateway.errors import invalid
from gateway.frontends.bodies import Body, Int32, Int64, Json, Many, Shape, json_text

Label = Annotated[str, Field(max_length=512)]
_BANNED = -100


def _stop_strings(value: Any) -> Any:
    """An empty one stands for none."""
    strings = [value] if isinstance(value, str) else value
    return (
        [each for each in strings if each not in ("", None)] if isinstance(strings, list) else value
    )


def _biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, in which false bans the token."""
    if isinstance(value, dict | list) and len(value) > MAX_BIASES:
        raise ValueError(f"count must be from 0 to {MAX_BIASES}")
    if isinstance(value, list) and all(isinstance(each, list) and len(each) == 2 for each in value):
        return {str(token): _BANNED if bias is False else bias for token, bias in value}
    return value


class OutputFormat(Shape):
    """OpenAI's way to ask for JSON. llama.cpp takes a schema beside json_object too."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Label = ""
    description: str | None = None
    schema_: Json | str | None = Field(None, alias="schema")
    strict: bool = False  # if it is left out, the schema is enforced whole

    def native(self, field: str) -> pb.StructuredOutput | None:
        """`field` is where the API has the schema."""
        if self.type == "text":
            return None
        if self.schema_ is None and self.type == "json_schema":
            raise invalid(field, "is required for this type, with the schema")
        if not self.schema_ and self.type == "json_object":
            return pb.StructuredOutput(json_object=True)
        best_effort = "strict" in self.model_fields_set and not self.strict
        return pb.StructuredOutput(json_schema=json_text(self.schema_), best_effort=best_effort)


class Function(Shape):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def native(self) -> pb.Tool:
        tool = pb.Tool(name=self.name, description=self.description, strict=self.strict)
        tool.parameters = json_text(self.parameters)
        return tool


class StructuredOutputs(Shape):
    unsupported: ClassVar = {"disable_additional_properties": False, "structural_tag": None}

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Many[str] = []
    grammar: str = ""


class SamplingFields(Body):
    """Those that `Sampling` has under the same name."""

    max_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    seed: Int64 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    # Some clients send 0, which is out of range, for "not set".
    repetition_penalty: Annotated[float | None, AfterValidator(lambda value: value or None)] = None
    logit_bias: Annotated[dict[Int32, float], BeforeValidator(_biases)] = {}
    allowed_token_ids: Annotated[Many[Int32], Field(min_length=1)] = []
    stop: Annotated[Many[str], BeforeValidator(_stop_strings)] = []
    stop_token_ids: Many[Int32] = []
    ignore_eos: bool = False
    draft_tokens: Int32 | None = None


class RequestFields(Body):
    """Those that `GenerateRequest` has under the same name."""

    cache_salt: str = ""
    priority: Int32 = 0
    bad_words: Many[str] = []
    truncate_prompt_tokens: Int32 | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    thinking_token_budget: Int32 | None = None


class Options(SamplingFields, RequestFields):
    renamed: ClassVar = {
        "max_completion_tokens": "max_tokens",
        "max_output_tokens": "max_tokens",
        "stop_sequences": "stop",
        # llama.cpp's
        "n_predict": "max_tokens",
        "repeat_penalty": "repetition_penalty",
        "json_schema": "guided_json",
        "grammar": "guided_grammar",
        # SGLang's
        "min_new_tokens": "min_tokens",
        "regex": "guided_regex",
        "ebnf": "guided_grammar",
        "no_stop_trim": "include_stop_str_in_output",
    }
    # A route that declares one of these as a field does support it.
    unsupported: ClassVar = {
        # OpenAI's
        "audio": None,
        "best_of": (1, 0),
        "echo": False,
        "functions": [],
        "messages": [],
        "modalities": ["text"],
        "n": 1,
        "prompt": None,
        "reasoning_effort": None,
        "response_format": {"type": "text"},
        "suffix": "",
        "tools": [],
        "web_search_options": None,
        # vLLM's and SGLang's
        "add_generation_prompt": True,
        "chat_template": None,
        "chat_template_kwargs": {},
        "continue_final_message": False,
        "custom_logit_processor": None,
        "documents": [],
        "logits_processors": [],
        "lora_path": None,
        "prompt_embeds": None,
        "return_tokens_as_token_ids": False,
        "separate_reasoning": True,
        "stop_regex": [],
        "structural_tag": None,
        "use_beam_search": False,
        # llama.cpp's
        "dry_multiplier": 0,
        "dynatemp_range": 0,
        "lora": [],
        "mirostat": 0,
        "n_probs": 0,
        "tfs_z": 1,
        "top_n_sigma": (-1, 0),
        "typical_p": (1, 0),
        "xtc_probability": 0,
    }

    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names for those:
    guided_json: Json | str | None = None
    guided_regex: str = ""
    guided_choice: Many[str] = []
    guided_grammar: str = ""

    def native(
        self, api_format: pb.StructuredOutput | None, sampling: Json, **fields: Any
    ) -> pb.GenerateRequest:
        """These options with a route's own, of which `api_format` is its structured output."""

        def values(group: type[Body]) -> Json:
            return {name: getattr(self, name) for name in group.model_fields if name != "model"}

        return pb.GenerateRequest(
            sampling=Sampling(**values(SamplingFields) | sampling),
            model=self.model,
            fit_max_tokens=True,
            structured_output=self._structured_output(api_format),
            **values(RequestFields) | fields,
        )

    def _structured_output(
        self, api_format: pb.StructuredOutput | None
    ) -> pb.StructuredOutput | None:
        outputs = [] if api_format is None else [api_format]
        if given := self.structured_outputs:
            outputs.append(_output(given.json_, given.regex, given.choice, given.grammar))
            outputs[-1].json_object = given.json_object
        guided = _output(
            self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        )
        if guided.ListFields():
            outputs.append(guided)
        if len(outputs) > 1:
            raise invalid("structured_outputs", "give it, a guided_* field or a format, not two")
        return outputs[0] if outputs else None


def _output(
    schema: Json | str | None, regex: str, choice: list[str], grammar: str
) -> pb.StructuredOutput:
    text = "" if schema is None else json_text(schema)
    return pb.StructuredOutput(json_schema=text, regex=regex, choice=choice, grammar=grammar)
