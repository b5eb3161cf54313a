"""Times a family at a published model's size, with generated weights, beside llama-server."""

import random
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.peers.llama_server import Choice, LlamaCpp
from benchmarks.shared import generated_gguf
from benchmarks.shared.passes import BLOCK_SIZE, Passes
from benchmarks.shared.servers import DRAFTMESH, mesh_process
from benchmarks.shared.tables import show, show_figures
from benchmarks.shared.turns import alternating, first_seconds, median_seconds, rate
from draftmesh.runtime import host

MODELS = {
    "Qwen3.5-2B": generated_gguf.qwen3_5,
    "Gemma-3-1B": generated_gguf.gemma3,
    "Qwen3-30B-A3B-quarter": generated_gguf.qwen3_moe,
}
VERIFIED, CHAT_TOKENS = 6, 4000


def add_arguments(parser):
    parser.add_sections(SECTIONS)
    parser.add("--model", "Qwen3.5-2B", choices=MODELS)
    parser.add("--type", "Q4_K_M", choices=("Q4_K_M", "Q8_0"))
    parser.add_argument("--small", action="store_true", help="few narrow layers, for the counts")
    parser.add("--llama-server", "llama-server")
    parser.add("--threads", host.cores())
    parser.add("--prompt-tokens", 512)
    parser.add("--max-tokens", 48)
    parser.add("--turns", 3)


def random_tokens(count, seed):
    return random.Random(seed).choices(range(300, 2000), k=count)


def serve(path, options):
    flags = ["--device=cpu", "--drafter=none", f"--threads={options.threads}"]
    flags += ["--max-model-len=8192", "--kv-cache-memory-bytes=1GiB"]
    return mesh_process([*DRAFTMESH, "serve", path, *flags], path.with_name("draftmesh.log"))


def peers(path, options):
    """Each turn has a new prompt. llama-server runs with and without -fa, and repacking."""
    llama = LlamaCpp(options.llama_server, str(path), None, options.threads, path.parent)
    length = options.prompt_tokens
    with ExitStack() as stack:
        servers = {"ours": stack.enter_context(serve(path, options))}
        servers["ours"].warm_up()
        for each in product(("on", "off"), (True, False)):
            choice = Choice("plain", *each)
            servers[choice] = stack.enter_context(llama.serve(choice, length + options.max_tokens))
        settings = {name: partial(each.complete, ignore_eos=True) for name, each in servers.items()}
        prompts = [random_tokens(length, seed) for seed in range(options.turns)]
        runs = alternating(settings, prompts, options.max_tokens)
    rows = (
        {"server": name, "plain decoding": rate(its), "prefill": length / first_seconds(its)}
        for name, its in runs.items()
    )
    show("Tokens/s", rows)


def verifying(path, options):
    passes = Passes(path, options.prompt_tokens, threads=options.threads)
    passes.prefill(random_tokens(options.prompt_tokens, 0))
    ways = {rows: partial(passes.verify, random_tokens(rows, rows)) for rows in (1, VERIFIED)}
    one, more = median_seconds(ways, 8 * options.turns).values()
    figures = {"verifying, ms": 1e3 * more, "plain, ms": 1e3 * one, "times": more / one}
    show_figures(f"A pass that verifies {VERIFIED} tokens, and commits them", figures)


def second_turn(path, options):
    """A template may keep the first answer, or rewrite it and the last tokens before it."""
    rows = []
    with serve(path, options) as mesh:
        for length in (CHAT_TOKENS, CHAT_TOKENS + 2, CHAT_TOKENS + BLOCK_SIZE - 1):
            first, question = random_tokens(length, length), random_tokens(40, 0)
            answer = mesh.complete(first, 50, ignore_eos=True).answer
            rows.append(row := {"first turn": length})
            for name, old in (("answer kept", first + answer), ("rewritten", first[:-4])):
                usage = mesh.client.complete(old + question, max_tokens=1).usage
                row[name] = len(old) - usage.cached_tokens
    show("Tokens that a second turn computes again", rows)


SECTIONS = {each.__name__: each for each in (peers, verifying, second_turn)}


def run(options):
    sizes = {"hidden": 256, "layers": 6, "vocabulary": 2048} if options.small else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{options.model}-{options.type}.gguf")
        generated_gguf.write(MODELS[options.model](**sizes), options.type, path)
        print(f"{path.name}: {path.stat().st_size / 1e9:.2f} GB")
        for name in options.only:
            SECTIONS[name](path, options)
