"""Finds what a chat template writes between turns, by rendering a few."""

import re
from contextlib import suppress

from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest
from gateway.errors import InvalidRequest
from gateway.request.chat import Chat

_CONTENT = "PROBE"
_BRACKETED = re.compile(r"<+[^<>\s]+>+|\[/?[A-Z_]{2,}\]")  # <|user|>, <<SYS>>, [INST]
_UNMISTAKABLE = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{3,}\]")  # also in the template's code


def _frames(chat: Chat, *roles: str) -> list[str]:
    """The texts around the turns' contents. Of the first only its last line, as it may be prose."""
    messages = [ChatMessage(role=role, content=_CONTENT) for role in roles]
    with suppress(InvalidRequest):
        request = GenerateRequest(messages=messages, add_generation_prompt=False)
        head, *others = chat.render(request).split(_CONTENT)
        return [head.rstrip().rpartition("\n")[2], *others]
    return []


class TurnMarkers:
    """They may be tokens or ordinary text."""

    def __init__(self, chat: Chat, control_token: re.Pattern[str]) -> None:
        turns = _frames(chat, "user", "assistant", "user")
        frames = [*turns, *_frames(chat, "system", "user", "assistant", "system", "user")]
        results = _frames(chat, "user", "assistant", "tool")[2:]
        self.of_roles = {each for frame in frames for each in _BRACKETED.findall(frame)}
        self.of_roles -= {*chat.markers, "<think>", "</think>"}
        self.of_results = {each for frame in results for each in _BRACKETED.findall(frame)}
        self.others = set(_UNMISTAKABLE.findall(chat.source))
        # Labels such as "User:" count only where no other marker comes before the answer.
        self.labels: dict[str, bool] = {}  # whether each starts a line
        if turns[2:] and not (control_token.search(turns[1]) or _BRACKETED.search(turns[1])):
            for frame in frames:
                for label in re.findall(r"\S*\w.*\S", control_token.sub("\n", frame)):
                    self.labels[label] = any(f"\n{label}" in each for each in frames)
