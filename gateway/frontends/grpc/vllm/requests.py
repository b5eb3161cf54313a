"""From vLLM's request to the native one."""

from dataclasses import dataclass

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from draftmesh.runtime.limits import MAX_BIASES
from draftmesh.v1 import gateway_pb2 as pb
from draftmesh.v1.common_pb2 import Sampling
from gateway.errors import InvalidRequest, invalid
from gateway.frontends.grpc.calls import parse

_MAX_ID_CHARACTERS = 256
_UNSUPPORTED = (
    *("extra_mm_inputs", "media_refs", "mm_inputs"),
    *("kv_transfer_params", "kv_transfer_params_json"),
)


@dataclass(frozen=True)
class Wanted:
    request_id: str  # by which it can be aborted
    stream: bool


def _decimal(value: float) -> float:
    """The protocol has float32. As 0.9 and not 0.89999998, it gives the answer that HTTP gives."""
    return float(f"{value:.7g}")


def _sampling(given: vllm.SamplingParams) -> Sampling:
    """A field that is not set has vLLM's default, not the checkpoint's."""
    optional = ("logprobs", "max_tokens", "prompt_logprobs", "seed")
    return Sampling(
        temperature=_decimal(given.temperature) if given.HasField("temperature") else 1,
        top_p=_decimal(given.top_p) or 1,
        top_k=given.top_k,
        min_p=_decimal(given.min_p),
        frequency_penalty=_decimal(given.frequency_penalty),
        presence_penalty=_decimal(given.presence_penalty),
        repetition_penalty=_decimal(given.repetition_penalty) or 1,
        min_tokens=given.min_tokens,
        stop=given.stop,
        stop_token_ids=given.stop_token_ids,
        ignore_eos=given.ignore_eos,
        n=given.n or 1,
        logit_bias=given.logit_bias,
        **{name: getattr(given, name) for name in optional if given.HasField(name)},
    )


def _structured_output(given: vllm.SamplingParams) -> pb.StructuredOutput | None:
    match kind := given.WhichOneof("constraint"):
        case "choice":
            return pb.StructuredOutput(choice=given.choice.choices)
        case "json_object" | "json_schema" | "regex" | "grammar":
            value = getattr(given, kind)
            return pb.StructuredOutput(**{kind: value}) if value else None
        case None:
            return None
    raise invalid(kind, "is not supported")


def translate(data: bytes) -> tuple[list[pb.GenerateRequest], Wanted]:
    given = parse(vllm.GenerateRequest, data)
    for field, value in given.ListFields():
        if field.name in _UNSUPPORTED and value != "":
            raise invalid(field.name, "is not supported")
    if len(given.request_id) > _MAX_ID_CHARACTERS:  # it is kept while the request runs
        raise invalid("request_id", f"may have {_MAX_ID_CHARACTERS} characters at most")
    params = given.sampling_params
    if len(params.logit_bias) > MAX_BIASES:  # copying a million would take seconds
        raise invalid("logit_bias", f"count must be from 0 to {MAX_BIASES}")
    try:
        request = pb.GenerateRequest(
            prompt=given.text if given.HasField("text") else None,
            prompt_token_ids=given.tokenized.input_ids,
            sampling=_sampling(params),
            structured_output=_structured_output(params),
            fit_max_tokens=True,
        )
    except (OverflowError, ValueError) as error:  # a uint32 that does not fit our int32
        raise InvalidRequest(str(error)) from None
    if params.HasField("truncate_prompt_tokens"):
        request.truncate_prompt_tokens = params.truncate_prompt_tokens
    request.skip_special_tokens = params.skip_special_tokens  # a stop string may spell one
    return [request], Wanted(given.request_id, given.stream)
