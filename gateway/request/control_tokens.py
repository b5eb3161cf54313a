"""Keeps the control tokens that a client spells from acting as such.

A chat is rendered twice: as it is, and with the brackets and bars of the client's texts masked.
A control token that is in both renderings is the template's own. This also catches one that only
comes together in the template, as when it cuts "/think" out of "<|im_/thinkend|>".
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

from gateway.chat_formats.format import Message
from gateway.errors import invalid

_BAR = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]")
_DELIMITER = re.compile(r"""[^\w\s/.:='"\\-]""")
# The first of a run of symbols that a template's tojson, repr and upper all leave as they are.
_FIRST_STAND_IN = ord("\N{BRAILLE PATTERN DOTS-1}")


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Longest first, as a tokenizer matches. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Masking:
    """Replaces each character that delimits a control token by a harmless one."""

    def __init__(self, tokens: Collection[str], tags: set[str], markers: Collection[str]) -> None:
        """`tags` stay in all messages but a tool's result, and `markers` in an assistant's."""
        delimiters = sorted(set(_DELIMITER.findall("".join(tokens))))
        # Each has its own stand-in, or the keys "<=" and ">=" of an object would become one.
        self._table = {ord(each): _FIRST_STAND_IN + n for n, each in enumerate(delimiters)}
        self._tags = _any_of(tags)
        self._kept = {"assistant": _any_of({*tags, *markers}), "tool": _any_of([])}

    def message(self, message: Message) -> Message:
        parts = self._kept.get(message["role"], self._tags).split(message["content"])
        parts[::2] = [part.translate(self._table) for part in parts[::2]]
        masked: Message = self.value(message | {"content": ""})
        return masked | {"content": "".join(parts)}

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        return value.translate(self._table) if isinstance(value, str) else value


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str, markers: Collection[str]) -> None:
        """`markers` are what the model writes around its own reasoning and calls."""
        added = tokenizer.get_added_tokens_decoder()
        # Not all are flagged as special: DeepSeek's roles are not, but they have bars.
        controls = {t.content for t in added.values() if t.special or _BAR.search(t.content)}
        # Tags such as <think> belong in ordinary prompts, and templates look for them there.
        tags = {t.content for t in added.values() if t.content in template and t.content[0] == "<"}
        tags = (tags | set(re.findall(r"</?\w+>", template))) - controls
        guarded = {t.content for t in added.values()} & (controls | tags)
        self.masking = Masking(guarded, tags, markers)
        self._pattern = _any_of(guarded)
        # A twin of the tokenizer knows those tokens only by secret aliases, so it reads their own
        # spellings as text. It shares the model, so it takes next to no memory.
        secret = secrets.token_hex(16)
        self._aliases = {text: f"<{secret}-{number}>" for number, text in enumerate(guarded)}
        self._twin = Tokenizer(tokenizer.model)
        self._twin.normalizer = tokenizer.normalizer
        self._twin.pre_tokenizer = tokenizer.pre_tokenizer
        self._twin.post_processor = tokenizer.post_processor
        twins = {
            token_id: AddedToken(
                self._aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in added.items()
        }
        self._twin.add_tokens(list(twins.values()))
        self._ids = {self._twin.token_to_id(t.content): token_id for token_id, t in twins.items()}

    def are_spelt(self, text: str, masked: str) -> bool:
        """Whether a client's text has made any of the rendering's control tokens."""
        return self._pattern.findall(text) != self._pattern.findall(masked)

    def encode(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        """With only those control tokens that `masked` has too."""
        if len(text) != len(masked):
            raise invalid(
                "messages",
                "they spell a control token, and this chat template does not let it be told from "
                "its own; remove it",
            )
        pieces, end = [], 0
        for own in self._pattern.finditer(masked):
            if text.startswith(own[0], own.start()):
                pieces += [text[end : own.start()], self._aliases[own[0]]]
                end = own.end()
        [encoding] = self._twin.encode_batch_fast(
            ["".join([*pieces, text[end:]])], add_special_tokens=add_special_tokens
        )
        # The post-processor's tokens, which the mask marks, have their real ids already.
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [token if real else self._ids.get(token, token) for token, real in pairs]
