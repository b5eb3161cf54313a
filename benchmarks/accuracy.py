"""Scores GSM8K with each drafter, on one verifier and disaggregated, and fails if an answer
differs from plain decoding's. A generated answer shows faults that multiple choice misses."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

from tqdm import tqdm

import draftmesh
from benchmarks.shared.arguments import MODEL, SMALL_MODEL
from benchmarks.shared.tables import show
from draftmesh.runtime.textfile import read_text


def add_arguments(parser):
    parser.add_argument("problems", type=Path, help="JSON Lines with `question` and `answer`")
    parser.add("--count", 50)
    parser.add("--max-tokens", 256)
    parser.add("--model", MODEL)
    parser.add("--draft-model", SMALL_MODEL)
    parser.add("--draft-tokens", 2)
    parser.add("--draft-branches", 1)
    parser.add("--head", help="KIND:DIR, in place of the other drafters", action="append")


def last_number(text):
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def answer_all(options, problems, **flags):
    """A fixed budget, no deadline and a low threshold: every answer is drafted and handed off."""
    flags |= {"draft_tokens": options.draft_tokens, "draft_branches": options.draft_branches}
    flags |= {"draft_timeout": "none", "min_prefill_tokens": 1}
    with draftmesh.serve(options.model, **flags) as client, ThreadPoolExecutor(24) as pool:

        def answer(problem):
            chat = [{"role": "user", "content": problem["question"]}]
            # With a salt each, no prompt is mostly cached for the template's sake.
            request = {"max_tokens": options.max_tokens, "cache_salt": problem["question"]}
            return draftmesh.join(client.generate(chat, temperature=0, logprobs=0, **request))

        return list(
            tqdm(pool.map(answer, problems), total=len(problems), leave=False, disable=None)
        )


def rows(options, problems):
    drafters = {"n-gram": "ngram", "draft model": f"model:{options.draft_model}"}
    if options.head:
        drafters = {spec.partition(":")[0]: spec for spec in options.head}
    expected, plain = [last_number(problem["answer"]) for problem in problems], None
    for drafter, spec in ({"plain": "none"} | drafters).items():
        for prefill, name in enumerate([drafter, f"{drafter}, disaggregated"]):
            answers = answer_all(options, problems, drafter=spec, prefill=prefill)
            plain, usages = plain or answers, [answer.usage for answer in answers]
            right = sum(last_number(a.text) == b for a, b in zip(answers, expected, strict=True))
            decoded = sum(usage.completion_tokens - 1 for usage in usages)
            steps = sum(usage.speculation.steps - 1 for usage in usages)
            yield {
                "setting": name,
                "right": f"{right} of {len(problems)}",
                "differ from plain": sum(
                    (a.token_ids, a.logprobs) != (b.token_ids, b.logprobs)
                    for a, b in zip(answers, plain, strict=True)
                ),
                "tokens a step": f"{decoded / steps:.3f}",
                "hand-offs": sum(usage.handoffs.outcomes["done"] for usage in usages),
                "blocks moved": sum(sum(usage.handoffs.moved_blocks.values()) for usage in usages),
            }


def run(options):
    lines = filter(str.strip, read_text(options.problems).split("\n"))
    problems = [json.loads(line) for line in lines][: options.count]
    if any(row["differ from plain"] for row in show("GSM8K", rows(options, problems))):
        sys.exit("some answers differ from plain decoding's")
