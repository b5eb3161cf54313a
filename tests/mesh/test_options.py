"""Seeded property tests: every option gives plain decoding's answer, with every drafter."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftmesh import join
from draftmesh.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from support.checkpoints import END, VOCAB_SIZE
from support.meshes import start_mesh
from support.statistics import p_value

SAMPLED = {"temperature": 1, "seed": 5, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"enum": ["red", "green"]}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}
REGEX = "[a-f]{3,9}(, é[0-9]+){1,3}"
FORMATS = [
    {"json_object": True},
    {"json_schema": SCHEMA},
    {"regex": REGEX},
    {"choice": ["the one", "the other"]},
]


def random_request(rng):
    def tokens(count):
        return rng.sample(range(3, VOCAB_SIZE), count)

    choices = {
        "top_k": rng.choice([1, 5, 50]),
        "top_p": rng.uniform(0.2, 1),
        "min_p": rng.uniform(0, 0.3),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-0.5, 2),
        "repetition_penalty": rng.uniform(0.7, 1.6),
        "logit_bias": {token: rng.choice([-100, 2, 4]) for token in [END, *tokens(20)]},
        "min_tokens": rng.randrange(10),
        "ignore_eos": True,
        "stop_token_ids": tokens(12),
        "stop": rng.sample(["e ", "th", "k", "\ufffd\ufffd\ufffd", "s", "nev"], 2),
        "logprobs": rng.randrange(4),
        "prompt_logprobs": rng.randrange(3),
        "n": rng.randint(2, 3),
        "structured_output": rng.choice(FORMATS),
    }
    choices["bad_words"] = rng.sample(["e", "the", "in one", "k", "pass", "t"], 3)
    choices["allowed_token_ids"] = [*tokens(6), *range(258, 300)]
    choices["priority"] = rng.randint(-1, 1)
    options = {name: value for name, value in choices.items() if rng.random() < 0.3}
    if "structured_output" in options:
        options.pop("allowed_token_ids", None)
    options |= {"temperature": rng.choice([0, 0.4, 1]), "seed": rng.getrandbits(40)}
    return (tokens(8) * 9)[: rng.randint(1, 70)], options | {"max_tokens": rng.randint(10, 45)}


REQUESTS = [random_request(random.Random(seed)) for seed in range(120)]


def ask_all(mesh, requests, streams):
    with ThreadPoolExecutor(streams) as threads:
        return list(threads.map(lambda request: mesh.ask_n(request[0], **request[1]), requests))


@pytest.fixture(scope="module")
def expected(target):
    with start_mesh(target, "--drafter=none") as mesh:
        return ask_all(mesh, REQUESTS, streams=1)


@pytest.mark.parametrize(
    ("flags", "sources"),
    [
        (
            "--drafter=self --drafter=suffix --drafter=recycle --max-num-batched-tokens=24",
            {"self", "suffix", "prediction"},
        ),
        ("--drafter=recycle", {"recycle", "prediction"}),
        (
            "--drafter=model:{draft} --drafter=ngram --kv-cache-memory-bytes=128KiB",
            {"model", "ngram", "prediction"},
        ),
    ],
)
def test_speculation_in_a_mixed_batch_changes_nothing(target, draft, expected, flags, sources):
    rng, requests = random.Random(0), []
    for (prompt, options), answers in zip(REQUESTS, expected, strict=True):
        text = answers[0].text
        speculation = {
            "draft_tokens": rng.choice([None, 0, 1, 3, 8, 8]),
            "prediction": rng.choice(["", "", text, text[:9] + "edit" + text[12:]]),
        }
        requests.append((prompt, options | speculation))
    with start_mesh(target, "--draft-timeout=none", *flags.format(draft=draft).split()) as mesh:
        actual = ask_all(mesh, requests, streams=7)
    assert actual == expected
    found = {source for answers in actual for source in answers[0].speculation.accepted_by_source}
    if "self" in sources:  # it guesses nearly all that recycle does, and gets the credit
        found.discard("recycle")
    assert found == sources


def test_the_target_as_its_own_drafter_is_accepted_under_every_option(mesh, expected):
    actual = ask_all(mesh, REQUESTS, streams=5)
    assert actual == expected
    for (_, options), (answer, *_) in zip(REQUESTS, actual, strict=True):
        if "stop" not in options:  # the workers know nothing of text, and draft past a stop string
            assert answer.speculation.accepted == answer.speculation.drafted


def test_the_options_do_what_they_say(expected):
    checked = set()
    for (prompt, options), answers in zip(REQUESTS, expected, strict=True):
        assert len(answers) == options.get("n", 1)
        assert answers[0].completion_tokens == sum(len(answer.token_ids) for answer in answers)
        output = options.get("structured_output")
        for answer in answers:
            assert len(answer.prompt_logprobs) == (len(prompt) - 1) * ("prompt_logprobs" in options)
            assert len(answer.logprobs) == len(answer.token_ids) * ("logprobs" in options)
            if not output:
                assert len(answer.token_ids) > options.get("min_tokens", 0)
                assert all(options.get("logit_bias", {}).get(t) != -100 for t in answer.token_ids)
            elif answer.token_ids[-1] == END:
                checked |= output.keys()
                if "json_schema" in output:
                    jsonschema.validate(json.loads(answer.text), SCHEMA)
                elif "json_object" in output:
                    assert isinstance(json.loads(answer.text), dict)
                else:
                    assert re.fullmatch(
                        output.get("regex") or "|".join(output["choice"]), answer.text
                    )
    assert checked >= {"json_schema", "regex", "choice"}


def test_a_stop_string_or_min_tokens_falls_at_any_offset_of_an_accepted_run(mesh):
    letters = {
        "structured_output": {"regex": "[a-z]{200}"},
        "max_tokens": 30,
        "logprobs": 1,
        **SAMPLED,
    }
    whole = mesh.ask("Hello", **letters)
    for start in range(20):
        stop = whole.text[start : start + 4]
        stopped = mesh.ask("Hello", stop=stop, **letters)
        assert stopped == mesh.ask("Hello", stop=stop, draft_tokens=0, **letters)
        assert stopped.text == whole.text[: whole.text.index(stop)]
        assert stopped.finish_reason == FINISH_REASON_STOP
        assert stop in mesh.client.detokenize(stopped.token_ids)
        assert stop not in mesh.client.detokenize(stopped.token_ids[:-1])
    for count in range(12):
        eager = mesh.ask("Hello", min_tokens=count, logit_bias={END: 100}, seed=1)
        assert eager.token_ids.index(END) == count == eager.completion_tokens - 1


def test_logprobs_are_the_raw_distributions_of_transformers(mesh, target):
    prompt = random.Random(0).sample(range(VOCAB_SIZE), 120)
    options = {"logprobs": 3, "prompt_logprobs": 3, "top_k": 9, "repetition_penalty": 2}
    answer = join(mesh.client.generate(prompt, max_tokens=9, **options, **SAMPLED))
    tokens = torch.tensor([*prompt, *answer.token_ids])
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        rows = oracle(tokens[None, :-1]).logits[0].log_softmax(1)
    entries = [*answer.prompt_logprobs, *answer.logprobs]
    for entry, row, token in zip(entries, rows, tokens[1:], strict=True):
        # The mesh keeps keys and values in bfloat16.
        assert entry.logprob == pytest.approx(float(row[token]), abs=0.1)
        assert list(entry.top_logprobs) == pytest.approx(row.topk(3).values.tolist(), abs=0.1)
        assert (entry.rank <= 3) == (token in entry.top_token_ids)


def test_a_prompt_can_be_scored_without_an_answer(mesh):
    for length in (1, 256):
        answer = mesh.ask([7] * length, max_tokens=0, prompt_logprobs=0)
        assert (answer.token_ids, answer.finish_reason) == ([], FINISH_REASON_LENGTH)
        assert len(answer.prompt_logprobs) == length - 1


def test_speculated_tokens_follow_the_processed_distribution(mesh):
    """The first token comes from the prompt's pass, and the second is an accepted draft."""
    options = {"temperature": 0.7, "top_k": 3, "max_tokens": 3, "logprobs": 3, "ignore_eos": True}
    counts, probabilities = torch.zeros(3, 3), torch.zeros(3, 3)
    for seed in range(10):
        responses = list(mesh.client.generate("Hello", n=128, seed=seed, **options))
        assert responses[-1].usage.speculation.accepted == 128
        for index in range(128):
            first, second, _ = join(r for r in responses if r.index == index).logprobs
            ours, following = (
                (torch.tensor(e.top_logprobs) / 0.7).softmax(0) for e in (first, second)
            )
            counts[first.rank - 1, second.rank - 1] += 1
            probabilities[first.rank - 1] = ours[first.rank - 1] * following
    assert p_value(counts, probabilities) > 0.001
