"""What the sections share. Each part is made when it is first needed."""

import argparse
import hashlib
import itertools
import json
import platform
import re
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llama
import search
from convert import gguf_file
from ours import Mesh, start_mesh
from speculate import Method
from turns import say

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.tools.bench.prompts import read_prompts

DTYPE = "bfloat16"
_POOL_TOKENS = 8192  # enough for the longest context, and for the most streams
_SEARCH_TOKENS = 64


def _processor(field: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", info.read_text(), re.M) if info.exists() else None
    return found[1] if found else ""


class Rig:
    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self.arguments, self._stack = arguments, stack
        self.conversations = read_prompts(arguments.prompts)
        self.target, self.small = Checkpoint(arguments.model), Checkpoint(arguments.draft_model)
        self.ends = Vocabulary(self.target).end_tokens
        flags = _processor("flags").split()
        self.avx2_only = "avx2" in flags and "avx512f" not in flags
        self.machine = {
            "processor": _processor("model name") or platform.machine(),
            "instructions": [
                f for f in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f in flags
            ],
            "threads": arguments.threads,
            "model": arguments.model,
            "draft_model": arguments.draft_model,
        } | {name: version(name) for name in ("llama-cpp-python", "transformers")}

    def start_mesh(self, **options: Any) -> AbstractContextManager[Mesh]:
        token_bytes = sum(c.config.kv_bytes_per_token(DTYPE) for c in (self.target, self.small))
        return start_mesh(
            model=self.target.name,
            drafter=(f"model:{self.small.name}", "ngram"),
            dtype=DTYPE,
            threads=self.arguments.threads,
            kv_cache_memory_bytes=_POOL_TOKENS * token_bytes,
            **options,
        )

    @cached_property
    def mesh(self) -> Mesh:
        return self._stack.enter_context(self.start_mesh())

    @cached_property
    def prompts(self) -> list[list[int]]:
        """The whole file's, as token ids."""
        chat = self.mesh.client.model_info().has_chat_template
        return [self.mesh.client.tokenize(c.to_send(chat)) for c in self.conversations]

    @property
    def quick_prompts(self) -> list[list[int]]:
        return self.prompts[: self.arguments.quick_count]

    def text(self, tokens: int) -> list[int]:
        """The prompts' words, joined and cut to this length."""
        pieces = (self.mesh.client.tokenize(c.to_send(chat=False)) for c in self.conversations)
        return list(
            itertools.islice(itertools.cycle(itertools.chain.from_iterable(pieces)), tokens)
        )

    def load(self, checkpoint: Checkpoint, kind: str, length: int = 0) -> closing[llama.Model]:
        """For llama.cpp. By default with room for any prompt and its answer."""
        path = gguf_file(checkpoint, kind, self.arguments.work_dir)
        answer = max(self.arguments.max_tokens, _SEARCH_TOKENS)
        length = length or max(map(len, self.prompts)) + answer
        return closing(llama.Model(path, self.arguments.threads, length))

    @cached_property
    def choices(self) -> list[search.Choice]:
        """llama.cpp's best settings, fastest first. Searched again only if `search` is run."""
        prompts = self.prompts[: self.arguments.search_count]
        key = hashlib.sha256(json.dumps([self.machine, prompts]).encode()).hexdigest()[:12]
        path = self.arguments.work_dir / f"search-{key}.json"
        if "search" in self.arguments.only or not path.exists():
            path.write_text(json.dumps([asdict(choice) for choice in self._search(prompts)]))
        return [
            search.Choice(**saved | {"method": Method(**saved["method"])})
            for saved in json.loads(path.read_text())
        ]

    @property
    def typical_text(self) -> list[int]:
        """As long as the context of an average step."""
        return self.text(sum(map(len, self.prompts)) // len(self.prompts) + _SEARCH_TOKENS // 2)

    def _search(self, prompts: list[list[int]]) -> list[search.Choice]:
        with self.load(self.target, "BF16") as target, self.load(self.small, "Q8_0") as small:
            say("search: timing llama.cpp's passes")
            text = self.typical_text
            passes, guesses = (
                search.time_passes({f: model.context(f).pick for f in search.FLASH}, text, rows)
                for model, rows in ((target, search.MAX_DRAFT + 1), (small, 1))
            )
            say("search: answering")
            drafter = small.context(True)
            answer = llama.setting(
                target.context(True), self.ends, Method("draft model", 3), drafter
            )
            texts = [(prompt, answer(prompt, _SEARCH_TOKENS).tokens) for prompt in prompts]
            say("search: replaying")
            guess_seconds = {flash: seconds[1] for flash, seconds in guesses.items()}
            return search.best_choices(texts, drafter.guess, passes, guess_seconds)
