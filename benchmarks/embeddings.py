"""Embedding and reranking a batch of texts of mixed lengths, beside sentence-transformers.

The mesh is asked over HTTP. The peer is called in this process, with its best batch size.
`make bench-embeddings` installs it."""

import json
import random
import statistics
import time
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import openai
import torch

import draftmesh
from benchmarks import ROOT
from benchmarks.shared.tables import show
from draftmesh.runtime import host

QUERY = "How does a verifier decide which of the drafted tokens to keep?"


def add_arguments(parser):
    parser.add("--model", "sentence-transformers/all-MiniLM-L6-v2")
    parser.add("--reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add("--text", None, "its paragraphs are the texts (default: the manual's)", type=Path)
    parser.add("--texts", [32, 128], "in a batch")
    parser.add("--batch-sizes", [2, 4, 8, 16, 32], "to try for the peer")
    parser.add("--turns", 5)
    parser.add_sections(("embed", "rerank"))


def paragraphs(options):
    files = [options.text] if options.text else sorted((ROOT / "docs").glob("*.md"))
    return [each for file in files for each in file.read_text().split("\n\n") if each.strip()]


def timed(call):
    time.sleep(0.05)  # for the other side's threads to stop spinning
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, np.array(result)


def rows(ours, theirs, options):
    for count in options.texts:
        texts = random.Random(count).sample(paragraphs(options), count)
        ours(texts[:8]), theirs(texts[:8], 8)
        best = min(options.batch_sizes, key=lambda size: timed(partial(theirs, texts, size))[0])
        turns = [
            (timed(partial(ours, texts)), timed(partial(theirs, texts, best)))
            for _ in range(options.turns)
        ]
        (_, found), (_, expected) = turns[0]
        ratios = [peer[0] / own[0] for own, peer in turns]
        yield {
            "texts": count,
            "draftmesh, texts/s": count / statistics.median(own[0] for own, _ in turns),
            "the peer": count / statistics.median(peer[0] for _, peer in turns),
            "its batch size": best,
            "the median turn": statistics.median(ratios),
            "the turns' range": f"{min(ratios):.2f} to {max(ratios):.2f}",
            "largest difference": f"{abs(found - expected).max():.1e}",
        }


def embedders(client, options):
    from sentence_transformers import SentenceTransformer

    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused").embeddings
    peer = SentenceTransformer(options.model, device="cpu")
    return (
        lambda texts: [e.embedding for e in api.create(model=options.model, input=texts).data],
        lambda texts, size: peer.encode(texts, batch_size=size),
    )


def rerankers(client, options):
    from sentence_transformers import CrossEncoder

    def ours(texts):
        body = json.dumps({"queries": QUERY, "documents": texts}).encode()
        with urllib.request.urlopen(f"{client.url}/score", body) as reply:
            return [each["score"] for each in json.load(reply)["data"]]

    peer = CrossEncoder(options.reranker, device="cpu")
    return ours, lambda texts, size: peer.predict([(QUERY, t) for t in texts], batch_size=size)


def run(options):
    torch.set_num_threads(host.cores())
    sections = {"embed": (options.model, embedders), "rerank": (options.reranker, rerankers)}
    for model, sides in map(sections.get, options.only):
        with draftmesh.serve(model) as client:
            show(model, rows(*sides(client, options), options))
