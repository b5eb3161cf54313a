"""Samples that are made for all nodes at once, as on a GPU, against those made level by level."""

from functools import partial
from types import SimpleNamespace

import pytest
from torch.overrides import TorchFunctionMode

from draftmesh.drafting.tree import Tree
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory
from draftmesh_kernels.reference import ReferenceKernels
from support.fakes import local_pool, opening
from support.models import cache_for, load
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence

SETTINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "seed": 1},
    {"temperature": 0.5, "frequency_penalty": 1, "repetition_penalty": 1.2, "logprobs": 2},
    {"temperature": 1, "logit_bias": {7: 9}, "stop_token_ids": [7], "min_tokens": 5, "logprobs": 0},
]


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU. A fetched tensor is free to read."""

    def __init__(self):
        super().__init__()
        self.count, self.fetched = 0, {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, result = function.__name__, function(*arguments, **keywords or {})
        if name == "cpu" or (name == "to" and isinstance(arguments[1], str)):
            self.count += not (keywords or {}).get("non_blocking")
            result = result.clone()
            self.fetched[result.untyped_storage().data_ptr()] = result
        elif name in ("item", "tolist", "__int__", "__float__", "__bool__", "nonzero", "numpy"):
            self.count += arguments[0].untyped_storage().data_ptr() not in self.fetched
        return result


def decode(target, settings, asynchronous, answers=None, grammar=""):
    """Each sequence's tokens and logprobs, and each step's waits. `answers` are drafted."""
    model = load(target).model
    model.kernels.asynchronous, cache = asynchronous, cache_for(model, 512)
    model.kernels.choices = partial(ReferenceKernels.choices, model.kernels)  # as on a GPU
    stand_in = SimpleNamespace(
        head=None,
        head_checkpoint=None,
        kernels=model.kernels,
        forward=lambda tokens, spans: model.forward(tokens, spans, cache),
        logits=model.logits,
        keep=cache.keep,
        recurrent=False,
        tapes_logits=False,
    )
    runner = Runner(stand_in, sampler_factory(Vocabulary(Checkpoint(str(target)))), "raw_logprobs")
    scheduler, waits = Scheduler(local_pool(32, 16), 8, 256), []
    logprobs = {
        Sequence(opening([5, 6 + n], max_tokens=12, **each)): [] for n, each in enumerate(settings)
    }
    for sequence in logprobs:
        sequence.request.grammar = grammar
        scheduler.add(sequence)
    while chunks := scheduler.plan():
        with Waits() as step:
            outputs = runner.execute(chunks)
            for chunk, output in zip(chunks, outputs, strict=True):
                logprobs[chunk.sequence] += runner.advance(output).logprobs
            runner.keep_paths(outputs)
        waits.append(step.count)
        for chunk in chunks:
            scheduler.commit(chunk)
        for sequence, answer in zip(logprobs, answers or (), strict=False):
            right = answer[len(sequence.tokens) :][:2]
            sequence.draft = Tree(
                [1, *right], [-1, -1, 1][: 1 + len(right)], [0.5] * 3, ["test"] * 3
            )
    return [sequence.tokens for sequence in logprobs], list(logprobs.values()), waits


def test_a_gpus_step_waits_once(target):
    tokens, logprobs, plain_steps = decode(target, SETTINGS, False)
    *ahead, waits = decode(target, SETTINGS, True, tokens)
    assert ahead == [tokens, logprobs] and len(waits) < len(plain_steps) / 2
    assert set(waits) == {1}


@pytest.mark.parametrize(("asynchronous", "grammar"), [(False, ""), (True, "start: /[a-z ]+/")])
def test_a_level_of_all_sequences_trees_is_one_batch(target, asynchronous, grammar):
    settings = [{"temperature": 1, "seed": seed, "presence_penalty": 1} for seed in range(4)]
    tokens, _, plain_steps = decode(target, settings, asynchronous, grammar=grammar)
    drafted, _, waits = decode(target, settings, asynchronous, tokens, grammar)
    assert drafted == tokens and set(plain_steps) == {1} and max(waits) == 3
