"""Log-probabilities, in the three shapes that clients know."""

from collections.abc import Sequence

from draftmesh.v1.common_pb2 import Logprobs
from gateway.frontends.openai.schema import Json
from gateway.text.detokenizer import TokenBytes


def _spelled(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _alternatives(entry: Logprobs) -> list[tuple[int, float]]:
    return list(zip(entry.top_token_ids, entry.top_logprobs, strict=True))


def for_chat(spell: TokenBytes, tokens: Sequence[int], entries: Sequence[Logprobs]) -> Json:
    def describe(token: int, logprob: float) -> Json:
        return {"token": _spelled(spell[token]), "logprob": logprob, "bytes": list(spell[token])}

    content = [
        describe(token, entry.logprob)
        | {"top_logprobs": [describe(*a) for a in _alternatives(entry)]}
        for token, entry in zip(tokens, entries, strict=True)
    ]
    return {"content": content}


def for_completion(
    spell: TokenBytes, tokens: Sequence[int], entries: Sequence[Logprobs | None], offsets: list[int]
) -> Json:
    def top(token: int, entry: Logprobs) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for alternative, logprob in [*_alternatives(entry), (token, entry.logprob)]:
            by_text.setdefault(_spelled(spell[alternative]), logprob)
        return by_text

    return {
        "tokens": [_spelled(spell[token]) for token in tokens],
        "token_logprobs": [entry and entry.logprob for entry in entries],
        "top_logprobs": [entry and top(t, entry) for t, entry in zip(tokens, entries, strict=True)],
        "text_offset": offsets,
    }


def for_prompt(
    spell: TokenBytes, prompt: Sequence[int], entries: Sequence[Logprobs]
) -> list[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def by_id(token: int, entry: Logprobs) -> Json:
        ranked = [(token, entry.logprob, entry.rank)]
        ranked += [
            (*pair, rank) for rank, pair in enumerate(_alternatives(entry), 1) if pair[0] != token
        ]
        return {
            str(id_): {"logprob": logprob, "rank": rank, "decoded_token": _spelled(spell[id_])}
            for id_, logprob, rank in ranked
        }

    return [None, *map(by_id, prompt[1:], entries)]
