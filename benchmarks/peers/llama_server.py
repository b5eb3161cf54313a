"""llama.cpp's server. Its drafting is set by flags alone, so each setting is a process."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.shared.servers import HOST, Server, free_port, running, totals, untimed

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

    def __str__(self):
        return f"llama-server, {self.method}, -fa {self.flash}"

    def flags(self, draft_model):
        flags = ["--flash-attn", self.flash]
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
    def answer(self, prompt, max_tokens, **fields):
        """Also counts the steps: each gives one token besides the drafts that it accepts."""
        before = totals(self.url, _ACCEPTED)[""]
        run = self.complete(prompt, max_tokens, **fields)
        return replace(run, steps=run.decoded - int(totals(self.url, _ACCEPTED)[""] - before))

    def tokenize(self, text):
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
    def serve(self, choice, length, slots=1, mapped=False):
        """Each slot holds `length` tokens. Servers that are `mapped` share the file's pages."""
        port = free_port()
        command = [self.program, "--model", self.model, *choice.flags(self.draft_model)]
        command += ["--host", HOST, "--port", port, "--metrics", "--threads", self.threads]
        command += ["--n-gpu-layers", 0, "--load-mode", "mmap" if mapped else "none"]
        command += ["--parallel", slots, "--ctx-size", slots * (length + 16), "--fit", "off"]
        command += ["--cache-ram", 0]  # or it spends time on copying each finished prompt aside
        log = self.work_dir / (re.sub(r"\W+", "-", str(choice)) + ".log")
        with running(command, log, port):
            server = LlamaServer(port)
            server.warm_up()
            yield server
