"""How long requests wait for new weights: in a pause, and in a restart."""

import secrets
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from benchmarks.shared.arguments import MODEL
from benchmarks.shared.servers import DRAFTMESH, mesh_process, untimed
from benchmarks.shared.tables import show
from draftmesh.model.checkpoint import Checkpoint

PROMPT = list(range(100, 108))


def add_arguments(parser):
    parser.add("--model", MODEL, "in one safetensors file")
    parser.add("--next", help="its next version (default: a changed copy)", type=Path)
    parser.add("--rounds", 3)
    parser.add("--settle", 20.0, "seconds before each update, for drafters to load")


def write_next(first, folder):
    """The model with one tensor changed. A verifier reads and packs all of them either way."""
    folder.mkdir()
    for file in first.iterdir():
        if file.suffix != ".safetensors":
            (folder / file.name).symlink_to(file)
    tensors = load_file(first / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 1.5
    save_file(tensors, folder / "model.safetensors")
    return folder


def first_token(mesh):
    [answer] = mesh.client.complete(PROMPT, max_tokens=1, temperature=0, logprobs=0).answers
    return answer.system_fingerprint, answer.token_ids, answer.logprobs


def private_bytes():
    """With the memory that is kept ready for the next weights."""
    children = psutil.Process().children(recursive=True)
    return sum(info.rss - info.shared for info in map(psutil.Process.memory_info, children))


def one_round(options, start, then, log):
    """Starts on one folder, and changes to the other."""
    key, started = secrets.token_hex(16), time.perf_counter()
    with mesh_process([*DRAFTMESH, "serve", start, "--admin-key", key], log) as mesh:
        fresh = first_token(mesh)
        restart = time.perf_counter() - started
        time.sleep(options.settle)
        before, started = private_bytes(), time.perf_counter()
        for route in ("pause", "update_weights", "resume"):
            request = {"json": {"weight_dir": str(then)}, "headers": {"x-api-key": key}}
            untimed.post(f"{mesh.url}/{route}", **request).raise_for_status()
        updated = first_token(mesh)
        pause = time.perf_counter() - started
        time.sleep(options.settle)
        row = {"restart, s": restart, "pause, s": pause, "pause / restart": pause / restart}
        return row | {"GB before": before / 1e9, "GB after": private_bytes() / 1e9}, fresh, updated


def run(options):
    with tempfile.TemporaryDirectory() as temporary:
        (first := Checkpoint(options.model)).download()
        new = options.next or write_next(first.location, Path(temporary, "new"))
        folders, log = [first.location, new.absolute()], Path(temporary, "serve.log")
        rows, fresh, updated = [], {}, {}
        for _ in range(options.rounds):
            start, then = folders
            row, fresh[start], updated[then] = one_round(options, start, then, log)
            rows.append(row)
            folders.reverse()
    assert all(fresh[folder] == updated[folder] for folder in fresh.keys() & updated.keys())
    show("From the command, or from /pause, to the first token", rows)
    print(f"Median: {statistics.median(row['pause / restart'] for row in rows):.2f}")
