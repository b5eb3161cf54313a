"""Time to first token for a prompt, and for the same prompt again, with a draft model on."""

import argparse
import random

from draftmesh import Client
from draftmesh.config.options import ServeOptions
from draftmesh.tools.bench.measure import measure, summarize
from draftmesh.tools.launcher import LocalMesh


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1000)
    arguments = parser.parse_args()
    drafter = (f"model:{arguments.draft_model}",)
    options = ServeOptions(model=arguments.model, drafter=drafter, port=0, http_port=0)
    with LocalMesh(options) as mesh, Client(mesh.address) as client:
        numbers = ", ".join(map(str, random.Random(0).choices(range(100), k=arguments.tokens)))
        prompt = client.tokenize(numbers)[: arguments.tokens]
        cold, cached = (measure(client, prompt, temperature=0, max_tokens=16) for _ in range(2))
    assert cold.token_ids == cached.token_ids
    for run in (cold, cached):
        print(
            f"{run.usage.cached_tokens:5} tokens cached: first token after "
            f"{run.first - run.sent:.3f} s, {summarize([run])['tokens_per_step']:.2f} tokens a step"
        )
    print(f"{(cold.first - cold.sent) / (cached.first - cached.sent):.0f} times sooner")


if __name__ == "__main__":
    main()
