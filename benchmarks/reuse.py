"""The time to a prompt's first token: computed, cached in memory, and on disk after a restart."""

import os
import random
import tempfile
import time
from pathlib import Path

import draftmesh
from benchmarks.shared.arguments import MODEL, SMALL_MODEL, positive
from benchmarks.shared.tables import show


def add_arguments(parser):
    parser.add_sections(SECTIONS)
    parser.add("--model", MODEL)
    parser.add("--draft-model", SMALL_MODEL, "for `memory`")
    parser.add("--tokens", help="default: 1000 for `memory`, and 4000 for `disk`", type=positive)
    parser.add("--dir", help="a folder on the disk to measure (default: the temporary one)")


def ask(client, tokens):
    """Gives the seconds to the first token, and the answer."""
    numbers = ", ".join(map(str, random.Random(0).choices(range(100), k=tokens // 2)))
    prompt, sent = client.tokenize(numbers)[:tokens], time.perf_counter()
    stream = client.generate(prompt, temperature=0, max_tokens=16, logprobs=5)
    first = next(stream)
    return time.perf_counter() - sent, draftmesh.join([first, *stream])


def memory(options):
    with draftmesh.serve(options.model, drafter=f"model:{options.draft_model}") as client:
        return {name: ask(client, options.tokens or 1000) for name in ("computed", "in memory")}


def disk(options):
    results = {}
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        for name in ("computed", "in the page cache", "on the disk"):
            if name == "on the disk":
                forget_pages(Path(folder).rglob("*.kv"))
            with draftmesh.serve(options.model, kv_disk_dir=folder) as client:
                results[name] = ask(client, options.tokens or 4000)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.kv"))
    print(f"The disk tier has {size / 2**20:.0f} MiB.")
    return results


def forget_pages(files):
    """Takes the files out of the kernel's page cache, as a reboot would."""
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


SECTIONS = {"memory": memory, "disk": disk}


def rows(results):
    computed, expected = results["computed"]
    for name, (seconds, answer) in results.items():
        assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
        yield {
            "the prompt's blocks": name,
            "cached tokens": answer.usage.cached_tokens,
            "first token, s": seconds,
            "times sooner": computed / seconds,
        }


def run(options):
    for name in options.only:
        show(f"Reuse from {name}", rows(SECTIONS[name](options)))
