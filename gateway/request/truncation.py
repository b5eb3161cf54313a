"""Drops a conversation's oldest messages until the context has room for it and an answer."""

from bisect import bisect_left

from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest
from gateway.errors import ContextLengthExceeded
from gateway.request.images.marks import NO_IMAGES, ImageMarks
from gateway.request.prompts import Prompts

_ANSWER_SHARE = 8  # one part in this many of the context is kept free, unless max_tokens is less


def _from(messages: list[ChatMessage], start: int) -> list[ChatMessage]:
    """Instructions stay, and so does the question that the assistant is still working on."""
    dropped = messages[:start]
    kept = [index for index, each in enumerate(dropped) if each.role in ("system", "developer")]
    if messages[start].role != "user":
        kept += [index for index, each in enumerate(dropped) if each.role == "user"][-1:]
    return [dropped[index] for index in sorted(kept)] + messages[start:]


def drop_oldest_messages(
    request: GenerateRequest, prompts: Prompts, max_model_len: int, images: ImageMarks = NO_IMAGES
) -> None:
    """A call goes together with its results. The last turn stays, even if it does not fit."""
    answer = min(request.sampling.max_tokens or max_model_len, max_model_len // _ANSWER_SHARE)
    messages = list(GenerateRequest(messages=request.messages).messages)
    starts = [index for index, each in enumerate(messages) if each.role != "tool" or not index]

    def keep(start: int) -> None:
        del request.messages[:]
        request.messages.extend(_from(messages, start))

    def fits(start: int) -> bool:
        keep(start)
        try:
            return len(prompts.read(request, images).token_ids) + answer <= max_model_len
        except ContextLengthExceeded:
            return False

    if messages and not fits(0):
        keep(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
