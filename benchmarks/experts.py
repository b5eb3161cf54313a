"""A model with experts on this machine's CPU: its plain pass against the bytes that it must read,
and what further rows cost, measured and as the cost model prices them."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from peers.read_rate import ReadRate

from draftmesh.config.options import ServeOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh.runtime import host
from draftmesh_kernels import Span
from verifier_svc.cost_model import CostModel

CONTEXT, BLOCK, TURNS, ROWS = 64, 16, 5, (1, 2, 3, 4, 6, 8, 12)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    checkpoint = Checkpoint(name)
    config, options = checkpoint.config, ServeOptions(model=name, device="cpu", dtype="bfloat16")
    model = LoadedModel(checkpoint, settings_for(options, checkpoint)).model
    # Real text, since neighbouring tokens choose some of the same experts.
    prose = Path(__file__).parents[1].joinpath("README.md").read_text()
    text = Vocabulary(checkpoint).tokenizer.encode(prose).ids
    blocks = range((CONTEXT + TURNS * 4 * sum(ROWS)) // BLOCK + 1)
    cache, at = model.passes.private_cache(len(blocks), BLOCK), CONTEXT
    model.forward(text[:at], [Span(blocks, 0, at)], cache)

    def pass_ns(rows):
        started = time.perf_counter_ns()
        span = Span(blocks, CONTEXT, CONTEXT + rows)
        model.logits(model.forward(text[at : at + rows], [span], cache))
        return time.perf_counter_ns() - started

    learnt = CostModel(pass_ns(1), pass_ns(24) / 24, config.weights_read)
    dense = CostModel(pass_ns(1), pass_ns(24) / 24)
    times, rates = defaultdict(list), []
    with tempfile.TemporaryDirectory() as folder:
        memory = ReadRate(host.cores(), Path(folder))
        for _ in range(TURNS):
            rates.append(memory.sample())
            for rows in ROWS * 4:
                times[rows].append(took := pass_ns(rows))
                learnt.record(rows, took)
                dense.record(rows, took)
                at += rows
    ns = {rows: statistics.median(each) for rows, each in times.items()}
    read = 2 * config.weights_read(1) + CONTEXT * config.kv_bytes_per_token("bfloat16")
    limit = statistics.median(rates)
    print(
        f"A plain pass covers {read / 1e9:.2f} GB in {ns[1] / 1e6:.1f} ms: "
        f"{read / ns[1] * 1e9 / limit:.0%} of the memory limit, {limit / 1e9:.1f} GB/s. "
        "Where bfloat16 is held in 12 bits, it reads three quarters of that.\n\n"
        "| Rows | Measured, ms | The cost model | One that knows of no experts |\n"
        "| --- | --- | --- | --- |"
    )
    for rows in ROWS:
        figures = (f"{each / 1e6:.1f}" for each in (ns[rows], learnt.ns(rows), dense.ns(rows)))
        print(f"| {rows} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
