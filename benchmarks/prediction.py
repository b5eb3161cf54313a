"""Tokens a step when a source file is rewritten with a small edit, and is its own prediction."""

import argparse

from draftmesh import Client
from draftmesh.config.options import ServeOptions
from draftmesh.tools.bench.measure import measure, summarize
from draftmesh.tools.launcher import LocalMesh

TASK = "Change the default capacity from 128 to 512. Reply with the whole file and nothing else."
SOURCE = '''\
import time
from collections import OrderedDict


class TimedCache:
    """Keeps the most recently used values, each for a limited time."""

    def __init__(self, capacity=128, lifetime=60.0):
        self.capacity = capacity
        self.lifetime = lifetime
        self.entries = OrderedDict()
        self.hits = 0
        self.misses = 0

    def get(self, key, default=None):
        entry = self.entries.get(key)
        if entry is None or entry[0] < time.monotonic():
            self.entries.pop(key, None)
            self.misses += 1
            return default
        self.entries.move_to_end(key)
        self.hits += 1
        return entry[1]

    def put(self, key, value):
        self.entries[key] = (time.monotonic() + self.lifetime, value)
        self.entries.move_to_end(key)
        while len(self.entries) > self.capacity:
            self.entries.popitem(last=False)

    def clear(self):
        self.entries.clear()

    def hit_rate(self):
        total = self.hits + self.misses
        return self.hits / total if total else 0.0
'''


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    options = ServeOptions(model=parser.parse_args().model, port=0, http_port=0)
    chat = [{"role": "user", "content": f"```python\n{SOURCE}```\n\n{TASK}"}]
    settings = {"plain": {"draft_tokens": 0}, "lookups": {}, "prediction": {"prediction": SOURCE}}
    with LocalMesh(options) as mesh, Client(mesh.address) as client:
        print(f"the file has {len(client.tokenize(SOURCE))} tokens")
        runs = []
        for name, setting in settings.items():
            runs.append(measure(client, chat, temperature=0, max_tokens=400, **setting))
            assert runs[-1].token_ids == runs[0].token_ids
            summary, plain = summarize(runs[-1:]), summarize(runs[:1])
            speed = summary["decode_tokens_per_s"]
            print(
                f"{name:<12}{summary['tokens_per_step']:6.2f} tokens a step {speed:6.1f} tokens/s "
                f"{speed / plain['decode_tokens_per_s']:6.2f} times plain",
                flush=True,
            )
        assert "capacity=512" in client.detokenize(runs[0].token_ids), "the model made no edit"


if __name__ == "__main__":
    main()
