"""One stream's speed with and without drafters, the rate at which passes read the weights, and
the mesh's memory. docs/performance.md explains the figures.

    python benchmarks/speed.py PROMPTS.jsonl [--roofline PROGRAM]
"""

import argparse
import re
import statistics
import subprocess
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil

from draftmesh import Client
from draftmesh.bench.measure import measure, summarize
from draftmesh.bench.prompts import read_prompts
from draftmesh.checkpoint import Checkpoint
from draftmesh.mesh import LocalMesh
from draftmesh.options import ServeOptions

DTYPE = "bfloat16"
VERIFIED_ROWS = (4, 8)


class Roofline:
    """The machine's limit, sampled between measurements because it drifts."""

    def __init__(self, program):
        self.program, self.samples = program, defaultdict(list)

    def sample(self):
        if self.program:
            output = subprocess.run([self.program], capture_output=True, text=True, check=True)
            for rows, rate in re.findall(r"rows +(\d+): +([\d.]+) GB/s", output.stdout):
                self.samples[int(rows)].append(float(rate))

    def compare(self, rows, rate):
        if not self.program:
            return f"{rate:.1f} GB/s"
        samples = self.samples[rows]
        limit = statistics.harmonic_mean(samples)
        spread = f"{min(samples)} to {max(samples)}"
        return f"{rate:.1f} GB/s, {rate / limit:.0%} of the roofline's {limit:.1f} ({spread})"


class PeakMemory(threading.Thread):
    """Peak resident bytes of the services, with shared pages split among those that map them."""

    def __init__(self):
        super().__init__(daemon=True)
        self.total, self.stopped = 0, threading.Event()

    def run(self):
        while not self.stopped.wait(5):
            try:
                services = [p for p in psutil.Process().children() if "draftmesh" in p.cmdline()]
                processes = [psutil.Process(), *services]
                self.total = max(self.total, sum(p.memory_full_info().pss for p in processes))
            except psutil.NoSuchProcess:
                continue


def run_mesh(arguments, prompts, target):
    roofline, memory = Roofline(arguments.roofline), PeakMemory()
    runs = {"plain": [], "drafted": []}
    drafters = ("ngram", f"model:{arguments.draft_model}")
    options = ServeOptions(
        model=arguments.model, drafter=drafters, dtype=DTYPE, port=0, http_port=0
    )
    memory.start()
    with LocalMesh(options) as mesh, Client(mesh.address) as client:
        for index, prompt in enumerate(prompts):
            for name in sorted(runs, reverse=index % 2):  # each goes first half of the time
                settings = {"cache_salt": name} | ({"draft_tokens": 0} if name == "plain" else {})
                runs[name].append(
                    measure(client, prompt.messages, temperature=0, max_tokens=96, **settings)
                )
                if name == "plain":
                    roofline.sample()
            assert runs["plain"][-1].token_ids == runs["drafted"][-1].token_ids
            rates = {n: round(summarize(r[-1:])["decode_tokens_per_s"], 2) for n, r in runs.items()}
            print(f"prompt {index + 1}: tokens/s {rates}", flush=True)
        run_dir = Path(mesh.addresses["kvcache"].removeprefix("unix:")).parent
        cache = sum(path.stat().st_blocks * 512 for path in run_dir.rglob("*"))
        memory.stopped.set()

    plain, drafted = summarize(runs["plain"]), summarize(runs["drafted"])
    print(f"\n{'':<28}{'plain':>10}{'drafted':>10}")
    for name in plain:
        print(f"{name:<28}{plain[name]:>10.2f}{drafted[name]:>10.2f}")
    speed = plain["decode_tokens_per_s"]
    print(f"\ndrafted / plain: {drafted['decode_tokens_per_s'] / speed:.2f}, with equal tokens")
    print("plain decoding:", roofline.compare(1, speed * target.config.weight_bytes(DTYPE) / 1e9))
    configs = (target.config, Checkpoint(arguments.draft_model).config)
    weights = sum(config.weight_bytes(DTYPE) for config in configs)
    print(
        f"memory: {memory.total / 1e9:.2f} GB at its peak, for {weights / 1e9:.2f} GB of weights "
        f"and {cache / 1e9:.2f} GB of used cache",
        flush=True,
    )
    return [m.usage.prompt_tokens + m.usage.completion_tokens // 2 for m in runs["plain"]]


def run_passes(arguments, contexts, target):
    """A mesh chooses its own rows, so fixed ones are timed here, at the answers' mid-points."""
    # Only now: until here this process stood in for `serve`, whose memory counts.
    from draftmesh.models.loading import Loaded, private_cache, settings_for
    from draftmesh_kernels import Span

    settings = settings_for(ServeOptions(model=arguments.model, dtype=DTYPE), target)
    model, kernels, roofline = (
        Loaded(target, settings).model,
        settings.kernels,
        Roofline(arguments.roofline),
    )
    blocks = range((max(contexts) + max(VERIFIED_ROWS)) // 16 + 1)
    cache = private_cache(kernels, model.passes, len(blocks), 16)
    seconds = defaultdict(list)
    for context in contexts:
        roofline.sample()
        for rows in VERIFIED_ROWS * 3:
            chain = Span(blocks, context - 1, context + rows - 1, range(-1, rows - 2))
            started = time.perf_counter()
            logits = model.logits(model.forward(range(100, 100 + rows), [chain], cache))
            kernels.pick(logits, [0] * rows, [0] * rows)
            seconds[rows].append(time.perf_counter() - started)
    for rows, times in seconds.items():
        rate = target.config.weight_bytes(DTYPE) / statistics.mean(times) / 1e9
        print(f"verifying {rows} tokens ({kernels.name}):", roofline.compare(rows, rate))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--roofline", help="a program that prints lines of `rows N: X GB/s`")
    arguments = parser.parse_args()
    target = Checkpoint(arguments.model)
    contexts = run_mesh(arguments, read_prompts(arguments.prompts)[: arguments.count], target)
    run_passes(arguments, contexts, target)


if __name__ == "__main__":
    main()
