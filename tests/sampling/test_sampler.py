import random

import pytest
import torch
import transformers
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.sampling.batch import process
from support.checkpoints import END, VOCAB_SIZE
from support.fakes import opening
from support.models import sample_with

KERNELS = draftmesh_kernels.load(draftmesh_kernels.available()[0], 1)


def processed(sampler, logits):
    return process(KERNELS, [sampler], logits[None])[0][0]


def allowed(sampler, logits=None):
    logits = torch.zeros(VOCAB_SIZE) if logits is None else logits
    return processed(sampler, logits).isfinite().nonzero().flatten().tolist()


@pytest.mark.parametrize("seed", range(40))
def test_repetition_and_filters_match_transformers(make_sampler, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    settings = {
        "repetition_penalty": rng.choice([0.7, 1.0, 1.5]),
        "temperature": rng.choice([0.3, 1.0, 9.0]),
        "min_p": rng.choice([0.0, 0.02, 0.3]),
        "top_k": rng.choice([1, 12, 300, 999]),
        "top_p": rng.choice([0.1, 0.9, 0.99, 1.0]),
    }
    tokens, logits = rng.choices(range(VOCAB_SIZE), k=90), 2 * torch.randn(VOCAB_SIZE)
    sampler = make_sampler(opening(tokens[:60], **settings))
    sampler.follow(tokens)
    expected = logits[None]
    for kind, value in zip(
        [
            "RepetitionPenaltyLogitsProcessor",
            *(f"{n}LogitsWarper" for n in ("Temperature", "MinP", "TopK", "TopP")),
        ],
        settings.values(),
        strict=True,
    ):
        expected = getattr(transformers, kind)(value)(torch.tensor([tokens]), expected)
    assert_close(processed(sampler, logits) / settings["temperature"], expected[0])


def test_presence_and_frequency_count_the_answer_alone_and_a_bias_is_added(make_sampler):
    request = opening(
        [0, 1], presence_penalty=0.5, frequency_penalty=0.25, logit_bias={0: 3, 2: -1}
    )
    sampler = make_sampler(request)
    sampler.follow([0, 1, 1, 2, 2, 2])
    assert processed(sampler, torch.zeros(VOCAB_SIZE))[:4].tolist() == [3, -0.75, -2.25, 0]


def test_equal_logits_share_one_fate_and_the_likeliest_always_stays(make_sampler):
    logits = torch.zeros(VOCAB_SIZE).index_fill(0, torch.tensor([4, 9]), 5)
    for setting in (
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"top_p": 0.5, "temperature": 1e-300},
    ):
        assert allowed(make_sampler(opening([1], **{"temperature": 1} | setting)), logits) == [4, 9]


def test_min_tokens_forbids_stopping_unless_the_grammar_has_ended(make_sampler, vocabulary):
    sampler = make_sampler(opening([1], min_tokens=2, stop_token_ids=[END]))
    for expected in (False, False, True):
        assert (END in allowed(sampler)) == expected
        sampler.push(7)
    request = opening([1], min_tokens=9, stop_token_ids=[END])
    request.grammar = 'start: "x" "y"?'
    sampler = make_sampler(request)
    for token in (*vocabulary.tokenizer.encode("xy").ids, END):
        assert allowed(sampler) == [token]
        sampler.push(token)


def test_guesses_pushed_to_a_fork_leave_the_sampler_alone(make_sampler, vocabulary):
    request = opening([1], frequency_penalty=1)
    request.grammar = "start: /x{1,2}/"
    sampler, logits = make_sampler(request), torch.zeros(VOCAB_SIZE)
    before, fork = processed(sampler, logits), sampler.after(vocabulary.tokenizer.token_to_id("x"))
    assert not torch.equal(processed(fork, logits), before)
    assert torch.equal(processed(sampler, logits), before)


def test_the_least_temperature_is_greedy(make_sampler):
    sampler = make_sampler(opening([1], temperature=5e-324))
    assert sample_with(KERNELS, sampler, torch.arange(VOCAB_SIZE).float()) == VOCAB_SIZE - 1


def test_only_allowed_tokens_are_left_whatever_their_bias(make_sampler):
    sampler = make_sampler(opening([1], allowed_token_ids=[9, 4], logit_bias={4: -100, 5: 100}))
    assert allowed(sampler) == [4, 9]


def test_a_bad_words_last_token_is_banned_after_its_start_in_the_answer(make_sampler):
    request = opening([5], allowed_token_ids=[5, 6, 7, 8])
    for word in ([8], [5, 6], [5, 5, 7]):
        request.bad_words.add(token_ids=word)
    sampler = make_sampler(request)
    for token, expected in [(5, [5, 7]), (5, [5]), (5, [5]), (7, [5, 6, 7]), (5, [5, 7])]:
        before, fork = allowed(sampler), sampler.after(token)
        assert (allowed(sampler), allowed(fork)) == (before, expected)
        sampler.push(token)


def test_bad_words_leave_a_token_to_sample(make_sampler):
    request = opening([5], allowed_token_ids=[8])
    request.bad_words.add(token_ids=[8])
    assert allowed(make_sampler(request)) == [8]


def test_a_row_is_processed_in_a_batch_as_it_is_alone(make_sampler):
    rng, samplers = random.Random(0), []
    choices = {
        "temperature": [0, 0.7, 9],
        "repetition_penalty": [1, 1, 1.3],
        "frequency_penalty": [0, 0, 0.3],
        "logit_bias": [{}, {}, {3: 2, 9: -1}],
        "allowed_token_ids": [[], [], [END], [3, 8, END]],
        "min_tokens": [0, 9],
        "top_k": [0, 0, 20],
        "top_p": [1, 0.9, 0.99],
    }
    for _ in range(60):
        settings = {name: rng.choice(values) for name, values in choices.items()}
        request = opening([4, 9, 4], stop_token_ids=[END], **settings)
        if rng.random() < 0.3:
            request.bad_words.add(token_ids=[8])
        samplers.append(make_sampler(request).after(3).after(rng.choice([3, 9])))
    logits = torch.randn(len(samplers), VOCAB_SIZE)
    before, (together, errors) = logits.clone(), process(KERNELS, samplers, logits)
    assert torch.equal(together, torch.stack([*map(processed, samplers, logits)]))
    assert torch.equal(logits, before) and not errors
