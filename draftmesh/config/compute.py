"""The flags of a model: how it computes, and how a verifier batches it and spreads it."""

import os
import re
from dataclasses import astuple, dataclass
from typing import Annotated, Literal

import msgspec

from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.overrides import ConfigOverrides
from draftmesh.config.values import Count, Device, Length, Model, Seconds, Threads, between, spelt
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.parallelism import Parallelism

ADAPTER_NAME = re.compile(r"[^\s={][^\s=]{0,255}")


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str


def _lora_module(text: str) -> LoraModule:
    """NAME=PATH, or vLLM's JSON form."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        name, path = astuple(msgspec.json.decode(text, type=LoraModule))
    if not (ADAPTER_NAME.fullmatch(name) and path and (name + path).isprintable()):
        raise ValueError
    return LoraModule(name, os.path.expanduser(path))


Adapter = Annotated[
    LoraModule, spelt("NAME=PATH", "NAME=PATH, such as sql=./sql-adapter", _lora_module)
]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs"]
Ranks = Annotated[int, between(1, 64)]
_X86Kernels = Literal["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2"]


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    model: Model = flag(REQUIRED, "a Hugging Face name, a folder or a GGUF file", positional=True)
    revision: str | None = flag(None, "the model's branch, tag or commit on the Hub")
    hf_overrides: ConfigOverrides | None = flag(
        None, "keys in place of those in the model's config.json, also for a GGUF file"
    )
    convert: Literal["auto", "none", "embed", "classify"] = flag(
        "auto", "have a decoder embed, or rerank by yes and no; auto goes by its files"
    )


@dataclass(frozen=True, kw_only=True)
class ComputeFlags(ModelFlags):
    device: Device = flag("auto", "cpu, cuda or cuda:N; auto is cuda if there is a GPU for it")
    enforce_eager: bool = flag(False, "use no CUDA graphs")
    exact: bool | None = flag(
        None, "rules out faster forms that agree only to rounding (default: on for a CPU)"
    )
    dtype: Literal["auto", "bfloat16", "float32"] = flag(
        "auto", "of weights and cache; auto keeps the checkpoint's (float16 has a bfloat16 cache)"
    )
    keep_float16: bool = flag(False, "float16 weights stay so with --dtype bfloat16 too")
    kv_cache_dtype: Literal["auto", "fp8"] = flag("auto", "auto is --dtype; fp8 is e4m3")
    quantization: Literal["none", "int8", "int4"] = flag("none", "rounds float weights on load")
    mla_prefill: Literal["auto", "expanded", "absorbed"] = flag(
        "auto", "without --exact, auto expands long chunks, unless the cache is fp8"
    )
    kernels: Literal["auto", _X86Kernels, "neon_dot", "portable", "cuda", "reference"] = flag(
        "auto", "the back end; auto is the best that the device has"
    )
    threads: Threads | None = flag(None, "threads a worker (default: the cores that it may use)")
    block_size: Annotated[int, between(1, 4096)] = flag(16, "tokens a block")
    max_model_len: Length | None = flag(
        None, "prompt and answer together, in tokens (default: what the model and the cache allow)"
    )

    @property
    def cache_dtype(self) -> str:
        return self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype


@dataclass(frozen=True, kw_only=True)
class StepFlags:
    lora_modules: tuple[Adapter, ...] = flag(
        (), "a PEFT adapter's folder or Hub name, for requests whose model is NAME"
    )
    max_num_seqs: Count = flag(64, "most running sequences")
    max_num_batched_tokens: Count | None = flag(
        None, "most tokens a step, so the prefill chunk (default: 256; on a GPU, 2048)"
    )
    stall_timeout: Seconds = flag(60, "a verifier that makes no progress for so long is unhealthy")
    logprobs_mode: LogprobsMode = flag(
        "raw_logprobs", "what `logprobs` reports; processed is the distribution that was sampled"
    )
    tensor_parallel_size: Ranks = flag(1, "ranks a verifier")
    data_parallel_attention: bool = flag(False, "each rank has sequences and a cache of its own")
    nnodes: Ranks = flag(1, "hosts that share a verifier's ranks equally")
    node_rank: Annotated[int, between(0, 63)] = flag(0, "which of them this is; 0 takes requests")
    master_addr: str = flag("127.0.0.1", "node 0's name or address")
    master_port: Annotated[int, between(1, 65535)] = flag(29501, "where node 0 waits for the rest")

    @property
    def parallelism(self) -> Parallelism:
        ranks = self.tensor_parallel_size
        if ranks % self.nnodes:
            raise DraftmeshError(
                f"{self.nnodes} nodes cannot share {ranks} ranks equally; --tensor-parallel-size "
                "counts the ranks of all nodes, so make it a multiple of --nnodes"
            )
        if self.node_rank >= self.nnodes:
            raise DraftmeshError(f"--node-rank must be below --nnodes, which is {self.nnodes}")
        return Parallelism(ranks, self.data_parallel_attention and ranks > 1, self.nnodes)
