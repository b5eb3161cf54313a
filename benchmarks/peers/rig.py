"""What the sections share for one target model. Each part is made when it is first needed."""

import argparse
import itertools
import platform
import re
import statistics
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import ours
from llama_server import Choice, LlamaCpp, LlamaServer

from draftmesh.config.drafters import LOOKUPS
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.gguf.locate import locate
from draftmesh.tools.bench.prompts import read_prompts

DTYPE = "bfloat16"
_POOL_TOKENS = 8192  # enough for the longest context, and for the most streams
# By measure and weight format: with AVX-512, and with AVX2 only.
_BARS = {
    ("drafted", "Q4_K_M"): (1.75, 2.75),
    ("drafted", "BF16"): (2, 2.5),
    ("plain", "Q4_K_M"): (1.1, 1.4),
    ("plain", "Q8_0"): (1.1, 1.4),
    ("prefill", "Q4_K_M"): (1.3, 2.2),
    ("prefill", "BF16"): (1.3, 1.3),
    ("batch", "Q4_K_M"): (1.5, 2),
    ("memory limit", "BF16"): (2.2, 1.7),
    ("temperature", "BF16"): (1.8, 1.6),
}
_WITH_DRAFT_MODEL = ("drafted", "memory limit", "temperature")


def _cpuinfo(field: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    return found[1] if found else ""


def machine() -> dict[str, Any]:
    flags, wanted = _cpuinfo("flags").split(), "avx2 avx512f avx512_vnni avx512_bf16 amx_bf16"
    return {
        "processor": _cpuinfo("model name") or platform.machine(),
        "instructions": [flag for flag in wanted.split() if flag in flags],
    }


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf")


def weight_bytes(model: str) -> int:
    if is_gguf(model):
        return sum(part.stat().st_size for part in locate(model, None))
    return Checkpoint(model).config.weight_bytes(DTYPE)


def bar_for(measure: str, model: str, draft_model: str | None, flags: list[str]) -> float | None:
    """None if the project sets none. A GGUF file's format is read from its name."""
    name = Path(model).name.upper() if is_gguf(model) else "BF16"
    if measure in _WITH_DRAFT_MODEL and not draft_model:
        return None
    avx2_only = flags == ["avx2"]
    bars = (bar[avx2_only] for (of, kind), bar in _BARS.items() if of == measure and kind in name)
    return next(bars, None)


class Rig:
    def __init__(self, model: str, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self.model, self.arguments, self._stack = model, arguments, stack
        self.models: list[str] = list(filter(None, (model, arguments.draft_model)))
        self.conversations = read_prompts(arguments.prompts)
        self.has_peer = is_gguf(model)
        self.llama = LlamaCpp(
            arguments.llama_server,
            model,
            arguments.draft_model,
            arguments.threads,
            arguments.work_dir,
        )
        self.searched: dict[str, dict[str, float]] = {}  # `tuning.py`'s

    def bar(self, measure: str) -> float | None:
        return bar_for(measure, self.model, self.arguments.draft_model, machine()["instructions"])

    @cached_property
    def kv_bytes_per_token(self) -> list[int]:
        """For each of `models`."""
        return [Checkpoint(name).config.kv_bytes_per_token(DTYPE) for name in self.models]

    def start_mesh(self, name: str, *flags: object) -> AbstractContextManager[ours.Mesh]:
        drafters = [f"--drafter=model:{small}" for small in self.models[1:]]
        drafters += [f"--drafter={name}" for name in LOOKUPS] if drafters else []
        shared = ["--device", "cpu", "--dtype", DTYPE, "--threads", self.arguments.threads]
        log = self.arguments.work_dir / f"draftmesh-{name}.log"
        return ours.serve([self.model, *drafters, *shared, *flags], log)

    @cached_property
    def mesh(self) -> ours.Mesh:
        pool = _POOL_TOKENS * sum(self.kv_bytes_per_token)
        mesh = self._stack.enter_context(self.start_mesh("main", "--kv-cache-memory-bytes", pool))
        mesh.warm_up()
        return mesh

    @contextmanager
    def peers(
        self, choices: Iterable[Choice], length: int = 0, **options: Any
    ) -> Iterator[dict[str, LlamaServer]]:
        """By default with room for any prompt and its answer."""
        length = length or max(map(len, self.prompts)) + self.arguments.max_tokens
        with ExitStack() as stack:
            yield {
                str(choice): stack.enter_context(self.llama.serve(choice, length, **options))
                for choice in choices
            }

    @cached_property
    def prompts(self) -> list[list[int]]:
        """The whole file's, as token ids."""
        return [self.mesh.tokenize(conversation) for conversation in self.conversations]

    @property
    def quick_prompts(self) -> list[list[int]]:
        return self.prompts[: self.arguments.quick_count]

    def short_prompts(self, count: int) -> list[list[int]]:
        """The first of those that are no longer than the median."""
        median = statistics.median(map(len, self.prompts))
        short = (prompt for prompt in self.prompts if len(prompt) <= median)
        return list(itertools.islice(itertools.cycle(short), count))

    def text(self, tokens: int) -> list[int]:
        """The prompts' words, joined and cut to this length."""
        pieces = (self.mesh.client.tokenize(c.to_send(chat=False)) for c in self.conversations)
        return list(
            itertools.islice(itertools.cycle(itertools.chain.from_iterable(pieces)), tokens)
        )
