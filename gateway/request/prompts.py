"""Turns any form of prompt into token ids."""

import copy
from dataclasses import dataclass, field, replace

from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.common_pb2 import Tile
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.chat_formats.markup import Markup
from gateway.errors import InvalidRequest, invalid, too_long
from gateway.request.chat import Chat, ChatRequest
from gateway.request.control_tokens import ControlTokens
from gateway.request.images.marks import NO_IMAGES, ImageMarks
from gateway.request.tools import callable_tools, parameters

# Tokenizing takes far more memory than the text, so a hopeless one is refused by its length.
_MAX_CHARACTERS_A_TOKEN = 64
_MIN_CHARACTER_LIMIT = 1 << 20
_BYTES_A_TOKEN = 5  # a prompt that fits the context seldom has more
_SLICE_CHARACTERS, _CUT_TOKENS = 1 << 15, 64  # a cut between slices adds fewer tokens than this


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    markup: Markup = field(default_factory=Markup)
    tiles: list[Tile] = field(default_factory=list)

    def last(self, count: int) -> "Prompt":
        """Its last tokens: that many, or fewer if that would cut a tile."""
        if not (cut := len(self.token_ids) - count):
            return self
        ends = (tile.start + tile.rows * tile.columns for tile in self.tiles if tile.start < cut)
        cut = max([cut, *ends])
        tiles = [_moved(tile, tile.start - cut) for tile in self.tiles if tile.start >= cut]
        return Prompt(self.token_ids[cut:], self.markup, tiles)


def _moved(tile: Tile, start: int) -> Tile:
    moved = copy.copy(tile)
    moved.start = start
    return moved


def _refuse_chat_fields(request: GenerateRequest) -> None:
    for name in ("chat_template_kwargs", "continue_final_message", "reasoning_effort"):
        if getattr(request, name):
            raise invalid(name, "needs messages, not a prompt")


def _adds_start(request: ChatRequest) -> bool:
    """A chat's template writes the start token itself, if the model wants one."""
    if request.HasField("add_special_tokens"):
        return request.add_special_tokens
    return not request.messages


class Prompts:
    """Its methods can take long: they run in a preparer."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        chat: Chat | None,
        max_length: int,
        trust_control_tokens: bool = False,
    ) -> None:
        self.max_characters = max(_MIN_CHARACTER_LIMIT, max_length * _MAX_CHARACTERS_A_TOKEN)
        self.has_chat_template = chat is not None
        self._tokenizer = vocabulary.tokenizer
        self._chat = chat
        self._max_length = max_length
        self._control_tokens = None
        if chat and not trust_control_tokens:
            self._control_tokens = ControlTokens(self._tokenizer, chat)

    def read(self, request: GenerateRequest, images: ImageMarks = NO_IMAGES) -> Prompt:
        forms = request.HasField("prompt"), request.prompt_token_ids, request.messages
        if sum(map(bool, forms)) != 1:
            raise InvalidRequest("give exactly one of prompt, prompt_token_ids and messages")
        tools = callable_tools(request)
        if request.messages:
            text = self._require_chat().render(request, images=images)
            schemas = {tool.name: parameters(tool) for tool in tools}
            markup = self._require_chat().markup(request, text, schemas)
            self._refuse_hopeless(request, text)
            prompt = replace(self._encode_chat(request, text, images), markup=markup)
        else:
            _refuse_chat_fields(request)
            self._refuse_hopeless(request, request.prompt)
            prompt = Prompt(
                list(request.prompt_token_ids) or self.encode(request.prompt, _adds_start(request))
            )
        if not prompt.token_ids:
            raise InvalidRequest("the prompt is empty; give it at least one token", "prompt")
        return prompt

    def tokenize(self, request: TokenizeRequest, images: ImageMarks = NO_IMAGES) -> list[int]:
        if request.HasField("prompt") == bool(request.messages):
            raise InvalidRequest("give exactly one of prompt and messages")
        if request.messages:
            text = self._require_chat().render(request, images=images)
            return self._encode_chat(request, text, images).token_ids
        return self.encode(request.prompt, _adds_start(request))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self._require_short(text)
        # Unlike encode, the batch call lets go of the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def _encode_chat(self, request: ChatRequest, text: str, images: ImageMarks) -> Prompt:
        self._require_short(text)
        masked = text
        if self._control_tokens:
            masked = self._require_chat().render(request, self._control_tokens.masking, images)
        (texts, tiles), (masked_texts, _) = images.split(text), images.split(masked)
        prompt = Prompt(self._encode_guarded(texts[0], masked_texts[0], _adds_start(request)))
        # A converted vocabulary may lack the image's token, whose embedding is never used.
        ids, token = prompt.token_ids, self._tokenizer.token_to_id(images.rule.token) or 0
        for tile, after, masked_after in zip(tiles, texts[1:], masked_texts[1:], strict=True):
            prompt.tiles.append(_moved(tile, len(ids)))
            ids += [token] * (tile.rows * tile.columns)
            ids += self._encode_guarded(after, masked_after, False)
        return prompt

    def _encode_guarded(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        if self._control_tokens and self._control_tokens.are_spelt(text, masked):
            return self._control_tokens.encode(text, masked, add_special_tokens)
        return self.encode(text, add_special_tokens)

    def _require_short(self, text: str) -> None:
        if len(text) > self.max_characters:
            raise too_long(f"it has over {self.max_characters} characters")

    def _refuse_hopeless(self, request: GenerateRequest, text: str) -> None:
        """A megabyte takes a second, so a long text is counted only until it overflows."""
        self._require_short(text)
        is_long = len(text.encode()) > max(_SLICE_CHARACTERS, _BYTES_A_TOKEN * self._max_length)
        if not is_long or request.HasField("truncate_prompt_tokens"):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self.encode(text[start : start + _SLICE_CHARACTERS], False)) - _CUT_TOKENS
            if count > self._max_length:
                limit = f"{self._max_length} tokens, which is all that the model's context holds"
                raise too_long(f"it has over {limit}")

    def _require_chat(self) -> Chat:
        if self._chat is None:
            raise invalid(
                "messages",
                "this model has no chat template; send a prompt, or serve it with --chat-template",
            )
        return self._chat
