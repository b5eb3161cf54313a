"""Through real processes: nothing that changes the speed changes a token or a logit."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from support.checkpoints import VOCAB_SIZE
from support.meshes import TRANSPORTS, start_mesh

ALL_LOGITS = ["--logprobs-mode=raw_logits", "--max-logprobs=-1"]
FIXED_CHAIN = ["--draft-tokens=4", "--draft-timeout=none"]


def make_requests():
    rng = random.Random(0)
    requests = []
    for index, length in enumerate([1, 2, 15, 16, 17, 31, 32, 33, 60, 100, 140, 250]):
        phrase = [rng.randrange(3, VOCAB_SIZE) for _ in range(rng.choice([5, 40, 250]))]
        settings = {
            "max_tokens": min(256 - length, rng.randrange(30, 70)),  # the last ends the context
            "temperature": [0, 0.5, 1][index % 3],
            "seed": index,
            "logprobs": VOCAB_SIZE,
        }
        requests.append(((phrase * length)[:length], settings))
    return requests


REQUESTS = make_requests()


def alone(mesh):
    return [mesh.ask(prompt, **settings) for prompt, settings in REQUESTS]


def batched(mesh, **more):
    with ThreadPoolExecutor(len(REQUESTS)) as threads:
        return list(threads.map(lambda each: mesh.ask(each[0], **each[1], **more), REQUESTS))


def over_both_transports(*cases):
    """The cases take turns, so that the second transport needs no further mesh."""
    return list(zip(cases, cycle(TRANSPORTS)))


def total(answers, count):
    return sum(getattr(answer.speculation, count) for answer in answers)


@pytest.fixture(scope="module")
def expected(target):
    with start_mesh(target, *ALL_LOGITS, "--drafter=none", "--threads=1") as mesh:
        answers = alone(mesh)
        assert batched(mesh) == answers
        assert mesh.client.model_info().fingerprint.endswith("-logits")
    assert total(answers, "drafted") == 0
    assert len({token for answer in answers for token in answer.token_ids}) > 100
    assert all(len(answer.logprobs) == len(answer.token_ids) for answer in answers)
    return answers


@pytest.mark.parametrize(
    ("flags", "transport"),
    over_both_transports(
        "--drafter=none --max-num-batched-tokens=1 --threads=2",
        "--draft-tokens=6 --max-num-batched-tokens=7 --threads=3",
        "--drafter=ngram --draft-tokens=3 --ngram-pool=shared --ngram-keep=one --block-size=5",
        "--drafter=model:{draft} --draft-tokens=3 --max-num-batched-tokens=33 --threads=1",
        "--drafter=model:{draft} --drafter=ngram --draft-tokens=9 --block-size=32",
        # The pools hold one sequence of full length, so batches are preempted again and again.
        "--drafter=model:{draft} --drafter=ngram --draft-tokens=5 --kv-cache-memory-bytes=128KiB",
    ),
)
def test_answers_are_those_of_plain_decoding(target, draft, expected, flags, transport):
    flags = flags.format(draft=draft).split()
    # Under one salt, the default lookups would copy the first answers and might never be wrong.
    apart = {} if flags[0].startswith("--drafter") else {"cache_salt": "batch"}
    with start_mesh(
        target, *ALL_LOGITS, "--draft-timeout=none", *flags, transport=transport
    ) as mesh:
        for answers in (alone(mesh), batched(mesh, **apart)):
            assert answers == expected
            if "--drafter=none" not in flags:
                assert 0 < total(answers, "accepted") < total(answers, "drafted")


def test_the_defaults_and_a_deadline_too_short_change_nothing(target, draft, expected):
    drafters = [f"--drafter=model:{draft}", "--drafter=ngram"]
    for timeout, transport in over_both_transports("auto", "1ms"):
        flags = [*ALL_LOGITS, *drafters, f"--draft-timeout={timeout}"]
        with start_mesh(target, *flags, transport=transport) as mesh:
            assert alone(mesh) == batched(mesh) == expected


@pytest.mark.parametrize(
    ("flag", "transport"), over_both_transports("--threads=2", "--max-num-batched-tokens=110")
)
def test_the_target_as_its_own_drafter_is_always_accepted(target, expected, flag, transport):
    flags = [*ALL_LOGITS, *FIXED_CHAIN, f"--drafter=model:{target}", flag]
    with start_mesh(target, *flags, transport=transport) as mesh:
        for answers in (alone(mesh), batched(mesh)):
            assert answers == expected
            for answer in answers:
                assert answer.speculation.accepted == answer.speculation.drafted
                assert answer.speculation.steps == 1 + (len(answer.token_ids) + 3) // 5
