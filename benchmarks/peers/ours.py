"""A mesh, started and used as a user would."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from server import HOST, Server, free_port, running
from turns import Run, Setting

from draftmesh import Client
from draftmesh.tools.bench.prompts import Conversation

DRAFTED, PLAIN = "ours, drafted", "ours, plain"
PAIR: dict[str, dict[str, Any]] = {DRAFTED: {}, PLAIN: {"draft_tokens": 0}}


class Mesh(Server):
    def __init__(self, port: int, client: Client) -> None:
        super().__init__(port)
        self.client = client  # over gRPC, for what is not timed
        self._chat = client.model_info().has_chat_template

    def tokenize(self, conversation: Conversation) -> list[int]:
        return self.client.tokenize(conversation.to_send(self._chat))

    def complete(self, prompt: list[int], max_tokens: int, **fields: Any) -> Run:
        return super().complete(prompt, max_tokens, return_token_ids=True, **fields)

    def setting(self, **fields: Any) -> Setting:
        def answer(prompt: list[int], max_tokens: int) -> Run:
            before = self._round_seconds()
            run = self.complete(prompt, max_tokens, **fields)
            spent = {stage: total - before[stage] for stage, total in self._round_seconds().items()}
            return replace(run, round_seconds=spent)

        return answer

    def pair(self, **fields: Any) -> dict[str, Setting]:
        """The drafted one is first, so it meets the prompt uncached, as a user's request does."""
        return {name: self.setting(**fields, **own) for name, own in PAIR.items()}

    def _round_seconds(self) -> defaultdict[str, float]:
        """The gateway's totals: for each stage, for the whole "round", and the "count" of them."""
        totals = self.totals("draftmesh_stage_seconds_sum", "stage")
        totals["round"] = self.totals("draftmesh_round_seconds_sum")[""]
        totals["count"] = self.totals("draftmesh_round_seconds_count")[""]
        return totals


@contextmanager
def serve(arguments: list[object], log: Path) -> Iterator[Mesh]:
    """Takes the arguments of `draftmesh serve`."""
    port, http_port = free_port(), free_port()
    command = [sys.executable, "-m", "draftmesh", "serve", *arguments]
    command += ["--host", HOST, "--port", port, "--http-port", http_port]
    with (
        running(command, log, lambda: b"draftmesh: serving" in log.read_bytes()),
        Client(f"{HOST}:{port}") as client,
    ):
        yield Mesh(http_port, client)
