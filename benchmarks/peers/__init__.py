"""Times draftmesh beside other servers and transformers, on the same weights and threads.
docs/bench.md explains the sections."""

import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers import footprint, one_stream, perplexity, scaling, tuning
from benchmarks.peers.results import draw, save
from benchmarks.peers.rig import Rig, is_gguf
from benchmarks.shared.arguments import MODEL, SMALL_MODEL
from benchmarks.shared.machine import machine
from benchmarks.shared.tables import show
from benchmarks.shared.turns import say
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.locate import locate
from draftmesh.runtime import host
from draftmesh.tools.bench.plot import require_plottable

# A section takes a `Rig`, and yields its tables so far, so that a long run can be stopped.
SECTIONS = {
    "footprint": footprint.footprint,  # first, before another mesh shares its pages
    "search": tuning.search,
    "greedy": one_stream.greedy,
    "plain": one_stream.plain,
    "temperature": one_stream.temperature,
    "prefill": scaling.prefill,
    "batch": scaling.batch,
    "streams": scaling.streams,
    "context": scaling.context,
    "perplexity": perplexity.perplexity,
    "quantized": one_stream.quantized,
    "transformers": one_stream.transformers,
}
_NEED_GGUF = {"search", "plain", "batch", "perplexity"}
_NEED_SAFETENSORS = {"quantized", "transformers"}
_USE_PEER = _NEED_GGUF | {"greedy", "prefill", "context"}
_GIVE_GGUF = 'give ARGS="--model FILE.gguf"; docs/bench.md says how to make one'


def add_arguments(parser):
    parser.add_prompts(None)
    add = parser.add
    add("--only", [], "the sections to run (default: all that suit the model)", choices=SECTIONS)
    add("--model", [MODEL], "GGUF files, or other checkpoints")
    add("--flags", "", "of `draftmesh serve`")
    add("--draft-model", help=f"the peers', or none (default: none for GGUF, else {SMALL_MODEL})")
    servers = [each for each in os.environ.get("LLAMA_SERVER", "").split(os.pathsep) if each]
    add("--llama-server", servers, "llama.cpp's, ik_llama.cpp's or both (default: that on PATH)")
    add("--peer", [], "other servers of OpenAI's API that have the model", metavar="NAME=URL")
    add("--work-dir", Path("build/peers"), "for logs and results")
    add("--output", help="the JSON file; the plot goes beside it, as .png", type=Path)
    add("--quick-count", 12, "prompts for the sections with no peer, and for plain")
    add("--search-count", 6, "short prompts that llama-server's draft setting is chosen on")
    add("--search-tokens", 48, "of an answer to one of those")
    add("--memory-count", 6, "prompts for the peak memory")
    add("--transformers-count", 2, "prompts for assisted generation")
    add("--chunks", 4, "of 512 tokens, for perplexity")
    add("--repeats", 2, "of prefill, batch and streams")
    add("--batch", 16, "streams of the section batch")
    add("--context", 7100, "tokens of the section context")
    add("--context-flash", list(tuning.FLASH), "llama-server's -fa there", choices=tuning.FLASH)
    add("--max-tokens", 96, "of an answer")
    add("--threads", host.cores(), "for every engine")


def plan(options):
    """The sections to run. Completes the options, and refuses what would fail minutes later."""
    gguf = is_gguf(options.model[0])
    draft = options.draft_model or ("none" if gguf else SMALL_MODEL)
    options.draft_model = None if draft == "none" else draft
    for model in filter(None, (*options.model, options.draft_model)):
        if is_gguf(model) != gguf:
            raise DraftmeshError("give GGUF files for all models and the draft model, or for none")
        if gguf:
            locate(model, None)
    impossible = dict.fromkeys(_NEED_GGUF, f"a GGUF file; {_GIVE_GGUF}")
    if gguf:
        impossible = dict.fromkeys(_NEED_SAFETENSORS, "a safetensors checkpoint as --model")
    elif not options.draft_model:
        impossible["transformers"] = "a --draft-model"
    if options.peer:
        impossible.pop("batch", None)
    if any("=" not in peer for peer in options.peer):
        raise DraftmeshError("give each --peer as NAME=URL")
    # `greedy` holds all that `plain` measures.
    wanted = options.only or SECTIONS.keys() - impossible.keys() - {"plain"}
    sections = [name for name in SECTIONS if name in wanted]
    for name in sections:
        if name in impossible:
            raise DraftmeshError(f"the section {name} needs {impossible[name]}")
    given, options.llama_server = options.llama_server, []
    if _USE_PEER.intersection(sections):
        if gguf:
            options.llama_server = [
                _find_server(each, "perplexity" in sections and not n)
                for n, each in enumerate(given or [None])
            ]
        elif given:
            raise DraftmeshError(f"llama-server needs a GGUF file; {_GIVE_GGUF}")
        else:
            say(f"to compare with llama-server too, {_GIVE_GGUF}")
    return sections


def _find_server(given, with_perplexity):
    if not (found := shutil.which(Path(given or "llama-server").expanduser())):
        missing = f"{given} is not a program" if given else "there is no llama-server on PATH"
        raise DraftmeshError(f"{missing}; give LLAMA_SERVER=PATH/llama-server")
    program = Path(found).resolve()
    if with_perplexity and not shutil.which(beside := program.with_name("llama-perplexity")):
        raise DraftmeshError(f"there is no {beside}; build it, or choose sections with --only")
    return program


def run(options):
    sections = plan(options)
    output = options.output or options.work_dir / time.strftime("results-%Y%m%d-%H%M%S.json")
    for folder in (options.work_dir, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    require_plottable(picture := output.with_suffix(".png"))
    about = machine() | {"arguments": {name: str(value) for name, value in vars(options).items()}}
    results = {}
    for model in options.model:
        print(f"\n## {model}", flush=True)
        found = results[model] = {}
        with ExitStack() as stack:
            rig = Rig(model, options, stack)
            for name in sections:
                for tables in SECTIONS[name](rig):
                    found[name] = tables
                    save(output, about, results)
                for table in found[name]:
                    show(table.title, table.rows)
                say(f"{name} is in {output}")
        draw(picture, results)
