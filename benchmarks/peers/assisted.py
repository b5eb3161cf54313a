"""transformers' assisted generation."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer
from turns import Run, Setting, Stopwatch


class _Streamer(BaseStreamer):
    def __init__(self) -> None:
        self.watch, self._past_prompt = Stopwatch(), False

    def put(self, value: torch.Tensor) -> None:
        if self._past_prompt:
            self.watch.deliver(value.flatten().tolist())
        self._past_prompt = True

    def end(self) -> None:
        """The last delivery has the time."""


def setting(model: str, draft_model: str, threads: int) -> Setting:
    """With the library's own choice of draft length and confidence."""
    torch.set_num_threads(threads)
    target: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    small = AutoModelForCausalLM.from_pretrained(draft_model, dtype=torch.bfloat16)

    def answer(prompt: list[int], max_tokens: int) -> Run:
        ids, streamer = torch.tensor([prompt]), _Streamer()
        target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            assistant_model=small,
            do_sample=False,
            max_new_tokens=max_tokens,
            streamer=streamer,
        )
        return streamer.watch.run()

    answer([1, 2, 3], 2)  # reads the weights in
    return answer
