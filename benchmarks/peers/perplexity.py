"""Our perplexity beside llama-perplexity's, on the same file, tokens and positions."""

import itertools
import math
import re
import statistics
import subprocess

from benchmarks.peers.llama_server import Choice
from benchmarks.peers.results import Table
from benchmarks.shared.servers import failure
from draftmesh.client import join

CHUNK = 512
_MAX_TOKEN_CHARACTERS = 10  # on average, in any text


def chunks_of(tokens, start, count):
    """llama-perplexity's. A start token, if the model has one, replaces each chunk's first."""
    return [start + tokens[at + len(start) : at + CHUNK] for at in range(0, count * CHUNK, CHUNK)]


def _text(rig, tokens):
    text, prompts = "", itertools.cycle(rig.conversations)
    while len(text) < tokens * _MAX_TOKEN_CHARACTERS:
        text += f"{next(prompts).to_send(chat=False)}\n\n"
    return text.strip()  # llama-perplexity drops a last newline


def _theirs(llama, text, count):
    path, log = llama.work_dir / "perplexity.txt", llama.work_dir / "llama-perplexity.log"
    path.write_bytes(text.encode())
    command = [llama.program.with_name("llama-perplexity"), "--model", llama.model, "--file", path]
    command += ["--ctx-size", CHUNK, "--batch-size", CHUNK, "--chunks", count]
    command += ["--threads", llama.threads, "--n-gpu-layers", 0]
    with log.open("w") as output:
        subprocess.run(list(map(str, command)), stdout=output, stderr=output, check=False)
    if not (found := re.search(rb"Final estimate: PPL = ([\d.]+)", log.read_bytes())):
        raise failure(command[0], log)
    return float(found[1])


def perplexity(rig):
    count, llama = rig.options.chunks, next(iter(rig.llamas.values()))
    text = _text(rig, CHUNK * max(2, count))  # it refuses a text of less than two chunks
    with llama.serve(Choice("plain", "on"), CHUNK, mapped=True) as peer:
        tokens, start = peer.tokenize(text), peer.tokenize("")
    theirs, logprobs = _theirs(llama, text, count), []
    for chunk in chunks_of(tokens, start, count):
        answer = rig.mesh.client.generate(chunk, max_tokens=1, prompt_logprobs=0, draft_tokens=0)
        # Entry n is position n's prediction of the next token. It scores the second half's.
        logprobs += [entry.logprob for entry in join(answer).prompt_logprobs[CHUNK // 2 :]]
    ours = math.exp(-statistics.fmean(logprobs))
    row = {
        "tokens scored": len(logprobs),
        "ours": f"{ours:.4f}",
        "llama-perplexity": f"{theirs:.4f}",
        "our tokenizer agrees": "yes" if rig.mesh.client.tokenize(text) == tokens else "NO",
    }
    yield [Table("Perplexity", [row])]
