"""llama.cpp, through the C functions of llama-cpp-python."""

import logging
from collections.abc import Set
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray
from speculate import Method, decode
from turns import Run, Setting, Stopwatch

logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
_CANDIDATES = 10  # llama.cpp's drafter takes its confidence among this many


class Context:
    """A KV cache, of which each call reuses what it shares with the call before."""

    def __init__(self, model: "Model", flash: bool) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = model.length
        settings.n_threads = settings.n_threads_batch = model.threads
        settings.flash_attn_type = int(flash)
        handle = llama_cpp.llama_init_from_model(model.handle, settings)
        if not handle:
            raise SystemExit("llama.cpp could not make a context")
        self._handle, self._vocab_size = handle, model.vocab_size
        self._batch = llama_cpp.llama_batch_init(model.length, 0, 1)
        for row in range(model.length):
            self._batch.n_seq_id[row], self._batch.seq_id[row][0] = 1, 0
        self._cached: list[int] = []
        self.pick([0] * 8, 8)  # the first pass starts the threads and touches the buffers
        self.forget()

    def forget(self) -> None:
        self._cached = []

    def pick(self, text: list[int], rows: int) -> list[int]:
        return list(map(int, self._logits(text, rows).argmax(1)))

    def guess(self, text: list[int]) -> tuple[int, float]:
        [logits] = self._logits(text, 1)
        token = int(logits.argmax())
        near = np.sort(logits[logits > logits[token] - 8])[-_CANDIDATES:]  # the rest add nothing
        return token, float(1 / np.exp(near - logits[token]).sum())

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def _logits(self, text: list[int], rows: int) -> NDArray[np.float32]:
        """[rows, vocabulary], for the text's last tokens. Valid until the next call."""
        kept = min(len(self._cached), len(text) - rows)
        while self._cached[:kept] != text[:kept]:
            kept -= 1
        memory = llama_cpp.llama_get_memory(self._handle)
        assert memory
        llama_cpp.llama_memory_seq_rm(memory, 0, kept, -1)
        batch = self._batch
        batch.n_tokens = len(text) - kept
        for row, position in enumerate(range(kept, len(text))):
            batch.token[row], batch.pos[row] = text[position], position
            batch.logits[row] = position >= len(text) - rows
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise SystemExit(f"llama_decode failed with status {status}")
        self._cached = list(text)
        logits = llama_cpp.llama_get_logits(self._handle)
        return np.ctypeslib.as_array(logits, (rows, self._vocab_size))


class Model:
    def __init__(self, path: Path, threads: int, length: int) -> None:
        """`length` is the longest text, in tokens."""
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0
        # Not mapped: a file's pages may be dropped while the other engines take their turns.
        settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        handle = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not handle or not (vocabulary := llama_cpp.llama_model_get_vocab(handle)):
            raise SystemExit(f"llama.cpp could not load {path}; delete it to have it written again")
        self.handle, self.threads, self.length = handle, threads, length
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._contexts: dict[bool, Context] = {}

    def context(self, flash: bool) -> Context:
        """With flash attention or without."""
        if flash not in self._contexts:
            self._contexts[flash] = Context(self, flash)
        return self._contexts[flash]

    def close(self) -> None:
        for context in self._contexts.values():
            context.close()
        llama_cpp.llama_model_free(self.handle)


def setting(
    target: Context, ends: Set[int], method: Method | None = None, small: Context | None = None
) -> Setting:
    """Plain decoding, unless there is a method. `small` is its draft model."""
    guess = (small or target).guess

    def answer(prompt: list[int], max_tokens: int) -> Run:
        watch = Stopwatch()
        if small:  # before the first token, so that reading the prompt is no part of decoding
            small.guess(prompt)
        for tokens in decode(method or Method(), target.pick, guess, prompt, max_tokens, ends):
            watch.deliver(tokens)
        return watch.run()

    return answer
