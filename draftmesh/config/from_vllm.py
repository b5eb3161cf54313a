"""Rewrites vLLM's flags as ours, or says in one line what to use."""

import json
import re
import sys
from collections.abc import Container

from draftmesh.config.drafters import HEAD_KINDS
from draftmesh.config.flags import dashed
from draftmesh.errors import DraftmeshError, one_line

Given = dict[str, list[str | bool]]  # each flag's values as they were written, by its field's name

# Switches for what is always so here, or that change no answer.
NO_EFFECT = (
    "async_scheduling",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_prompt_tokens_details",
    "enable_request_id_headers",
    "enable_tokenizer_info_endpoint",
    "fully_sharded_loras",
    "grpc",
    "trust_remote_code",  # a checkpoint's code is never run
)
# Limits that nothing here needs: every adapter is in memory, and any can share a batch.
NO_LIMIT = ("max_cpu_loras", "max_lora_rank", "max_loras")
_NO_OFFLOAD = "weights and cache stay on their device; drop it"
REMEDIES = {
    "chat_template_content_format": "a template always gets content as a string; drop it",
    "compilation_config": "nothing is compiled; --enforce-eager turns CUDA graphs off",
    "cpu_offload_gb": _NO_OFFLOAD,
    "data_parallel_size": "use --verifiers N for replicas, or -tp N with --data-parallel-attention",
    "distributed_executor_backend": "ranks are processes that the verifier starts; drop it",
    "download_dir": "set HF_HUB_CACHE",
    "enable_expert_parallel": "use -tp N with --data-parallel-attention",
    "enable_log_requests": "use --log-level info",
    "generation_config": "use --override-generation-config to change the model's defaults",
    "guided_decoding_backend": "llguidance enforces all structured output; drop it",
    "hf_token": "set HF_TOKEN",
    "kv_transfer_config": "use --prefill N",
    "limit_mm_per_prompt": "use --max-image-tokens 0 to load no encoder, or else drop it",
    "load_format": "the format follows from the files; drop it",
    "lora_dtype": "adapters have the model's --dtype; drop it",
    "otlp_traces_endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "pipeline_parallel_size": "use --tensor-parallel-size",
    "runner": "embedding models and rerankers are known by their files; else use --convert",
    "scheduling_policy": "a request's priority always counts; drop it",
    "pooler_config": "the checkpoint's modules.json says how it pools; drop it",
    "seed": "give `seed` in a request",
    "swap_space": _NO_OFFLOAD,
    "task": "embedding models and rerankers are known by their files; else use --convert",
    "tokenizer": "the checkpoint's own is used; put another's files in a copy of it",
    "uvicorn_log_level": "use --log-level",
}
_SHORT = {
    "-dp": "--data-parallel-size",
    "-i": "--input-file",
    "-o": "--output-file",
    "-pp": "--pipeline-parallel-size",
    "-tp": "--tensor-parallel-size",
}
_VALUES = {
    "dtype": {"float": "float32", "float16": "bfloat16", "half": "bfloat16"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "max_model_len": {"-1": "auto"},
    # A quantised checkpoint says what it is.
    "quantization": dict.fromkeys(
        ("awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin"), "none"
    ),
    "reasoning_parser": dict.fromkeys(("deepseek_v3", "glm45", "kimi_k2"), "qwen3")
    | dict.fromkeys(("gemma4", "mistral", "openai_gptoss"), "auto"),
    "tool_call_parser": {"llama4_json": "llama3_json", "qwen3_xml": "qwen3_coder"},
}
SEVERAL_WORDS = ("admin_key", "api_key", "lora_modules", "served_model_name")
_DRAFTERS = {"draft_model": "model", **{kind: kind for kind in HEAD_KINDS}}
_SPECULATIVE_FLAGS = {
    "num_speculative_tokens": "draft_tokens",
    "prompt_lookup_max": "ngram_max_match",
}


def _note(text: str) -> None:
    print(f"draftmesh: {one_line(text)}", file=sys.stderr, flush=True)


def respelled(word: str) -> str:
    """vLLM has short flags, and also takes underscores in a flag's name."""
    name, equals, value = word.partition("=")
    if re.fullmatch(r"--\w[\w-]*", name):
        name = name.replace("_", "-")
    return _SHORT.get(name, name) + equals + value


def _speculative(text: str) -> Given:
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise DraftmeshError("--speculative-config is not a JSON object; or use --drafter")
    model = config.pop("model", None)
    method = str(config.pop("method", "ngram" if model == "ngram" else "draft_model"))
    kind = _DRAFTERS.get("mtp" if method.endswith("_mtp") else method)
    if kind in ("model", "mtp") and "-assistant" in str(model).lower():  # vLLM's mtp, for Gemma 4
        kind = "assistant"
    if method in ("ngram", "suffix"):
        drafter = method
    elif kind and (model or kind == "mtp"):
        drafter = f"{kind}:{model}" if model else kind
    else:
        problem = "needs a model" if kind else f"has the method {method}, which is not supported"
        raise DraftmeshError(f"--speculative-config {problem}; see --drafter")
    if unused := config.keys() - _SPECULATIVE_FLAGS.keys():
        _note(f"--speculative-config: ignoring {', '.join(sorted(unused))}; no answer changes")
    given: Given = {
        ours: [str(config[key])] for key, ours in _SPECULATIVE_FLAGS.items() if key in config
    }
    return given | {"drafter": [drafter]}


def translate(given: Given, ours: Container[str]) -> Given:
    """`ours` has the command's own flags, which come before vLLM's of the same name."""
    kept: Given = {}
    implied: Given = {}
    for name, values in given.items():
        last = values[-1]
        is_one_rank = name.endswith("_parallel_size") and last == "1"
        if name == "speculative_config":
            implied |= _speculative(str(last))
        elif name == "served_model_name" and len(values) > 1:
            kept[name], implied["served_model_alias"] = values[:1], values[1:]
        elif name in _VALUES:
            kept[name] = [_VALUES[name].get(str(last), last)]
            if name == "dtype" and last in ("float16", "half"):
                _note(f"--dtype {last} runs as bfloat16, but float16 weights are kept as they are")
                implied["keep_float16"] = [True]
        elif name in ours or name not in (*NO_EFFECT, *NO_LIMIT, *REMEDIES):
            kept[name] = values
        elif name in REMEDIES and last is not False and not is_one_rank:
            raise DraftmeshError(f"{dashed(name)} is not a flag here: {REMEDIES[name]}")
    return kept | {name: values + kept.get(name, []) for name, values in implied.items()}
