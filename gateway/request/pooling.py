"""Checks a request to an embedding model or a reranker whole, and makes an Open of each text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from draftmesh.model.checkpoint.pooling import PoolingCheckpoint
from draftmesh.model.checkpoint.pooling_template import load_pooling_template
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.limits import check_token_ids
from draftmesh.v1.common_pb2 import Open, Pooling, Sampling
from draftmesh.v1.gateway_pb2 import EmbedRequest, RerankRequest
from gateway.errors import ContextLengthExceeded, InvalidRequest, invalid
from gateway.request.job import Jobs
from gateway.request.limits import MAX_ANSWERS
from gateway.request.pooling_inputs import PoolingInputs
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules

PoolingRequest = EmbedRequest | RerankRequest
_MAX_TOKENS = 1 << 21  # of a request's texts together
_MAX_INSTRUCTION = 1 << 13  # characters, since each text is tokenized with it
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_FOREIGN_IDS = (
    "these ids lack this model's special tokens, so they seem to be another tokenizer's. Send "
    "text; in LangChain, set OpenAIEmbeddings(check_embedding_ctx_length=False). For ids of "
    "this model's own, set add_special_tokens"
)


@dataclass(frozen=True)
class PoolingJob:
    openings: list[Open]
    result_bytes: int
    queries: int = 0  # where scores are cosines: how many first openings are the queries


class PoolingJobs(Jobs):
    """Its methods can take long: they run in a preparer."""

    def __init__(
        self, checkpoint: PoolingCheckpoint, vocabulary: Vocabulary, chat_template: str | None
    ) -> None:
        prompts = Prompts(vocabulary, None, checkpoint.config.max_length)
        super().__init__(vocabulary, prompts, SamplingRules(checkpoint.files, vocabulary, 0))
        self.spec, self._settings, self._kind = (
            checkpoint.pooling,
            checkpoint.inputs,
            checkpoint.kind,
        )
        template = load_pooling_template(checkpoint, vocabulary.named_tokens, chat_template)
        self._inputs = PoolingInputs(vocabulary.tokenizer, checkpoint.inputs, template)

    def prepare(self, *arguments: Any, **keywords: Any) -> NoReturn:
        route = "/v1/rerank" if self.spec.scores else "/v1/embeddings"
        raise invalid("model", f"it is {self._kind}, and cannot generate; use {route}")

    def pool(self, request: PoolingRequest, context: int, scope: str) -> PoolingJob:
        """`context` is the verifiers' longest text, and `scope` the tenant's `Open.cache_salt`."""
        limit, queries = self._limit(request, context), 0
        if isinstance(request, EmbedRequest):
            wanted, made = self._vector(request), self._texts(request, limit)
        else:
            _check_pairs(request)
            if self.spec.scores:
                wanted = Pooling(use_activation=_optional(request, "use_activation"))
                made = self._pairs(request, limit)
            else:
                wanted, made = Pooling(use_activation=True), self._both_sides(request, limit)
                queries = len(request.queries)
        sampling = Sampling(n=1, draft_tokens=0)
        shared = Open(
            pooling=wanted, sampling=sampling, priority=request.priority, cache_salt=scope
        )
        openings = list(self._checked(made, context))
        for opening in openings:
            opening.MergeFrom(shared)
        return PoolingJob(openings, 4 * len(openings) * self.spec.size, queries)

    def _limit(self, request: PoolingRequest, context: int) -> int:
        """A shorter context never cuts a text unasked, or its result would depend on the server."""
        if not request.HasField("truncate_prompt_tokens"):
            return max(context, self._settings.max_tokens)
        if (given := request.truncate_prompt_tokens) != -1 and not 0 < given <= context:
            raise invalid("truncate_prompt_tokens", f"must be -1, or from 1 to {context}")
        return context if given == -1 else given

    def _vector(self, request: EmbedRequest) -> Pooling:
        if self.spec.scores:
            raise invalid("model", "it is a reranker, and gives no vectors; use /v1/rerank")
        if request.HasField("dimensions") and not 0 < request.dimensions <= self.spec.size:
            raise invalid("dimensions", f"must be from 1 to {self.spec.size}")
        return Pooling(
            dimensions=request.dimensions, use_activation=_optional(request, "normalize")
        )

    def _texts(self, request: EmbedRequest, limit: int) -> Iterator[Open]:
        if request.texts and request.token_ids:
            raise InvalidRequest("give texts or token_ids, not both")
        _check_count("texts", request.texts or request.token_ids)
        special, prompt = _optional(request, "add_special_tokens"), self._prompt(request)
        for text in self._bounded(request.texts):
            yield self._inputs.of_text(text, prompt, special is not False, limit)
        for ids in (each.token_ids[:] for each in request.token_ids):
            if special is None and not self._inputs.is_framed(ids):
                raise invalid("token_ids", _FOREIGN_IDS)
            if request.prompt_name or request.instruction:
                raise invalid("token_ids", "cannot go with a prompt; send text")
            check_token_ids("token_ids", ids, self.vocabulary.size)
            yield self._inputs.of_ids(ids, bool(special), limit)

    def _prompt(self, request: EmbedRequest) -> str:
        name, prompts = request.prompt_name, self._settings.prompts
        if name and name not in (known := dict.fromkeys([*prompts, *_PROMPT_NAMES])):
            raise invalid("prompt_name", f"must be one of {', '.join(known)}")
        return self._instruction(request, name)

    def _named_prompt(self, name: str) -> str:
        prompts, names = self._settings.prompts, _PROMPT_NAMES.get(name, (name,))
        otherwise = "" if name else self._settings.default_prompt
        return next((prompts[n] for n in names if n in prompts), otherwise)

    def _pairs(self, request: RerankRequest, limit: int) -> Iterator[Open]:
        (queries, documents), prompt = self._sides(request), self._instruction(request, "")
        each = len(documents) // len(queries)
        for number, query in enumerate(queries):
            own = documents[number * each : (number + 1) * each]
            yield from self._inputs.of_pairs(query, own, prompt, limit)

    def _both_sides(self, request: RerankRequest, limit: int) -> Iterator[Open]:
        prompts = self._instruction(request, "query"), self._named_prompt("document")
        for texts, prompt in zip(self._sides(request), prompts, strict=True):
            yield from (self._inputs.of_text(text, prompt, True, limit) for text in texts)

    def _instruction(self, request: PoolingRequest, name: str) -> str:
        if len(request.instruction) > _MAX_INSTRUCTION:
            raise invalid("instruction", f"must have {_MAX_INSTRUCTION} characters at most")
        return request.instruction or self._named_prompt(name)

    def _sides(self, request: RerankRequest) -> tuple[list[str], list[str]]:
        def cut(texts: Sequence[str], tokens: int) -> list[str]:
            return [self._inputs.cut(text, tokens) for text in self._bounded(texts)]

        return (
            cut(request.queries, request.max_tokens_per_query),
            cut(request.documents, request.max_tokens_per_doc),
        )

    def _bounded(self, texts: Sequence[str]) -> Iterator[str]:
        """Tokenizing takes far more memory than the text, and what is left out would be cut."""
        return (text[: self._prompts.max_characters] for text in texts)

    def _checked(self, openings: Iterable[Open], context: int) -> Iterator[Open]:
        total = 0
        for number, opening in enumerate(openings):
            total += (length := len(opening.prompt_token_ids))
            if not length:
                raise InvalidRequest(f"text {number} is empty; give it at least one token")
            if length > context:
                raise ContextLengthExceeded(
                    f"text {number} has {length} tokens, and this server takes {context}; "
                    "set truncate_prompt_tokens to -1, or raise --max-model-len"
                )
            if total > _MAX_TOKENS:
                raise InvalidRequest(
                    f"all texts together may have {_MAX_TOKENS} tokens; send fewer"
                )
            yield opening


def _optional(request: Any, name: str) -> bool | None:
    return bool(getattr(request, name)) if request.HasField(name) else None


def _check_count(field: str, texts: Sequence[object]) -> None:
    if not 0 < len(texts) <= MAX_ANSWERS:
        raise invalid(field, f"must have from 1 to {MAX_ANSWERS} texts")


def _check_pairs(request: RerankRequest) -> None:
    _check_count("documents", request.documents)
    if len(request.queries) not in (1, len(request.documents)):
        raise invalid("queries", "must be one, or as many as the documents")
    for name in ("top_n", "max_tokens_per_query", "max_tokens_per_doc"):
        if getattr(request, name) < 0:
            raise invalid(name, "must not be negative")
