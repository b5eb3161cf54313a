"""Scores GSM8K with each drafter, on one verifier and disaggregated, and counts the answers that
differ from plain decoding's. A generated answer shows faults that multiple choice misses.

    python benchmarks/accuracy.py GSM8K_TEST.jsonl
"""

import argparse
import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

from tqdm import tqdm

from draftmesh import Client, join
from draftmesh.config.options import ServeOptions
from draftmesh.runtime.textfile import read_text
from draftmesh.tools.launcher import LocalMesh


def last_number(text):
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def answer_all(arguments, problems, name, **settings):
    """A fixed budget, no deadline and a low threshold: every answer is drafted and handed off."""
    options = ServeOptions(
        model=arguments.model,
        port=0,
        http_port=0,
        draft_tokens=arguments.draft_tokens,
        draft_branches=arguments.draft_branches,
        draft_timeout="none",
        min_prefill_tokens=1,
        **settings,
    )
    with LocalMesh(options) as mesh, Client(mesh.address) as client, ThreadPoolExecutor(24) as pool:

        def answer(problem):
            chat = [{"role": "user", "content": problem["question"]}]
            # With a salt each, no prompt is mostly cached for the template's sake.
            request = {"max_tokens": arguments.max_tokens, "cache_salt": problem["question"]}
            return join(client.generate(chat, temperature=0, logprobs=0, **request))

        return list(
            tqdm(pool.map(answer, problems), name, len(problems), leave=False, disable=None)
        )


def row(name, problems, answers, plain):
    right = sum(
        last_number(answer.text) == last_number(problem["answer"])
        for problem, answer in zip(problems, answers, strict=True)
    )
    differ = sum(
        (a.token_ids, a.logprobs) != (b.token_ids, b.logprobs)
        for a, b in zip(answers, plain, strict=True)
    )
    usages = [answer.usage for answer in answers]
    decoded = sum(usage.completion_tokens - 1 for usage in usages)
    steps = sum(usage.speculation.steps - 1 for usage in usages)
    handoffs = sum((Counter(dict(usage.handoffs.outcomes)) for usage in usages), Counter())
    moved = sum(sum(usage.handoffs.moved_blocks.values()) for usage in usages)
    cells = [name, f"{right} of {len(problems)}", differ, f"{decoded / steps:.3f}"]
    print("|", " | ".join(map(str, [*cells, handoffs["done"], moved])), "|", flush=True)
    return differ


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-tokens", type=int, default=2)
    parser.add_argument("--draft-branches", type=int, default=1)
    parser.add_argument("--head", action="append", help="KIND:DIR, in place of the other drafters")
    arguments = parser.parse_args()
    lines = filter(str.strip, read_text(arguments.problems).split("\n"))
    problems = [json.loads(line) for line in lines][: arguments.count]
    drafters = {"plain": "none", "n-gram": "ngram", "draft model": f"model:{arguments.draft_model}"}
    if arguments.head:
        drafters = {"plain": "none"} | {spec.partition(":")[0]: spec for spec in arguments.head}

    print("| Setting | Right | Differ from plain | Tokens a step | Hand-offs | Blocks moved |")
    print("| --- " * 6 + "|", flush=True)
    plain, differ = None, 0
    for drafter, spec in drafters.items():
        for prefill, name in enumerate([drafter, f"{drafter}, disaggregated"]):
            answers = answer_all(arguments, problems, name, drafter=(spec,), prefill=prefill)
            plain = plain or answers
            differ += row(name, problems, answers, plain)
    sys.exit(bool(differ))


if __name__ == "__main__":
    main()
