"""What a pass costs on this machine's CPU, by its rows and its context: docs/sizing.md's inputs."""

import argparse
import statistics
import time
from collections import defaultdict

from draftmesh.config.options import ServeOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh_kernels import Span

MODEL, DRAFT_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
CONTEXT, BLOCK, TURNS = 400, 16, 5
DECODING = [(1, 1), (1, 4), (1, 8), (1, 12), (4, 1), (4, 3), (16, 1), (32, 1)]  # sequences, rows


def cases(prefill_tokens):
    """By name: the spans, and whether every row's token is sampled."""
    each = (CONTEXT + max(rows for _, rows in DECODING)) // BLOCK + 1
    for sequences, rows in DECODING:
        spans = [
            Span(range(n * each, (n + 1) * each), CONTEXT, CONTEXT + rows, range(-1, rows - 2))
            for n in range(sequences)
        ]
        yield f"{sequences} x {rows} rows", (spans, True)
    yield f"a prompt of {prefill_tokens}", ([Span(range(each), 0, prefill_tokens)], False)


def measure(name, **settings):
    checkpoint = Checkpoint(name)
    options = ServeOptions(model=name, device="cpu", **settings)
    model = LoadedModel(checkpoint, settings_for(options, checkpoint)).model
    passes = dict(cases(CONTEXT))
    blocks = max(spans[-1].blocks.stop for spans, _ in passes.values())
    cache, seconds = model.passes.private_cache(blocks, BLOCK), defaultdict(list)
    for _ in range(TURNS):
        for case, (spans, samples) in passes.items():
            rows = sum(span.end - span.start for span in spans)
            started = time.perf_counter()
            features = model.forward(range(100, 100 + rows), spans, cache)
            logits = model.logits(features if samples else features[-1:])
            model.kernels.sample(logits, [0] * len(logits), [0] * len(logits))
            seconds[case].append(time.perf_counter() - started)
    return {case: 1e3 * statistics.median(times) for case, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="any checkpoint, or a GGUF file")
    parser.add_argument(
        "--draft-model", help=f"or none (default: {DRAFT_MODEL}, for the default model only)"
    )
    parser.add_argument("--quantization", default="none", help="of the target, as for `serve`")
    arguments = parser.parse_args()
    draft = arguments.draft_model or (DRAFT_MODEL if arguments.model == MODEL else "none")
    columns = {"Target, ms": measure(arguments.model, quantization=arguments.quantization)}
    if draft != "none":
        columns["Draft model, ms"] = measure(draft, quantization="int8")
    print(f"| Pass, after {CONTEXT} tokens | {' | '.join(columns)} |")
    print("| --- " * (len(columns) + 1) + "|")
    for case in columns["Target, ms"]:
        print(f"| {case} | {' | '.join(f'{ms[case]:.1f}' for ms in columns.values())} |")


if __name__ == "__main__":
    main()
