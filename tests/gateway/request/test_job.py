import pytest
from tokenizers import Tokenizer

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.errors import ContextLengthExceeded, InvalidRequest
from gateway.request.job import Jobs
from gateway.request.limits import MAX_PREDICTED_TOKENS
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from support.checkpoints import edit_json

CONTEXT = 20_000


class CountingPrompts(Prompts):
    characters = 0

    def encode(self, text, add_special_tokens):
        self.characters += len(text)
        return super().encode(text, add_special_tokens)


def prepare(folder, *requests):
    """Gives each request's Open, and how many characters were tokenized."""
    checkpoint = Checkpoint(str(folder))
    vocabulary = Vocabulary(checkpoint)
    prompts = CountingPrompts(vocabulary, None, CONTEXT)
    jobs = Jobs(vocabulary, prompts, SamplingRules(checkpoint.files, vocabulary, 20))
    prepared = jobs.prepare([GenerateRequest(**each) for each in requests], CONTEXT)
    return [job.opening for job in prepared], prompts.characters


def test_a_prediction_is_tokenized_once_and_bounded_over_all_answers(target):
    request = {"prompt_token_ids": [5], "prediction": "x" * 9000, "sampling": {"n": 64}}
    openings, characters = prepare(target, *[request] * 4)
    assert characters == 9000
    assert {len(each.prediction_token_ids) for each in openings} == {MAX_PREDICTED_TOKENS // 256}


def test_a_text_is_tokenized_only_until_it_overflows(target):
    prompts = CountingPrompts(Vocabulary(Checkpoint(str(target))), None, CONTEXT)
    with pytest.raises(ContextLengthExceeded):
        prompts.read(GenerateRequest(prompt="x" * 1_000_000))
    assert prompts.characters < 2 * CONTEXT


def test_a_long_text_of_long_tokens_fits(target):
    [opening], _ = prepare(target, {"prompt": " tokens" * (CONTEXT - 1)})
    assert len(opening.prompt_token_ids) == CONTEXT - 1


def test_a_suffix_goes_between_the_models_own_markers(copy):
    request = {"prompt": "x", "suffix": "y"}
    with pytest.raises(InvalidRequest, match="no fill-in-the-middle tokens"):
        prepare(copy, request)
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save(str(copy / "tokenizer.json"))
    edit_json(copy / "config.json", vocab_size=tokenizer.get_vocab_size())
    [opening], _ = prepare(copy, request)
    pieces = [*map(tokenizer.id_to_token, opening.prompt_token_ids)]
    assert pieces == ["<|fim_prefix|>", "x", "<|fim_suffix|>", "y", "<|fim_middle|>"]
