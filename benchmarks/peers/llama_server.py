"""llama.cpp's server. Its drafting is set by flags alone, so each setting is a process."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx2
from server import HOST, Server, free_port, running, untimed
from turns import Run

NGRAM = "n-grams"
# The most tokens of a draft, and the probability below which the draft model stops.
DRAFT_MODEL = {
    f"draft model, up to {tokens} at p >= {p}": (tokens, p)
    for tokens, p in ((3, 0), (3, 0.5), (5, 0.5), (7, 0.75))
}
_ACCEPTED = "llamacpp:spec_decode_num_accepted_tokens_total"


@dataclass(frozen=True)
class Choice:
    method: str  # "plain", NGRAM or a key of DRAFT_MODEL
    flash: str  # "on" or "off"

    def __str__(self) -> str:
        return f"llama-server, {self.method}, -fa {self.flash}"

    def flags(self, draft_model: str | None) -> list[object]:
        flags: list[object] = ["--flash-attn", self.flash]
        if self.method == NGRAM:
            # Its defaults, a match of 12 and a draft of 48, seldom match and cost a CPU too much.
            flags += ["--spec-type", "ngram-simple"]
            flags += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 4]
        elif self.method in DRAFT_MODEL:
            tokens, p = DRAFT_MODEL[self.method]
            flags += ["--spec-type", "draft-simple", "--model-draft", draft_model]
            flags += ["--spec-draft-n-max", tokens, "--spec-draft-p-min", p]
        return flags


class LlamaServer(Server):
    def answer(self, prompt: list[int], max_tokens: int, **fields: Any) -> Run:
        """Also counts the steps: each gives one token besides the drafts that it accepts."""
        before = self.totals(_ACCEPTED)[""]
        run = self.complete(prompt, max_tokens, **fields)
        return replace(run, steps=run.decoded - int(self.totals(_ACCEPTED)[""] - before))

    def tokenize(self, text: str) -> list[int]:
        """As llama-perplexity does."""
        body = {"content": text, "add_special": True, "parse_special": False}
        return untimed.post(f"{self.url}/tokenize", json=body).json()["tokens"]


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    model: str
    draft_model: str | None
    threads: int
    work_dir: Path

    @contextmanager
    def serve(
        self, choice: Choice, length: int, slots: int = 1, mapped: bool = False
    ) -> Iterator[LlamaServer]:
        """Each slot holds `length` tokens. Servers that are `mapped` share the file's pages."""
        port = free_port()
        command = [self.program, "--model", self.model, *choice.flags(self.draft_model)]
        command += ["--host", HOST, "--port", port, "--metrics", "--threads", self.threads]
        command += ["--n-gpu-layers", 0, "--load-mode", "mmap" if mapped else "none"]
        command += ["--parallel", slots, "--ctx-size", slots * (length + 16), "--fit", "off"]
        command += ["--cache-ram", 0]  # or it spends time on copying each finished prompt aside

        def ready() -> bool:
            with suppress(httpx2.TransportError):
                return untimed.get(f"http://{HOST}:{port}/health").is_success
            return False

        log = self.work_dir / (re.sub(r"\W+", "-", str(choice)) + ".log")
        with running(command, log, ready):
            server = LlamaServer(port)
            server.warm_up()
            yield server
