"""Times draftmesh beside llama.cpp and transformers, on the same weights and threads, and sets
the ratios against the project's bars. docs/bench.md explains the sections."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import one_stream
import scaling
from results import Result, bars_table, draw, markdown, save
from rig import Rig
from turns import say

from draftmesh.errors import DraftmeshError
from draftmesh.runtime import host, process
from draftmesh.tools.bench.plot import require_plottable

SECTIONS: dict[str, Callable[[Rig], Iterator[Result]]] = {
    "search": one_stream.search,
    "greedy": one_stream.greedy,
    "temperature": one_stream.temperature,
    "prefill": scaling.prefill,
    "streams": scaling.streams,
    "context": scaling.context,
    "quantized": one_stream.quantized,
    "transformers": one_stream.transformers,
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path)
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--work-dir", type=Path, default=Path("build/peers"), help="for GGUF files and results")
    add("--output", type=Path, help="the JSON file; the plot goes beside it, as .png")
    for name, default, help in (
        ("count", None, "prompts for ours, drafted, and llama.cpp's best setting"),
        ("quick-count", 12, "prompts for the other settings"),
        ("search-count", 6, "prompts that llama.cpp's settings are chosen on"),
        ("transformers-count", 2, "prompts for assisted generation"),
        ("repeats", 2, "of prefill, streams and context"),
        ("max-tokens", 96, "of an answer"),
        ("threads", host.cores(), "for every engine"),
    ):
        add(
            f"--{name}",
            type=positive,
            default=default,
            help=f"{help} (default: {default or 'all'})",
        )
    return parser.parse_args()


def compare(arguments: argparse.Namespace) -> None:
    output = arguments.output or arguments.work_dir / time.strftime("results-%Y%m%d-%H%M%S.json")
    for folder in (arguments.work_dir, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    require_plottable(picture := output.with_suffix(".png"))
    results: dict[str, Result] = {}
    with ExitStack() as stack:
        rig = Rig(arguments, stack)
        about = rig.machine | {"arguments": {k: str(v) for k, v in vars(arguments).items()}}
        print("; ".join(f"{name}: {value}" for name, value in rig.machine.items()), end="\n\n")
        for name in (name for name in SECTIONS if name in arguments.only):
            started = time.monotonic()
            for result in SECTIONS[name](rig):
                results[name] = result
                save(output, about, results)
            print(markdown(results[name].tables), flush=True)
            draw(picture, [table for result in results.values() for table in result.tables])
            say(f"{name} took {time.monotonic() - started:.0f} s, and is in {output}")
    print(markdown([bars_table([bar for result in results.values() for bar in result.bars])]))


if __name__ == "__main__":
    process.exit_on_signals()
    try:
        compare(parse())
    except DraftmeshError as error:
        process.abort(error)
