"""Turns a text, or a query and a document, into tokens as sentence-transformers does."""

import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from tokenizers import Tokenizer

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.model.pooling_spec import InputSpec
from draftmesh.v1.common_pb2 import Open, Pooling
from gateway.errors import InvalidRequest
from gateway.request.limits import render_in_time
from gateway.request.masking import any_of

Ids = list[int]


class _Frame:
    """The special tokens that a tokenizer puts before, between and after one text or two."""

    def __init__(self, tokenizer: Tokenizer, texts: int, end_token: int | None) -> None:
        sample = tokenizer.encode("a", "a" if texts == 2 else None)
        self.parts: list[Ids] = [[] for _ in range(texts + 1)]
        seen = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                self.parts[seen].append(token)
            else:
                seen = text + 1
        self.parts[-1] += [] if end_token is None else [end_token]
        self.size = sum(map(len, self.parts))
        self.has_segments = any(sample.type_ids)

    def around(self, *texts: Ids) -> Ids:
        pairs = zip(self.parts, [*texts, []], strict=True)
        return [token for part, text in pairs for token in part + text]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. Of equals, the second counts as the longer."""
    if first > second:
        return _longest_first(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)


class PoolingInputs:
    """Its methods can take long: they run in a preparer. Each cuts its result to `limit` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, spec: InputSpec, template: ChatTemplate | None
    ) -> None:
        self._tokenizer, self._spec, self._template = tokenizer, spec, template
        self._single, self._pair = (_Frame(tokenizer, n, spec.end_token) for n in (1, 2))
        added = tokenizer.get_added_tokens_decoder().values()
        self._controls = any_of({token.content for token in added if token.special})

    def encode(self, text: str) -> Ids:
        text = text.lower() if self._spec.lower_case else text
        ids: Ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def is_framed(self, ids: Ids) -> bool:
        """Whether they start and end with the special tokens that any text would get."""
        start, end = self._single.parts
        inner = ids[len(start) : len(ids) - len(end)]
        return bool(self._single.size) and self._single.around(inner) == ids

    def of_ids(self, ids: Ids, adds_special_tokens: bool, limit: int) -> Open:
        if self.is_framed(ids):
            ids = ids[len(self._single.parts[0]) : len(ids) - len(self._single.parts[1])]
            adds_special_tokens = True
        return self._framed(ids, adds_special_tokens, limit)

    def of_text(self, text: str, prompt: str, adds_special_tokens: bool, limit: int) -> Open:
        if self._template:
            return self._rendered(self._template, prompt, {"user": text}, limit)
        opening = self._framed(self.encode(prompt + text), adds_special_tokens, limit)
        if prompt and not self._spec.pools_prompt:
            skipped = len(self._single.parts[0]) * adds_special_tokens + len(self.encode(prompt))
            opening.pooling.skipped_tokens = min(skipped, len(opening.prompt_token_ids) - 1)
        return opening

    def of_pairs(
        self, query: str, documents: Sequence[str], prompt: str, limit: int
    ) -> Iterator[Open]:
        if template := self._template:
            query = self.cut(query, limit)
            pairs = ({"query": query, "document": each} for each in documents)
            yield from (self._rendered(template, prompt, pair, limit) for pair in pairs)
            return
        frame, first = self._pair, self.encode(prompt + query)
        for second in map(self.encode, documents):
            of_first, of_second = _longest_first(len(first), len(second), _room(limit, frame.size))
            ids = frame.around(first[:of_first], second[:of_second])
            start = len(frame.parts[0]) + of_first + len(frame.parts[1])
            pooling = Pooling(
                second_segment=start if frame.has_segments and start < len(ids) else 0
            )
            yield Open(prompt_token_ids=ids, pooling=pooling)

    def cut(self, text: str, tokens: int) -> str:
        """To that many tokens, unless it is 0."""
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets if tokens else []
        return text[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def _framed(self, ids: Ids, adds_special_tokens: bool, limit: int) -> Open:
        if not adds_special_tokens:
            return Open(prompt_token_ids=ids[:limit])
        return Open(prompt_token_ids=self._single.around(ids[: _room(limit, self._single.size)]))

    def _rendered(
        self, template: ChatTemplate, prompt: str, texts: dict[str, str], limit: int
    ) -> Open:
        """What is cut is the end of the texts: the template's own end decides the result."""
        ids = self._render(template, prompt, texts)
        if len(ids) > limit:
            ends = (self._render(template, "", dict.fromkeys(texts, c))[::-1] for c in "a1")
            shared = takewhile(lambda both: both[0] == both[1], zip(*ends, strict=False))
            end = [token for token, _ in shared][::-1]
            ids = [*ids[: _room(limit, len(end))], *end]
        return Open(prompt_token_ids=ids)

    def _render(self, template: ChatTemplate, prompt: str, texts: dict[str, str]) -> Ids:
        """A control token that a client spells stays text, or a document could give the answer."""
        secret = secrets.token_hex(16)
        messages = [
            {"role": role, "content": self._controls.sub(lambda m: secret.join(m[0]), text)}
            for role, text in (({"system": prompt} if prompt else {}) | texts).items()
        ]
        variables = {"add_generation_prompt": False, **self._spec.template_variables}
        try:
            text = render_in_time(partial(template.render, messages, variables))
        except Refused as error:
            raise InvalidRequest(f"the texts cannot be rendered: {error}") from None
        if secret not in text:
            return self.encode(text)
        ids = Ids()
        try:
            for number, piece in enumerate(self._controls.split(text)):  # every second is one
                self._tokenizer.encode_special_tokens = number % 2 == 0  # as their spellings
                ids += self.encode(piece.replace(secret, ""))
        finally:
            self._tokenizer.encode_special_tokens = False
        return ids


def _room(limit: int, special: int) -> int:
    if limit <= special:
        raise InvalidRequest(
            f"truncate_prompt_tokens: must be over the {special} that this model adds to a text",
            "truncate_prompt_tokens",
        )
    return limit - special
