"""The peak memory of a mesh with drafters, while it answers some prompts."""

import argparse
import threading
from pathlib import Path

import psutil

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime.options import ServeOptions
from draftmesh.tools.bench.measure import measure
from draftmesh.tools.bench.prompts import read_prompts
from draftmesh.tools.launcher import LocalMesh

DTYPE = "bfloat16"


class PeakMemory(threading.Thread):
    """Peak resident bytes of the services, with shared pages split among those that map them."""

    def __init__(self):
        super().__init__(daemon=True)
        self.total, self.stopped = 0, threading.Event()

    def run(self):
        while not self.stopped.wait(1):
            try:
                services = [p for p in psutil.Process().children() if "draftmesh" in p.cmdline()]
                processes = [psutil.Process(), *services]
                self.total = max(self.total, sum(p.memory_full_info().pss for p in processes))
            except psutil.NoSuchProcess:
                continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--count", type=int, default=6)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    drafters = ("ngram", f"model:{arguments.draft_model}")
    options = ServeOptions(
        model=arguments.model, drafter=drafters, dtype=DTYPE, port=0, http_port=0
    )
    memory = PeakMemory()
    memory.start()
    with LocalMesh(options) as mesh, mesh.client() as client:
        for prompt in read_prompts(arguments.prompts)[: arguments.count]:
            measure(client, prompt.messages, temperature=0, max_tokens=96)
        run_dir = Path(mesh.addresses["kvcache"].removeprefix("unix:")).parent
        cache = sum(path.stat().st_blocks * 512 for path in run_dir.rglob("*"))
        memory.stopped.set()
    names = (arguments.model, arguments.draft_model)
    weights = sum(Checkpoint(name).config.weight_bytes(DTYPE) for name in names)
    print(
        f"{memory.total / 1e9:.2f} GB at its peak, for {weights / 1e9:.2f} GB of weights in "
        f"{DTYPE} and {cache / 1e9:.2f} GB of used cache"
    )


if __name__ == "__main__":
    main()
