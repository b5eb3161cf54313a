"""Turns any form of prompt into token ids."""

from dataclasses import dataclass, field

from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.chat_formats.markup import Markup
from gateway.errors import InvalidRequest, invalid
from gateway.request.chat import Chat
from gateway.request.tools import callable_tools

# Tokenizing takes far more memory than the text, so a hopeless one is refused by its length.
_MAX_CHARACTERS_A_TOKEN = 64
_SAMPLE_CHARACTERS_A_TOKEN = 12
_MIN_CHARACTER_LIMIT = 1 << 20


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    markup: Markup = field(default_factory=Markup)


class Prompts:
    """Its methods can take long: call them off the event loop."""

    def __init__(self, vocabulary: Vocabulary, chat: Chat | None, max_length: int) -> None:
        self.max_characters = max(_MIN_CHARACTER_LIMIT, max_length * _MAX_CHARACTERS_A_TOKEN)
        self.has_chat_template = chat is not None
        self._tokenizer = vocabulary.tokenizer
        self._chat = chat
        self._max_length = max_length

    def read(self, request: GenerateRequest) -> Prompt:
        if (
            request.HasField("prompt") + bool(request.prompt_token_ids) + bool(request.messages)
            != 1
        ):
            raise InvalidRequest("give exactly one of prompt, prompt_token_ids and messages")
        names = frozenset(tool.name for tool in callable_tools(request))
        if request.messages:
            text = self._require_chat().render(request)
            markup = self._require_chat().markup(request, text, names)
            # The template writes the start token itself, if the model wants one.
            prompt = Prompt(self._encode_prompt(text, False), markup)
        elif request.chat_template_kwargs:
            raise invalid("chat_template_kwargs", "they need messages, not a prompt")
        else:
            prompt = Prompt(
                list(request.prompt_token_ids) or self._encode_prompt(request.prompt, True)
            )
        if not prompt.token_ids:
            raise InvalidRequest("the prompt is empty; give it at least one token", "prompt")
        return prompt

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if request.HasField("prompt") == bool(request.messages):
            raise InvalidRequest("give exactly one of prompt and messages")
        text = self._require_chat().render(request) if request.messages else request.prompt
        given = request.HasField("add_special_tokens")
        return self.encode(text, request.add_special_tokens if given else not request.messages)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_characters:
            raise InvalidRequest(
                f"the prompt is too long: it has over {self.max_characters} characters; shorten it",
                "prompt",
            )
        # Unlike encode, the batch call lets go of the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def _encode_prompt(self, text: str, add_special_tokens: bool) -> list[int]:
        """A megabyte takes a second, so a text whose start is far too long is refused by that."""
        start, most = text[: _SAMPLE_CHARACTERS_A_TOKEN * self._max_length], 2 * self._max_length
        if len(text) > 2 * len(start) and len(self.encode(start, False)) > most:
            raise InvalidRequest(
                f"the prompt is too long: it has over {most} tokens, and the model's context "
                f"holds {self._max_length}; shorten it",
                "prompt",
            )
        return self.encode(text, add_special_tokens)

    def _require_chat(self) -> Chat:
        if self._chat is None:
            raise invalid(
                "messages",
                "this model has no chat template; send a prompt, or serve it with --chat-template",
            )
        return self._chat
