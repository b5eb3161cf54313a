"""A model with experts on this machine's CPU: its plain pass against the bytes that it must read,
and what further rows cost, measured and as the cost model prices them."""

import itertools
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import ROOT
from benchmarks.peers.rig import weight_bytes_read
from benchmarks.shared import generated_gguf
from benchmarks.shared.passes import Passes
from benchmarks.shared.read_rate import ReadRate
from benchmarks.shared.tables import show, show_figures
from benchmarks.shared.turns import timed
from draftmesh.drafting.cost_model import CostModel
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime import host

GENERATED = "generated"  # a Q4_K_M file of a quarter of Qwen3-30B-A3B's layers, with random weights
CONTEXT, TURNS, ROWS = 64, 5, (1, 2, 3, 4, 6, 8, 12)


def add_arguments(parser):
    parser.add("--model", "ibm-granite/granite-3.1-1b-a400m-instruct", f"or {GENERATED}")


def run(options):
    if options.model != GENERATED:
        measure(options.model)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        measure(str(generated_gguf.write(generated_gguf.qwen3_moe(), "Q4_K_M", path)))


def measure(name):
    passes, checkpoint = Passes(name, CONTEXT, dtype="bfloat16"), Checkpoint(name)
    # Real text, since neighbouring tokens choose some of the same experts.
    prose, config = (ROOT / "README.md").read_text(), passes.config
    text = itertools.cycle(Vocabulary(checkpoint).tokenizer.encode(prose).ids)
    passes.prefill(list(itertools.islice(text, CONTEXT)))

    def pass_ns(rows):
        return int(1e9 * timed(passes.verify, list(itertools.islice(text, rows))))

    prices = {
        "the cost model": CostModel(pass_ns(1), pass_ns(24) / 24, config.weights_read),
        "one that knows of no experts": CostModel(pass_ns(1), pass_ns(24) / 24),
    }
    times, memory, rates = defaultdict(list), ReadRate(host.cores()), []
    for _ in range(TURNS):
        rates.append(memory.sample())
        for rows in ROWS * 4:
            times[rows].append(took := pass_ns(rows))
            for model in prices.values():
                model.record(rows, took)
    ns = {rows: statistics.median(each) for rows, each in times.items()}
    read = weight_bytes_read(checkpoint) + CONTEXT * config.kv_bytes_per_token("bfloat16")
    figures = {
        "GB of weights and cache, as stored": read / 1e9,
        "GB/s": read / ns[1],
        "the memory limit, GB/s": statistics.median(rates) / 1e9,
    }
    show_figures("A plain pass", figures)
    table = (
        {"rows": n, "measured": ns[n] / 1e6} | {name: m.ns(n) / 1e6 for name, m in prices.items()}
        for n in ROWS
    )
    show("A pass, in ms", table)
