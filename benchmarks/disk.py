"""Time to first token for a prompt, and for the same prompt after a restart with a disk tier."""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

from draftmesh import Client
from draftmesh.config.options import ServeOptions
from draftmesh.tools.launcher import LocalMesh


def ask(options, tokens):
    """Starts a mesh. Gives the seconds to the first token, the answer, and the cached tokens."""
    with LocalMesh(options) as mesh, Client(mesh.address) as client:
        numbers = ", ".join(map(str, random.Random(0).choices(range(100), k=tokens // 2)))
        prompt, sent = client.tokenize(numbers)[:tokens], time.perf_counter()
        stream = client.generate(prompt, temperature=0, max_tokens=16, logprobs=5)
        responses = [next(stream)]
        seconds = time.perf_counter() - sent
        responses += stream
    answer = [entry.SerializeToString() for each in responses for entry in each.logprobs]
    return seconds, answer, responses[-1].usage.cached_tokens


def forget_pages(files):
    """Takes the files out of the kernel's page cache, as a reboot would."""
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument(
        "--dir", help="a folder on the disk to measure (default: the temporary one)"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        options = ServeOptions(model=arguments.model, kv_disk_dir=folder, port=0, http_port=0)
        computed, expected, _ = ask(options, arguments.tokens)
        files = list(Path(folder).rglob("*.kv"))
        size = sum(file.stat().st_size for file in files)
        print(f"computed: first token after {computed:.2f} s; {size / 2**20:.0f} MiB saved")
        for source in ("page cache", "disk"):
            if source == "disk":
                forget_pages(files)
            seconds, answer, cached = ask(options, arguments.tokens)
            assert answer and answer == expected, "the tokens or their logprobs differ"
            print(
                f"restarted, {cached} tokens from the {source}: first token after {seconds:.2f} s, "
                f"{computed / seconds:.0f} times sooner"
            )
        forget_pages(files)
        started = time.perf_counter()
        for file in files:
            file.read_bytes()
        print(f"a plain read of the files from the disk: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
