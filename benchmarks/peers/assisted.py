"""transformers' assisted generation."""

import time

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from benchmarks.shared.turns import Run


class _Streamer(BaseStreamer):
    def __init__(self):
        self.deliveries = []  # times and tokens; the first is the prompt

    def put(self, value):
        self.deliveries.append((time.perf_counter(), value.flatten().tolist()))

    def end(self):
        """The last delivery has the time."""


def setting(model, draft_model, threads):
    """With the library's own choice of draft length and confidence."""
    torch.set_num_threads(threads)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    small = AutoModelForCausalLM.from_pretrained(draft_model, dtype=torch.bfloat16)

    def answer(prompt, max_tokens):
        ids, streamer = torch.tensor([prompt]), _Streamer()
        settings = {"assistant_model": small, "do_sample": False, "max_new_tokens": max_tokens}
        target.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **settings)
        (sent, _), (first, opening), *steps = streamer.deliveries
        decoded = [token for _, tokens in steps for token in tokens]
        seconds = streamer.deliveries[-1][0] - first
        return Run(opening + decoded, first - sent, len(decoded), seconds, len(steps))

    answer([1, 2, 3], 2)  # reads the weights in
    return answer
