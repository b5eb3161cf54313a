"""Times a family at a published model's size, with generated weights, beside llama-server."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import generated_gguf

from draftmesh.config.options import ServeOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.loading import LoadedModel, settings_for
from draftmesh.runtime import host
from draftmesh.tools.bench.measure import measure
from draftmesh_kernels import Span

sys.path.append(str(Path(__file__).with_name("peers")))
import ours
from llama_server import Choice, LlamaCpp
from turns import rate, take_turns

MODELS = {"Qwen3.5-2B": generated_gguf.qwen3_5, "Gemma-3-1B": generated_gguf.gemma3}
BLOCK, VERIFIED, CHAT_TOKENS = 16, 6, 4000


def random_tokens(count, seed):
    return random.Random(seed).choices(range(300, 2000), k=count)


def serve(path, arguments):
    flags = ["--device=cpu", "--drafter=none", f"--threads={arguments.threads}"]
    flags += ["--max-model-len=8192", "--kv-cache-memory-bytes=1GiB"]
    return ours.serve([path, *flags], path.with_name("draftmesh.log"))


def peers(path, arguments):
    """Each turn has a new prompt. llama-server runs with and without flash attention."""
    llama = LlamaCpp(arguments.llama_server, str(path), None, arguments.threads, path.parent)
    prompts = [random_tokens(arguments.prompt_tokens, seed) for seed in range(arguments.turns)]
    with ExitStack() as stack:
        servers = {ours.PLAIN: stack.enter_context(serve(path, arguments))}
        servers[ours.PLAIN].warm_up()
        for choice in (Choice("plain", "on"), Choice("plain", "off")):
            length = arguments.prompt_tokens + arguments.max_tokens
            servers[str(choice)] = stack.enter_context(llama.serve(choice, length))
        engines = [{n: partial(server.complete, ignore_eos=True)} for n, server in servers.items()]
        *_, runs = take_turns(engines, prompts, arguments.max_tokens)

    def prefill(its):
        return arguments.prompt_tokens / statistics.mean(run.first_seconds for run in its)

    for name, speed in (("Plain decoding", rate), ("Prefill", prefill)):
        own, *others = map(speed, runs.values())
        best = max(others)
        print(f"{name}: {own:.1f} tokens/s, and llama-server {best:.1f}: {own / best:.2f} times")


def verifying(path, arguments):
    """Passes with their logits and samples. A verifying one also commits all that it verified."""
    checkpoint, start = Checkpoint(str(path)), arguments.prompt_tokens
    options = ServeOptions(model=str(path), device="cpu", threads=arguments.threads)
    model = LoadedModel(checkpoint, settings_for(options, checkpoint)).model
    blocks = range((start + VERIFIED) // BLOCK + 1)
    cache = model.passes.private_cache(len(blocks), BLOCK)
    model.forward(random_tokens(start, 0), [Span(blocks, 0, start)], cache)

    def ms(rows):
        span = Span(blocks, start, start + rows, range(-1, rows - 2))
        started = time.perf_counter()
        logits = model.logits(model.forward(random_tokens(rows, rows), [span], cache))
        model.kernels.sample(logits, [0] * rows, [0] * rows)
        if cache.states:
            cache.states.commit([(0, range(1, rows))])
        return 1e3 * (time.perf_counter() - started)

    turns = [(ms(1), ms(VERIFIED)) for _ in range(8 * arguments.turns)]
    one, more = map(statistics.median, zip(*turns, strict=True))
    print(
        f"Verifying {VERIFIED} tokens: {more:.1f} ms, and plain {one:.1f}: {more / one:.2f} times"
    )


def second_turn(path, arguments):
    """A template may keep the first answer, or rewrite it and the last tokens before it."""
    with serve(path, arguments) as mesh:
        for length in (CHAT_TOKENS, CHAT_TOKENS + 2, CHAT_TOKENS + BLOCK - 1):
            first, question = random_tokens(length, length), random_tokens(40, 0)
            answer = mesh.complete(first, 50, ignore_eos=True).answer
            for name, old in (("kept", first + answer), ("rewritten", first[:-4])):
                usage = measure(mesh.client, old + question, max_tokens=1).usage
                again = len(old) - usage.cached_tokens
                print(f"After {length} tokens and an answer that is {name}: {again} computed again")


def main():
    sections = {each.__name__: each for each in (peers, verifying, second_turn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--type", choices=("Q4_K_M", "Q8_0"), default="Q4_K_M")
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--small", action="store_true", help="few narrow layers, for the counts")
    parser.add_argument("--llama-server", type=Path, default="llama-server")
    parser.add_argument("--threads", type=int, default=host.cores())
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    sizes = {"hidden": 256, "layers": 6, "vocabulary": 2048} if arguments.small else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{arguments.model}-{arguments.type}.gguf")
        generated_gguf.write(MODELS[arguments.model](**sizes), arguments.type, path)
        print(f"{path.name}: {path.stat().st_size / 1e9:.2f} GB")
        for name in arguments.sections:
            sections[name](path, arguments)


if __name__ == "__main__":
    main()
