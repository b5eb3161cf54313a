"""Checks a request whole, so that nothing can be wrong with it once its stream has started."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.limits import check_token_ids
from draftmesh.sampling.grammar import GrammarError, Grammars
from draftmesh.v1.common_pb2 import Open
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.chat_formats.markup import Markup
from gateway.request.grammar import write_grammar
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules, room_for_answer

_ROUTED_TOKENS = 16


@dataclass(frozen=True)
class Job:
    request: GenerateRequest
    opening: Open  # of each of its answers, but for the id and the choice
    markup: Markup
    prefix: bytes  # what it is routed by


def _prefix(request: GenerateRequest, token_ids: Sequence[int]) -> bytes:
    """A digest of what a conversation's later turns will start with too."""
    start = GenerateRequest(cache_salt=request.cache_salt)
    for message in request.messages:
        start.messages.append(message)
        if message.role == "user":
            break
    if not request.messages:
        start.prompt_token_ids.extend(token_ids[:_ROUTED_TOKENS])
    return sha256(start.SerializeToString()).digest()


class Jobs:
    def __init__(self, vocabulary: Vocabulary, prompts: Prompts, rules: SamplingRules) -> None:
        self._vocab_size = vocabulary.size
        self._grammars = Grammars(vocabulary)
        with suppress(GrammarError):  # now, since building it holds the GIL
            _ = self._grammars.tokenizer
        self._prompts = prompts
        self._rules = rules

    def prepare(self, request: GenerateRequest, max_model_len: int) -> Job:
        """Can take long: call it off the event loop."""
        prompt = self._prompts.read(request)
        check_token_ids("prompt_token_ids", prompt.token_ids, self._vocab_size)
        room = room_for_answer(request.sampling, len(prompt.token_ids), max_model_len)
        grammar = write_grammar(request, prompt.markup, self._grammars)
        predicted = self._prompts.encode(request.prediction[: self._prompts.max_characters], False)
        opening = Open(
            prompt_token_ids=prompt.token_ids,
            sampling=self._rules.resolve(request.sampling, room, bool(grammar)),
            grammar=grammar,
            prediction_token_ids=[t for t in predicted[:max_model_len] if t < self._vocab_size],
            # A salt is its tenant's secret, and drafters may be anyone's.
            cache_salt=request.cache_salt and sha256(request.cache_salt.encode()).hexdigest(),
        )
        return Job(request, opening, prompt.markup, _prefix(request, prompt.token_ids))
