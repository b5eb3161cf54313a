"""Log-probabilities, in the three shapes that clients know.

The long lists are iterators, which `to_json` reads as it writes. So their millions of entries are
never in memory together, and the thread that writes them lets go of the GIL between two.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.v1.common_pb2 import Logprobs
from gateway.frontends.bodies import Json


class Spelling:
    """How logprobs name their tokens."""

    def __init__(self, token_bytes: TokenBytes, as_ids: bool = False) -> None:
        self.bytes, self._as_ids = token_bytes, as_ids

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self.bytes.text(token)


def _alternatives(entry: Logprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))


def for_chat(spell: Spelling, tokens: Iterable[int], entries: Iterable[Logprobs]) -> Iterator[Json]:
    def describe(token: int, logprob: float) -> Json:
        return {"token": spell.text(token), "logprob": logprob, "bytes": list(spell.bytes[token])}

    return (
        describe(token, entry.logprob)
        | {"top_logprobs": [describe(*a) for a in _alternatives(entry)]}
        for token, entry in zip(tokens, entries, strict=True)
    )


def for_completion(
    spell: Spelling, tokens: Sequence[int], entries: Sequence[Logprobs | None], offsets: list[int]
) -> Json:
    def top(token: int, entry: Logprobs) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for alternative, logprob in [*_alternatives(entry), (token, entry.logprob)]:
            by_text.setdefault(spell.text(alternative), logprob)
        return by_text

    return {
        "tokens": [spell.text(token) for token in tokens],
        "token_logprobs": [entry and entry.logprob for entry in entries],
        "top_logprobs": (entry and top(t, entry) for t, entry in zip(tokens, entries, strict=True)),
        "text_offset": offsets,
    }


def for_prompt(
    spell: Spelling, prompt: Sequence[int], entries: Sequence[Logprobs]
) -> Iterator[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def by_id(token: int, entry: Logprobs) -> Json:
        ranked = [(token, entry.logprob, entry.rank)]
        ranked += [
            (*pair, rank) for rank, pair in enumerate(_alternatives(entry), 1) if pair[0] != token
        ]
        return {
            str(id_): {"logprob": logprob, "rank": rank, "decoded_token": spell.text(id_)}
            for id_, logprob, rank in ranked
        }

    return (entry for entry in chain([None], map(by_id, prompt[1:], entries)))
