"""What the sections share for one target model. Each part is made when it is first needed."""

import itertools
import statistics
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from benchmarks.peers.llama_server import LlamaCpp
from benchmarks.peers.results import DRAFTED, PLAIN
from benchmarks.shared.servers import DRAFTMESH, mesh_process, tokenized
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.gguf.locate import locate
from draftmesh.tools.bench.prompts import read_prompts

DTYPE = "bfloat16"
_POOL_TOKENS = 8192  # enough for the longest context, and for the most streams


def is_gguf(model):
    return model.lower().endswith(".gguf")


def weight_bytes(model):
    if is_gguf(model):
        return sum(part.stat().st_size for part in locate(model, None))
    return Checkpoint(model).config.weight_bytes(DTYPE)


def kv_bytes_per_token(model):
    return Checkpoint(model).config.kv_bytes_per_token(DTYPE)


def pair(mesh, **fields):
    """The drafted one is first, so it meets the prompt uncached, as a user's request does."""
    drafted = partial(mesh.complete, **fields)
    return {DRAFTED: drafted, PLAIN: partial(drafted, draft_tokens=0)}


class Rig:
    def __init__(self, model, options, stack):
        self.model, self.options, self._stack = model, options, stack
        self.models = list(filter(None, (model, options.draft_model)))
        self.conversations = read_prompts(options.prompts)
        self.has_peer = is_gguf(model)
        self.llama = LlamaCpp(
            options.llama_server, model, options.draft_model, options.threads, options.work_dir
        )
        self.searched = {}  # the rates of each of `tuning.py`'s heats

    def start_mesh(self, name, *flags):
        command = [*DRAFTMESH, "serve", self.model, *flags]
        command += ["--device", "cpu", "--dtype", DTYPE, "--threads", self.options.threads]
        if draft := self.options.draft_model:
            command += [f"--drafter={spec}" for spec in (f"model:{draft}", "suffix", "recycle")]
        return mesh_process(command, self.options.work_dir / f"draftmesh-{name}.log")

    @cached_property
    def mesh(self):
        pool = _POOL_TOKENS * sum(map(kv_bytes_per_token, self.models))
        mesh = self._stack.enter_context(self.start_mesh("main", "--kv-cache-memory-bytes", pool))
        mesh.warm_up()
        return mesh

    @contextmanager
    def peers(self, choices, length=0, **settings):
        """llama-servers by name, by default with room for any prompt and its answer."""
        length = length or max(map(len, self.prompts)) + self.options.max_tokens
        with ExitStack() as stack:
            yield {
                str(choice): stack.enter_context(self.llama.serve(choice, length, **settings))
                for choice in choices
            }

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

    def text(self, tokens):
        """The prompts' words, joined and cut to this length."""
        pieces = (self.mesh.client.tokenize(c.to_send(chat=False)) for c in self.conversations)
        endless = itertools.cycle(itertools.chain.from_iterable(pieces))
        return list(itertools.islice(endless, tokens))
