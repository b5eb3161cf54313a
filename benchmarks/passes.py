"""What a pass costs on this machine's CPU, by its sequences and rows: docs/sizing.md's inputs."""

from functools import partial

from benchmarks.shared.arguments import MODEL, SMALL_MODEL
from benchmarks.shared.passes import Passes
from benchmarks.shared.tables import show
from benchmarks.shared.turns import median_seconds

CONTEXT, TURNS = 400, 5
DECODING = [(1, 1), (1, 4), (1, 8), (1, 12), (4, 1), (4, 3), (16, 1), (32, 1)]  # sequences, rows


def add_arguments(parser):
    parser.add("--model", MODEL, "any checkpoint, or a GGUF file")
    parser.add("--draft-model", help=f"or none (default: {SMALL_MODEL}, for the default model)")
    parser.add("--quantization", "none", "of the target, as for `serve`")


def measure(name, quantization):
    passes = Passes(name, CONTEXT, max(DECODING)[0], quantization=quantization)
    cases = {
        f"{sequences} x {rows} rows": partial(passes.verify, range(rows), sequences)
        for sequences, rows in DECODING
    }
    cases[f"a prompt of {CONTEXT}"] = partial(passes.prefill, [n % 256 for n in range(CONTEXT)])
    return median_seconds(cases, TURNS)


def run(options):
    draft = options.draft_model or (SMALL_MODEL if options.model == MODEL else "none")
    columns = {"target": measure(options.model, options.quantization)}
    if draft != "none":
        columns["draft model"] = measure(draft, "int8")
    rows = (
        {"pass": case} | {name: 1e3 * seconds[case] for name, seconds in columns.items()}
        for case in columns["target"]
    )
    show(f"After {CONTEXT} tokens, in ms", rows)
