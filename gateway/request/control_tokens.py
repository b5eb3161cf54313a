"""Keeps the control tokens and turn markers that a client spells from acting as such.

A chat is rendered twice: as it is, and with the brackets and bars of the client's texts masked.
A marker that is in both renderings is the template's own. This also catches one that only
comes together in the template, as when it cuts "/think" out of "<|im_/thinkend|>".

A client's control token is tokenized as text. A marker that is text anyway, such as OLMo's
<|system|>, is tokenized a character at a time, so its ids are never the template's.
"""

import re
import secrets

from tokenizers import AddedToken, Tokenizer

from gateway.errors import invalid
from gateway.request.chat import Chat
from gateway.request.masking import Masking, any_of
from gateway.request.turn_markers import TurnMarkers

_BAR = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]")
_BYTE_TOKEN = re.compile("<0x..>")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        added = tokenizer.get_added_tokens_decoder()
        tokens = {token.content for token in added.values()}
        # Not all are flagged as special: DeepSeek's roles are not, but they have bars.
        controls = {t.content for t in added.values() if t.special or _BAR.search(t.content)}
        turns = TurnMarkers(chat, any_of(controls))
        controls |= {*turns.of_roles, *turns.labels, *turns.others}
        # Tags such as <think> belong in ordinary prompts, and templates look for them there.
        tags = {token for token in tokens if token in chat.source and token[0] == "<"}
        tags |= set(re.findall(r"</?\w+>", chat.source + "".join(turns.of_results)))
        tags -= controls
        guarded = controls | turns.of_results | (tokens & tags)
        self.masking = Masking(guarded, tags, chat.markers)
        self._pattern = any_of(guarded, [label for label, line in turns.labels.items() if line])
        # Those that are a token a character already can only be told apart by changing the text.
        self._unsplittable = {
            text
            for text in guarded - tokens
            if len(tokenizer.encode(text, add_special_tokens=False)) >= len(text)
        }
        # A twin of the tokenizer knows those tokens only by secret aliases, so it reads their own
        # spellings as text. It shares the model, so it takes next to no memory.
        secret = secrets.token_hex(16)
        self._aliases = {
            text: f"<{secret}-{number}>" for number, text in enumerate(guarded & tokens)
        }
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
        """Whether a client's text has made any of the rendering's markers."""
        return self._pattern.findall(text) != self._pattern.findall(masked)

    def encode(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        """With only those markers that `masked` has too."""
        if len(text) != len(masked):
            raise invalid(
                "messages",
                "they spell a control token, and this chat template does not let it be told from "
                "its own; remove it",
            )
        pieces, end = [], 0
        spelt = bytearray()  # for each character of the pieces, whether it is in a client's marker
        for match in self._pattern.finditer(text):
            marker, is_own = match[0], masked.startswith(match[0], match.start())
            if marker in self._aliases:
                marker = self._aliases[marker] if is_own else marker
            elif not is_own and marker in self._unsplittable:
                marker = f"{marker[0]}\N{ZERO WIDTH SPACE}{marker[1:]}"
            pieces += [text[end : match.start()], marker]
            is_split = not is_own and match[0] not in self._aliases
            spelt += bytes(match.start() - end) + bytes([is_split]) * len(marker)
            end = match.end()
        encoding = self._twin.encode(
            "".join([*pieces, text[end:]]), add_special_tokens=add_special_tokens
        )
        ids = []
        for token, (start, stop), is_real in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_real:  # the post-processor's tokens have their real ids already
                ids.append(token)
            elif token in self._ids:
                ids.append(self._ids[token])
            else:
                ids += self._characters(token) if 1 in spelt[start:stop] else [token]
        return ids

    def _characters(self, token: int) -> list[int]:
        """The same text in a token for each character, if the vocabulary has them."""
        piece = str(self._twin.id_to_token(token))
        ids = [self._twin.model.token_to_id(char) for char in piece]
        return [token] if None in ids or _BYTE_TOKEN.fullmatch(piece) else ids
