"""Fills in the sampling settings that a request left out, and fits it to the context."""

import json
import secrets

from draftmesh.config.overrides import sampling_defaults
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.limits import check_sampling
from draftmesh.sampling.noise import RANDOM_SEED
from draftmesh.v1.common_pb2 import Sampling
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.errors import ContextLengthExceeded, invalid, too_long

_CONFIG = "generation_config.json"


def _defaults(files: Files, vocab_size: int, overrides: str | None) -> Sampling:
    given = json.loads(overrides or "{}")
    try:
        sampling_defaults(given, vocab_size)
    except ValueError as error:
        raise DraftmeshError(
            f"--override-generation-config does not suit {files.model}: {error}"
        ) from None
    samples = {"do_sample": True} if given.get("temperature") else {}  # or it would go unused
    try:
        return sampling_defaults(files.json(_CONFIG) | samples | given, vocab_size)
    except (TypeError, ValueError) as error:
        raise damaged(files.path_of(_CONFIG), error) from None


class SamplingRules:
    def __init__(
        self, files: Files, vocabulary: Vocabulary, max_logprobs: int, overrides: str | None = None
    ) -> None:
        """`overrides` is --override-generation-config."""
        self._vocabulary = vocabulary
        self._max_logprobs = vocabulary.size if max_logprobs < 0 else max_logprobs
        self._defaults = _defaults(files, vocabulary.size, overrides)

    def resolve(self, given: Sampling, room: int, has_grammar: bool) -> Sampling:
        """`room` is what the prompt leaves of the context."""
        check_sampling(given, self._vocabulary.size, self._max_logprobs)
        sampling = Sampling(seed=RANDOM_SEED)
        sampling.MergeFrom(self._defaults)
        sampling.max_tokens = max(given.min_tokens, self._defaults.max_tokens or room)
        sampling.MergeFrom(given)
        if sampling.seed == RANDOM_SEED:
            sampling.seed = secrets.randbits(53)  # it survives a client that reads it as a double
        sampling.max_tokens = min(sampling.max_tokens, room)
        if sampling.min_tokens > sampling.max_tokens:
            raise invalid("min_tokens", f"must be from 0 to max_tokens, {sampling.max_tokens}")
        if has_grammar or not given.ignore_eos:  # nothing can follow a grammar's end
            sampling.stop_token_ids.extend(self._vocabulary.end_tokens)
        check_sampling(sampling, self._vocabulary.size)  # as the verifier will
        return sampling


def truncated(token_ids: list[int], request: GenerateRequest, max_model_len: int) -> list[int]:
    if not request.HasField("truncate_prompt_tokens"):
        return token_ids
    keep, sampling = request.truncate_prompt_tokens, request.sampling
    if keep == -1:
        answer = sampling.max_tokens if sampling.HasField("max_tokens") else 1
        keep = max_model_len - (answer if answer < max_model_len else max_model_len // 2)
    if keep < 1:
        raise invalid("truncate_prompt_tokens", "must be -1, or 1 or more")
    return token_ids[-keep:]


def room_for_answer(request: GenerateRequest, prompt_tokens: int, max_model_len: int) -> int:
    given, room = request.sampling, max_model_len - prompt_tokens
    scores_only = given.HasField("max_tokens") and given.max_tokens == 0
    if room < (0 if scores_only else 1):
        raise too_long(
            f"it has {prompt_tokens} tokens, and the context holds {max_model_len} with the answer"
        )
    if given.max_tokens > room and not request.fit_max_tokens:
        raise ContextLengthExceeded(
            f"the prompt's {prompt_tokens} tokens and max_tokens {given.max_tokens} exceed the "
            f"context of {max_model_len}; shorten the prompt, or lower max_tokens to {room}",
            "max_tokens",
        )
    return room
