"""Rewrites the flags of a vLLM command line as ours, or says in one line what to use."""

import argparse
import json
import re
import sys
from dataclasses import fields
from typing import NoReturn

from draftmesh.errors import DraftmeshError, one_line

# Switches for what is always so here, or that change no answer.
_NO_EFFECT = (
    "async-scheduling",
    "disable-custom-all-reduce",
    "disable-log-requests",
    "disable-log-stats",
    "disable-uvicorn-access-log",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-lora",
    "enable-prompt-tokens-details",
    "enable-request-id-headers",
    "enable-tokenizer-info-endpoint",
    "fully-sharded-loras",
    "grpc",
    "trust-remote-code",  # a checkpoint's code is never run
)
# Limits that nothing here needs: every adapter is in memory, and any can share a batch.
_NO_LIMIT = ("max-cpu-loras", "max-lora-rank", "max-loras")
_NO_OFFLOAD = "weights and cache stay on their device; drop it"
_REMEDIES = {
    "chat-template-content-format": "a template always gets content as a string; drop it",
    "compilation-config": "nothing is compiled; --enforce-eager turns CUDA graphs off",
    "cpu-offload-gb": _NO_OFFLOAD,
    "data-parallel-size": "use --verifiers N for replicas, or -tp N with --data-parallel-attention",
    "distributed-executor-backend": "ranks are processes that the verifier starts; drop it",
    "download-dir": "set HF_HUB_CACHE",
    "enable-expert-parallel": "use -tp N with --data-parallel-attention",
    "enable-log-requests": "use --log-level info",
    "generation-config": "defaults come from generation_config.json; a request can override them",
    "guided-decoding-backend": "llguidance enforces all structured output; drop it",
    "hf-overrides": "edit config.json in a copy of the checkpoint",
    "hf-token": "set HF_TOKEN",
    "kv-transfer-config": "use --prefill N",
    "limit-mm-per-prompt": "prompts are text only; drop it",
    "load-format": "the format follows from the files; drop it",
    "lora-dtype": "adapters have the model's --dtype; drop it",
    "otlp-traces-endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
    "override-generation-config": "edit generation_config.json in a copy of the checkpoint",
    "pipeline-parallel-size": "use --tensor-parallel-size",
    "scheduling-policy": "a request's priority always counts; drop it",
    "seed": "give `seed` in a request",
    "swap-space": _NO_OFFLOAD,
    "tokenizer": "the checkpoint's own is used; put another's files in a copy of it",
    "uvicorn-log-level": "use --log-level",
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
    "kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "max-model-len": {"-1": "auto"},
    # A quantised checkpoint says what it is.
    "quantization": dict.fromkeys(
        ("awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin"), "none"
    ),
    "reasoning-parser": dict.fromkeys(("deepseek_v3", "glm45", "kimi_k2"), "qwen3")
    | dict.fromkeys(("gemma4", "mistral", "openai_gptoss"), "auto"),
    "tool-call-parser": {"llama4_json": "llama3_json", "qwen3_xml": "qwen3_coder"},
}
_SEVERAL_WORDS = ("api-key", "lora-modules", "served-model-name")
_DRAFTERS = {"dflash": "dflash", "draft_model": "model", "eagle3": "eagle3", "mtp": "mtp"}
_SPECULATIVE_FLAGS = {
    "num_speculative_tokens": "draft-tokens",
    "prompt_lookup_max": "ngram-max-match",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DraftmeshError(message)


def _note(text: str) -> None:
    print(f"draftmesh: {one_line(text)}", file=sys.stderr, flush=True)


def _respelled(word: str) -> str:
    """vLLM also takes underscores in a flag's name."""
    name, equals, value = word.partition("=")
    if re.fullmatch(r"--\w[\w-]*", name):
        name = name.replace("_", "-")
    return _SHORT.get(name, name) + equals + value


def _speculative(text: str) -> list[str]:
    try:
        config = json.loads(text)
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise DraftmeshError("--speculative-config is not a JSON object; or use --drafter")
    model = config.pop("model", None)
    method = str(config.pop("method", "ngram" if model == "ngram" else "draft_model"))
    kind = _DRAFTERS.get("mtp" if method.endswith("_mtp") else method)
    if method in ("ngram", "suffix"):
        drafter = method
    elif kind and (model or kind == "mtp"):
        drafter = f"{kind}:{model}" if model else kind
    else:
        problem = "needs a model" if kind else f"has the method {method}, which is not supported"
        raise DraftmeshError(f"--speculative-config {problem}; see --drafter")
    if unused := config.keys() - _SPECULATIVE_FLAGS.keys():
        _note(f"--speculative-config: ignoring {', '.join(sorted(unused))}; no answer changes")
    given = [f"--{ours}={config[key]}" for key, ours in _SPECULATIVE_FLAGS.items() if key in config]
    return [f"--drafter={drafter}", *given]


def translate(arguments: list[str], kind: type) -> list[str]:
    """`kind` is the command's class of options."""
    ours = {field.name.replace("_", "-"): field.metadata["flag"] for field in fields(kind)}
    model_is_positional = "model" in ours and ours["model"].positional
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = [_respelled(word) for word in arguments[:end]]
    # A flag takes several words only if MODEL cannot be one of them.
    several = not any(flag.positional for flag in ours.values())
    several |= bool(words) and not words[0].startswith("-")
    several |= model_is_positional and any(re.match("--model(=|$)", word) for word in words)

    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in {*_NO_EFFECT} - {*ours}:
        parser.add_argument(f"--{name}", f"--no-{name}", dest=name, action="store_true")
    for name in _REMEDIES.keys() - {*ours}:
        parser.add_argument(f"--{name}", dest=name, nargs="?")
        parser.add_argument(f"--no-{name}", action="store_true")
    for name in (*_VALUES, *_NO_LIMIT, "speculative-config", *["model"] * model_is_positional):
        parser.add_argument(f"--{name}", dest=name)
    for name in _SEVERAL_WORDS:
        action = "store" if name == "served-model-name" else "extend"  # the others are repeatable
        parser.add_argument(f"--{name}", dest=name, action=action, nargs="+" if several else 1)
    theirs, rest = parser.parse_known_args(words)

    flags, positionals = [], arguments[end + 1 :]
    for name, value in vars(theirs).items():
        if name in _REMEDIES and not (name.endswith("-parallel-size") and value == "1"):
            raise DraftmeshError(f"--{name} is not a flag here: {_REMEDIES[name]}")
        if name == "model":
            positionals.append(value)
        elif name == "speculative-config":
            flags += _speculative(value)
        elif name == "served-model-name":
            flags += [f"--{name}={value[0]}", *(f"--served-model-alias={v}" for v in value[1:])]
        elif name in _SEVERAL_WORDS:
            flags += [f"--{name}={each}" for each in value]
        elif name in _VALUES:
            flags.append(f"--{name}={_VALUES[name].get(value, value)}")
            if name == "dtype" and value in ("float16", "half"):
                _note(f"--dtype {value} runs as bfloat16, as there are no float16 kernels")
    return [*flags, *rest, *(["--", *positionals] if positionals else [])]
