"""The servers of llama.cpp and its fork ik_llama.cpp. Flags set them, so a setting is a process."""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.shared.servers import HOST, Server, free_port, running, totals, untimed

NGRAM = "n-grams"
# Their defaults, a match of 12 and a draft of 48, seldom match and cost a CPU too much.
_MATCH, _COPIED = 3, 4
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
    repack: bool = True  # llama.cpp's newer kernels run only without
    engine: str = "llama.cpp"

    def __str__(self):
        weights = "repacked" if self.repack else "not repacked"
        return f"{self.engine}, {self.method}, -fa {self.flash}, {weights}"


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

    name, server = "llama.cpp", LlamaServer

    @contextmanager
    def serve(self, choice, length, slots=1, mapped=False):
        """Each slot holds `length` tokens. Servers that are `mapped` share the file's pages."""
        port = free_port()
        command = [self.program, "--model", self.model, "--flash-attn", choice.flash]
        command += ["--host", HOST, "--port", port, "--metrics", "--threads", self.threads]
        command += ["--parallel", slots, "--ctx-size", slots * (length + 16), "--n-gpu-layers", 0]
        command += ["--cache-ram", 0]  # or it spends time on copying each finished prompt aside
        if choice.method in DRAFT_MODEL:
            command += ["--model-draft", self.draft_model]
        command += [*self._loading(choice.repack, mapped), *self._drafting(choice.method)]
        log = self.work_dir / (re.sub(r"\W+", "-", str(choice)) + ".log")
        with running(command, log, port):
            server = self.server(f"http://{HOST}:{port}")
            server.warm_up()
            yield server

    def _loading(self, repack, mapped):
        flags = ["--load-mode", "mmap" if mapped else "none", "--fit", "off"]
        return [*flags, "--repack" if repack else "--no-repack"]

    def _drafting(self, method):
        if method == NGRAM:
            sizes = ["--spec-ngram-simple-size-n", _MATCH, "--spec-ngram-simple-size-m", _COPIED]
            return ["--spec-type", "ngram-simple", *sizes]
        if method in DRAFT_MODEL:
            tokens, p = DRAFT_MODEL[method]
            limits = ["--spec-draft-n-max", tokens, "--spec-draft-p-min", p]
            return ["--spec-type", "draft-simple", *limits]
        return []


class IkLlamaCpp(LlamaCpp):
    name, server = "ik_llama.cpp", Server  # its metrics do not count accepted drafts

    def _loading(self, repack, mapped):
        flags = ["--run-time-repack"] if repack else [] if mapped else ["--no-mmap"]
        return [*flags, "--log-disable"]  # or it writes llama.log where it is run

    def _drafting(self, method):
        if method == NGRAM:
            sizes = f"ngram_size_n={_MATCH},ngram_size_m={_COPIED},n_max={_COPIED}"
            return ["--spec-type", f"ngram-simple:{sizes}"]
        if method in DRAFT_MODEL:
            return ["--spec-type", "draft:n_max={},p_min={}".format(*DRAFT_MODEL[method])]
        return []


def engine_of(program):
    """Both projects call their program llama-server."""
    usage = subprocess.run([program, "--help"], capture_output=True, check=False).stdout
    return IkLlamaCpp if b"--run-time-repack" in usage else LlamaCpp
