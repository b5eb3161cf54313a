"""Times draftmesh beside llama-server and transformers, on the same weights and threads, and sets
the ratios against the project's bars. docs/bench.md explains the sections."""

import argparse
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import one_stream
import scaling
import tuning
from footprint import footprint
from perplexity import perplexity
from results import Result, bars_table, draw, markdown, save
from rig import Rig, is_gguf, machine
from turns import say

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.locate import locate
from draftmesh.runtime import host, process
from draftmesh.tools.bench.plot import require_plottable

SECTIONS: dict[str, Callable[[Rig], Iterator[Result]]] = {
    "footprint": footprint,  # first, before another mesh shares its pages
    "search": tuning.search,
    "greedy": one_stream.greedy,
    "plain": one_stream.plain,
    "temperature": one_stream.temperature,
    "prefill": scaling.prefill,
    "batch": scaling.batch,
    "streams": scaling.streams,
    "context": scaling.context,
    "perplexity": perplexity,
    "quantized": one_stream.quantized,
    "transformers": one_stream.transformers,
}
_NEED_GGUF = {"search", "plain", "batch", "perplexity"}
_NEED_SAFETENSORS = {"quantized", "transformers"}
_USE_PEER = _NEED_GGUF | {"greedy", "prefill"}
_MODEL, _DRAFT_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
_GIVE_GGUF = 'give ARGS="--model FILE.gguf"; docs/bench.md says how to make one'


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path)
    add("--only", nargs="+", choices=SECTIONS, help="the sections to run")
    add("--model", nargs="+", default=[_MODEL], help="GGUF files, or other checkpoints")
    add("--draft-model", help=f"or none (default: none for a GGUF file, else {_DRAFT_MODEL})")
    add("--llama-server", default=os.environ.get("LLAMA_SERVER"), help="(default: from PATH)")
    add("--flash-each", action="store_true", help="choose -fa for each of its methods, not once")
    add("--work-dir", type=Path, default=Path("build/peers"), help="for logs and results")
    add("--output", type=Path, help="the JSON file; the plot goes beside it, as .png")
    for name, default, help in (
        ("count", None, "prompts for ours, drafted, and llama-server's likeliest setting"),
        ("quick-count", 12, "prompts for the other settings"),
        ("search-count", 6, "short prompts that its draft model's setting is chosen on"),
        ("search-tokens", 48, "of an answer to one of those"),
        ("memory-count", 6, "prompts for the peak memory"),
        ("transformers-count", 2, "prompts for assisted generation"),
        ("chunks", 4, "of 512 tokens, for perplexity"),
        ("repeats", 2, "of prefill, batch, streams and context"),
        ("max-tokens", 96, "of an answer"),
        ("threads", host.cores(), "for every engine"),
    ):
        add(
            f"--{name}",
            type=positive,
            default=default,
            help=f"{help} (default: {default or 'all'})",
        )
    return parser.parse_args(argv)


def plan(arguments: argparse.Namespace) -> list[str]:
    """The sections to run. Completes the arguments, and refuses what would fail minutes later."""
    gguf = is_gguf(arguments.model[0])
    draft = arguments.draft_model or ("none" if gguf else _DRAFT_MODEL)
    arguments.draft_model = None if draft == "none" else draft
    for model in filter(None, (*arguments.model, arguments.draft_model)):
        if is_gguf(model) != gguf:
            raise DraftmeshError("give GGUF files for all models and the draft model, or for none")
        if gguf:
            locate(model, None)
    impossible = dict.fromkeys(_NEED_GGUF, f"a GGUF file; {_GIVE_GGUF}")
    if gguf:
        impossible = dict.fromkeys(_NEED_SAFETENSORS, "a safetensors checkpoint as --model")
    elif not arguments.draft_model:
        impossible["transformers"] = "a --draft-model"
    # `greedy` holds all that `plain` measures.
    wanted = arguments.only or SECTIONS.keys() - impossible.keys() - {"plain"}
    sections = [name for name in SECTIONS if name in wanted]
    for name in sections:
        if name in impossible:
            raise DraftmeshError(f"the section {name} needs {impossible[name]}")
    if _USE_PEER.intersection(sections):
        if gguf:
            arguments.llama_server = _find_server(arguments.llama_server, "perplexity" in sections)
        elif arguments.llama_server:
            raise DraftmeshError(f"llama-server needs a GGUF file; {_GIVE_GGUF}")
        else:
            say(f"to compare with llama-server too, {_GIVE_GGUF}")
    return sections


def _find_server(given: str | None, with_perplexity: bool) -> Path:
    if not (found := shutil.which(Path(given or "llama-server").expanduser())):
        missing = f"{given} is not a program" if given else "there is no llama-server on PATH"
        raise DraftmeshError(f"{missing}; give LLAMA_SERVER=PATH/llama-server")
    program = Path(found).resolve()
    if with_perplexity and not shutil.which(beside := program.with_name("llama-perplexity")):
        raise DraftmeshError(f"there is no {beside}; build it, or choose sections with --only")
    return program


def compare(arguments: argparse.Namespace) -> None:
    sections = plan(arguments)
    output = arguments.output or arguments.work_dir / time.strftime("results-%Y%m%d-%H%M%S.json")
    for folder in (arguments.work_dir, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    require_plottable(picture := output.with_suffix(".png"))
    about = machine() | {"threads": arguments.threads, "draft_model": arguments.draft_model}
    print("; ".join(f"{name}: {value}" for name, value in about.items()), end="\n\n")
    about["arguments"] = {name: str(value) for name, value in vars(arguments).items()}
    results: dict[str, dict[str, Result]] = {}
    for model in arguments.model:
        print(f"## {model}\n", flush=True)
        found = results[model] = {}
        with ExitStack() as stack:
            rig = Rig(model, arguments, stack)
            for name in sections:
                started = time.monotonic()
                for result in SECTIONS[name](rig):
                    found[name] = result
                    save(output, about, results)
                print(markdown(found[name].tables), flush=True)
                say(f"{name} took {time.monotonic() - started:.0f} s, and is in {output}")
        print(markdown([bars_table([bar for result in found.values() for bar in result.bars])]))
        draw(picture, results)


if __name__ == "__main__":
    process.exit_on_signals()
    try:
        compare(parse())
    except DraftmeshError as error:
        process.abort(error)
