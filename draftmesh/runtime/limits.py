"""The ranges of the sampling settings, which every service checks."""

from collections.abc import Sequence

from draftmesh.v1.common_pb2 import Open, Sampling, TokenIds

MAX_DRAFT_TOKENS = 64
MAX_BIASES = 4096
MAX_BAD_WORDS = 256
_MAX_BAD_WORD_TOKENS = 64
_MAX_INT = 2**31 - 1
_MAX_STOP_STRINGS, _MAX_STOP_CHARACTERS, _MAX_STOP_TOKENS = 64, 1024, 4096
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "min_p": (0, 1),
    "top_k": (-1, _MAX_INT),
    "top_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "min_tokens": (0, _MAX_INT),
    "draft_tokens": (0, MAX_DRAFT_TOKENS),
    "n": (1, 128),
}


class OutOfRange(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


def _check(field: str, value: float, low: float, high: float, part: str = "") -> None:
    if not low <= value <= high:
        raise OutOfRange(field, f"{part}must be from {low} to {high}, not {value}")


def check_sampling(sampling: Sampling, vocab_size: int, max_logprobs: int = _MAX_INT) -> None:
    alternatives = (0, min(max_logprobs, vocab_size))
    ranges = _RANGES | {
        "max_tokens": (0 if sampling.HasField("prompt_logprobs") else 1, _MAX_INT),
        "logprobs": alternatives,
        "prompt_logprobs": alternatives,
    }
    for field, value in sampling.ListFields():
        if field.name in ranges:
            _check(field.name, value, *ranges[field.name])
    _check("stop_token_ids", len(sampling.stop_token_ids), 0, _MAX_STOP_TOKENS, "count ")
    check_token_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    _check("allowed_token_ids", len(sampling.allowed_token_ids), 0, vocab_size, "count ")
    check_token_ids("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    _check("logit_bias", len(sampling.logit_bias), 0, MAX_BIASES, "count ")
    for token, bias in sampling.logit_bias.items():
        _check("logit_bias", token, 0, vocab_size - 1, "token ids ")
        _check("logit_bias", bias, -100, 100, "values ")
    _check("stop", len(sampling.stop), 0, _MAX_STOP_STRINGS, "strings' count ")
    for text in sampling.stop:
        _check("stop", len(text), 1, _MAX_STOP_CHARACTERS, "strings' length ")


def check_token_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    ids = ids[:]  # a list, which is several times faster to read than a message's field
    for extreme in (min(ids), max(ids)) if ids else ():
        _check(field, extreme, 0, vocab_size - 1)


def check_bad_words(words: Sequence[TokenIds], vocab_size: int) -> None:
    """Each of a request's words comes twice: with a leading space and without."""
    _check("bad_words", len(words), 0, 2 * MAX_BAD_WORDS, "count ")
    for word in words:
        _check("bad_words", len(word.token_ids), 1, _MAX_BAD_WORD_TOKENS, "length in tokens ")
        check_token_ids("bad_words", word.token_ids, vocab_size)


def check_open(request: Open, vocab_size: int) -> None:
    if not request.prompt_token_ids:
        raise OutOfRange("prompt_token_ids", "must not be empty")
    for field in ("prompt_token_ids", "generated_token_ids", "prediction_token_ids"):
        check_token_ids(field, getattr(request, field), vocab_size)
    check_sampling(request.sampling, vocab_size)
    check_bad_words(request.bad_words, vocab_size)
