"""The flags of the gateway: towards clients, and towards the workers."""

import json
import os
import re
from dataclasses import dataclass
from typing import Annotated, Literal

from draftmesh.config.flags import flag
from draftmesh.config.overrides import GenerationOverrides
from draftmesh.config.values import Count, File, Port, Seconds, Size, between, json_object, spelt

ToolCallParser = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "kimi_k2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "nemotron_json",
    "openai",
    "qwen3_coder",
    "smollm3",
]
_A_KEY = "printable ASCII with no space or comma, and not null or an unexpanded ${NAME}"
# What a template leaves where it should have put the key. Anyone could guess it.
_PLACEHOLDER = r"\$\{\w.*\}|\$\(\w+\)|\{\{.+\}\}|^(\$[A-Za-z_]\w*|%\w+%|null|\W{1,2})$"


def _api_key(text: str) -> str:
    key = text.strip()
    if not re.fullmatch(r"[!-+\--~]{1,1024}", key) or re.search(_PLACEHOLDER, key):
        raise ValueError
    return key


def _origins(text: str) -> str:
    """One origin, or a JSON list of them as vLLM takes it. Gives them with spaces between."""
    origins = json.loads(text) if text.startswith("[") else text.split()
    if not all(re.fullmatch(r"\*|[\w+.-]+://[\w.:\[\]-]+", str(each), re.A) for each in origins):
        raise ValueError
    return " ".join(origins)


def _template_variables(text: str) -> str:
    variables = json_object(text)
    if variables.keys() & {"messages", "tools"}:
        raise ValueError
    return json.dumps(variables)


_VARIABLES = 'a JSON object such as {"enable_thinking": false}, without messages or tools'
Variables = Annotated[str, spelt("JSON", _VARIABLES, _template_variables)]


def _host(text: str) -> str:
    if not re.fullmatch(r"([\w-]+(\.[\w-]+)*|\[[\da-fA-F:.]+\])(:\d{1,5})?", text):
        raise ValueError
    return text.lower()


Host = Annotated[str, spelt("HOST", "a host such as example.com or example.com:8080", _host)]
Origins = Annotated[str, spelt("ORIGIN", "an origin such as https://example.com, or *", _origins)]
Template = Annotated[str, spelt("TEMPLATE", "a path or a template", os.path.expanduser)]
ApiKey = Annotated[str, spelt("KEY", _A_KEY, _api_key)]


@dataclass(frozen=True, kw_only=True)
class FrontFlags:
    """For all of a gateway's models together."""

    host: str = flag("127.0.0.1", "where the gateway listens")
    port: Port = flag(50051, "the gateway's gRPC port")
    http_port: Port = flag(8000, "the gateway's HTTP port")
    api_key: tuple[ApiKey, ...] = flag((), "clients must send it as a bearer token", secret=True)
    admin_key: tuple[ApiKey, ...] = flag(
        (), "turns on the routes that pause and load weights or adapters, for this key", secret=True
    )
    share_cache_between_keys: bool = flag(
        False, "all API keys are one tenant, and share cached prompts and what drafts from answers"
    )
    ssl_certfile: File | None = flag(None, "serve TLS with this PEM chain")
    ssl_keyfile: File | None = flag(None, "its key (default: in the same file)")
    client_timeout: Seconds = flag(60, "how long a client may take to send, or to read")
    allowed_origins: tuple[Origins, ...] = flag((), "its web pages may call the HTTP API (CORS)")
    keyless_load_metrics: bool = flag(
        False, "/metrics gives a router that has no key the queue and the cache's use"
    )
    strict_fields: bool = flag(False, "refuse a request that has unknown fields")
    responses_store_bytes: Size = flag(128 << 20, "memory for what /v1/responses stores")


@dataclass(frozen=True, kw_only=True)
class TextFlags:
    chat_template: Template | None = flag(None, "your own Jinja file, or its text")
    default_chat_template_kwargs: Variables | None = flag(
        None, "the chat template's variables, where a request does not set them"
    )
    override_generation_config: GenerationOverrides | None = flag(
        None, 'sampling defaults in place of the model\'s, such as {"temperature": 0.6}'
    )
    tool_call_parser: Literal["auto", ToolCallParser] = flag(
        "auto", "how the model writes tool calls; auto goes by the chat template"
    )
    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1"] = flag(
        "auto", "qwen3 and deepseek_r1 both read <think>; auto does if the chat template has it"
    )
    trust_control_tokens: bool = flag(False, "let control tokens spelt in messages act as such")
    allowed_media_domains: tuple[Host, ...] = flag(
        (), "an image's URL may be fetched from this host (default: only inline data is read)"
    )
    served_model_name: str | None = flag(None, "the name that clients see (default: MODEL)")
    served_model_alias: tuple[str, ...] = flag((), "another name that requests may give")
    max_logprobs: Annotated[int, between(-1)] = flag(20, "most alternatives a token; -1 for any")


@dataclass(frozen=True, kw_only=True)
class RelayFlags:
    max_num_queued_seqs: Annotated[int, between(0)] = flag(
        1024, "most answers that wait for a verifier; more are refused"
    )
    enable_prefix_caching: bool = flag(True, "reuse blocks between requests")
    min_prefill_tokens: Count = flag(64, "a prompt with fewer uncached tokens skips prefill nodes")
    heartbeat_timeout: Seconds = flag(5, "silence after which a worker counts as lost")
    failover_timeout: Seconds = flag(120, "how long an answer that lost its verifier waits for one")
