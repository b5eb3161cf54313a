"""Checks a request whole, so that nothing can be wrong with it once its stream has started."""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.limits import OutOfRange, check_bad_words, check_token_ids
from draftmesh.sampling.grammar import GrammarError, Grammars
from draftmesh.v1.common_pb2 import ImageInput, Open, Sampling, TokenIds
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.chat_formats.markup import Markup
from gateway.errors import InvalidRequest, invalid, no_verifier
from gateway.request import limits
from gateway.request.grammar import write_grammar
from gateway.request.images import read_images
from gateway.request.images.kept import KeptImages
from gateway.request.infill import fill_in_the_middle
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules, room_for_answer, truncated
from gateway.request.truncation import drop_oldest_messages
from gateway.tenants import EVERYONE, cache_scope

_ROUTED_TOKENS = 16
_MAX_WORD_CHARACTERS = 1024
_RESPONSE_FIELDS = (
    "include_stop_str_in_output",
    "omit_reasoning",
    "return_prompt_token_ids",
    "return_running_usage",
    "return_sources",
)


@dataclass(frozen=True)
class Job:
    request: GenerateRequest  # only the fields that shape its responses
    opening: Open  # of each of its answers, but for the id and the choice
    markup: Markup
    prefix: bytes  # what it is routed by


def _kept(request: GenerateRequest) -> GenerateRequest:
    """What an Answer reads. The rest of a request can be large, and stays in the preparer."""
    kept = {name: getattr(request, name) for name in _RESPONSE_FIELDS}
    return GenerateRequest(
        **kept,
        skip_special_tokens=request.skip_special_tokens
        or not request.HasField("skip_special_tokens"),
        sampling=Sampling(stop_token_ids=request.sampling.stop_token_ids),
    )


def _prefix(request: GenerateRequest, opening: Open) -> bytes:
    """A digest of what a conversation's later turns will start with too."""
    start = GenerateRequest(cache_salt=opening.cache_salt, model=request.model)
    for message in request.messages:
        start.messages.append(message)
        if message.role == "user":
            break
    if not request.messages:
        start.prompt_token_ids.extend(opening.prompt_token_ids[:_ROUTED_TOKENS])
    return sha256(start.SerializeToString()).digest()


class Jobs:
    """Its methods can take long: they run in a preparer."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompts: Prompts,
        rules: SamplingRules,
        media_hosts: Collection[str] = (),
        kept_images: KeptImages | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self._grammars = Grammars(vocabulary)
        with suppress(GrammarError):  # now, so that all preparers share it
            _ = self._grammars.tokenizer
        self._prompts = prompts
        self._rules = rules
        self._media_hosts, self._kept_images = media_hosts, kept_images
        self._image_input: ImageInput | None = None
        self._has_verifier = True

    def taking(self, image_input: ImageInput | None, has_verifier: bool = True) -> Self:
        """For a model that takes images in that way. Only its verifiers know whether it does."""
        jobs = copy.copy(self)
        jobs._image_input, jobs._has_verifier = image_input, has_verifier
        return jobs

    def prepare(
        self, requests: list[GenerateRequest], max_model_len: int, tenant: str = EVERYONE
    ) -> list[Job]:
        """The requests are one client's, and differ only in their prompts.

        Their `model` must be an adapter's name, or empty.
        """
        answers = sum(max(1, request.sampling.n) for request in requests)
        if len(requests) > 1 and answers > limits.MAX_ANSWERS:
            raise InvalidRequest(
                f"prompts times n must be from 1 to {limits.MAX_ANSWERS}", "prompt"
            )
        jobs: list[Job] = []
        shared, totals = None, limits.Totals()
        # Cutting a prediction costs only drafts, so a long one is not refused.
        max_predicted = min(max_model_len, limits.MAX_PREDICTED_TOKENS // answers)
        for given in requests:
            limits.check_request(given, self._prompts.max_characters)
            kept = self._kept_images, cache_scope(tenant, given.cache_salt)
            request, images = read_images(given, self._image_input, self._media_hosts, *kept)
            if request.suffix:
                fill_in_the_middle(request, self.vocabulary.tokenizer)
            if request.drop_oldest_messages:
                drop_oldest_messages(request, self._prompts, max_model_len, images)
            prompt = self._prompts.read(request, images)
            prompt = prompt.last(len(truncated(prompt.token_ids, request, max_model_len)))
            token_ids = prompt.token_ids
            check_token_ids("prompt_token_ids", token_ids, self.vocabulary.size)
            room = room_for_answer(request, len(token_ids), max_model_len)
            shared = shared or self._shared(request, prompt.markup, max_predicted, tenant)
            sampling = self._rules.resolve(request.sampling, room, bool(shared.grammar))
            opening = Open(prompt_token_ids=token_ids, sampling=sampling, tiles=prompt.tiles)
            opening.MergeFrom(shared)
            totals.add(opening)
            jobs.append(Job(_kept(request), opening, prompt.markup, _prefix(given, opening)))
        return jobs

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        limits.check_conversation(request, self._prompts.max_characters)
        if not self._has_verifier and any(message.images for message in request.messages):
            raise no_verifier()
        return self._prompts.tokenize(*read_images(request, self._image_input, self._media_hosts))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > self._prompts.max_characters:
            raise OutOfRange("token_ids", f"must be {self._prompts.max_characters} at most")
        check_token_ids("token_ids", token_ids, self.vocabulary.size)
        return str(self.vocabulary.tokenizer.decode(token_ids[:], skip_special_tokens=False))

    def _shared(
        self, request: GenerateRequest, markup: Markup, max_predicted: int, tenant: str
    ) -> Open:
        """The part of an Open that does not depend on the prompt."""
        grammar = write_grammar(request, markup, self._grammars)
        if grammar and request.sampling.allowed_token_ids:
            raise invalid(
                "allowed_token_ids", "cannot go with a structured output or a forced call"
            )
        predicted = self._prompts.encode(request.prediction[: self._prompts.max_characters], False)
        return Open(
            grammar=grammar,
            prediction_token_ids=[t for t in predicted[:max_predicted] if t < self.vocabulary.size],
            bad_words=self._bad_words(request.bad_words),
            priority=request.priority,
            adapter=request.model,
            cache_salt=cache_scope(tenant, request.cache_salt),
        )

    def _bad_words(self, words: Sequence[str]) -> list[TokenIds]:
        if not all(0 < len(word.strip()) <= len(word) <= _MAX_WORD_CHARACTERS for word in words):
            raise invalid("bad_words", f"each must have 1 to {_MAX_WORD_CHARACTERS} characters")
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        spelled = [TokenIds(token_ids=self._prompts.encode(text, False)) for text in texts]
        check_bad_words(spelled, self.vocabulary.size)
        return spelled
