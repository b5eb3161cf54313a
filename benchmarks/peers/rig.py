"""What the sections share for one target model. Each part is made when it is first needed."""

import itertools
import secrets
import shlex
import statistics
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

import gguf

from benchmarks.peers.llama_server import engine_of
from benchmarks.peers.results import DRAFTED, PLAIN
from benchmarks.shared.servers import DRAFTMESH, Server, mesh_process, tokenized
from benchmarks.shared.turns import say
from draftmesh.client import join
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.gguf.locate import locate
from draftmesh.tools.bench.prompts import read_prompts

DTYPE = "bfloat16"
# A peer's first tokens count as nonsense if they are this many nats less likely than ours.
_CHECKED_TOKENS, _MAX_SURPRISE = 8, 8


def is_gguf(model):
    return model.lower().endswith(".gguf")


def weight_bytes(model):
    if is_gguf(model):
        return sum(part.stat().st_size for part in locate(model, None))
    return Checkpoint(model).config.weight_bytes(DTYPE)


def weight_bytes_read(checkpoint):
    """By one row: the chosen experts' share of their tensors, and no embeddings but tied ones."""
    config = checkpoint.config
    if not is_gguf(checkpoint.name):
        return 2 * config.weights_read(1)
    experts, total = config.layers[-1].mlp, 0
    for part in locate(checkpoint.name, None):
        for tensor in gguf.GGUFReader(part).tensors:
            if "_exps." in tensor.name:
                total += tensor.n_bytes * experts.top_k / experts.count
            elif config.tied_embeddings or tensor.name != "token_embd.weight":
                total += tensor.n_bytes
    return total


def pair(mesh, **fields):
    """The drafted one is first, so it meets the prompt uncached, as a user's request does."""
    drafted = partial(mesh.complete, **fields)
    return {DRAFTED: drafted, PLAIN: partial(drafted, draft_tokens=0)}


class Rig:
    def __init__(self, model, options, stack):
        self.model, self.options, self._stack = model, options, stack
        self.models = list(filter(None, (model, options.draft_model)))
        self.conversations = read_prompts(options.prompts)
        made = (model, options.draft_model, options.threads, options.work_dir)
        llamas = [engine_of(program)(program, *made) for program in options.llama_server]
        self.llamas = {llama.name: llama for llama in llamas}
        self.searched = {}  # the rates of each of `tuning.py`'s heats

    def start_mesh(self, name, *flags):
        command = [*DRAFTMESH, "serve", self.model, *flags, *shlex.split(self.options.flags)]
        command += ["--device", "cpu", "--threads", self.options.threads]
        return mesh_process(command, self.options.work_dir / f"draftmesh-{name}.log")

    @cached_property
    def mesh(self):
        mesh = self._stack.enter_context(self.start_mesh("main"))
        mesh.warm_up()
        return mesh

    @contextmanager
    def llama_servers(self, choices, length=0, **settings):
        """By name, and by default with room for any prompt and its answer."""
        length = length or max(map(len, self.prompts)) + self.options.max_tokens
        with ExitStack() as stack:
            serving = {str(c): self.llamas[c.engine].serve(c, length, **settings) for c in choices}
            yield self._sensible({name: stack.enter_context(s) for name, s in serving.items()})

    @contextmanager
    def peers(self, choices, length=0, **settings):
        """Those llama-servers, and the servers of `--peer`."""
        given = dict(each.split("=", 1) for each in self.options.peer)
        # They outlive the section, so must not reuse its prompts: vLLM's field, and llama.cpp's.
        fresh = {"cache_salt": secrets.token_hex(), "cache_prompt": False}
        running = self._sensible({n: Server(url.rstrip("/"), **fresh) for n, url in given.items()})
        with self.llama_servers(choices, length, **settings) as started:
            yield started | running

    def _sensible(self, servers):
        """Leaves out those that write nonsense, which can be very fast."""
        kept, tokenize = {}, self.mesh.client.tokenize
        for name, server in servers.items():
            text = server.complete(self._probe, _CHECKED_TOKENS).answer
            theirs = tokenize(text)[len(tokenize("")) :]
            if theirs and self._surprise(theirs) < self._own_surprise + _MAX_SURPRISE:
                kept[name] = server
            else:
                say(f"{name} is left out, since it writes {text!r}")
        return kept

    @property
    def _probe(self):
        return min(self.prompts, key=len)

    @cached_property
    def _own_surprise(self):
        return self._surprise(self.mesh.complete(self._probe, _CHECKED_TOKENS).answer)

    def _surprise(self, tokens):
        scored = self.mesh.client.generate(self._probe + tokens, max_tokens=1, prompt_logprobs=0)
        return -sum(entry.logprob for entry in join(scored).prompt_logprobs[-len(tokens) :])

    @cached_property
    def pass_bytes(self):
        return weight_bytes_read(Checkpoint(self.model))

    @cached_property
    def prompts(self):
        return tokenized(self.mesh.client, self.conversations)

    @property
    def quick_prompts(self):
        return self.prompts[: self.options.quick_count]

    def short_prompts(self, count):
        """The first of those that are no longer than the median."""
        median = statistics.median(map(len, self.prompts))
        short = (prompt for prompt in self.prompts if len(prompt) <= median)
        return list(itertools.islice(itertools.cycle(short), count))

    def text(self, tokens, start=0):
        """The prompts' words, joined and cut to this length."""
        pieces = (self.mesh.client.tokenize(c.to_send(chat=False)) for c in self.conversations)
        endless = itertools.cycle(itertools.chain.from_iterable(pieces))
        return list(itertools.islice(endless, start, start + tokens))
