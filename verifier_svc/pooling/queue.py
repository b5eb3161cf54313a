"""The texts that wait. Requests take turns, so a query does not wait for a bulk of documents."""

from collections.abc import Hashable
from dataclasses import dataclass

from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.common_pb2 import Open
from draftmesh.v1.verifier_pb2 import VerifyResponse

Gateway = Stream[VerifyResponse]


@dataclass(eq=False)
class Text:
    request: Open
    gateway: Gateway
    queued_ns: int = 0

    @property
    def rows(self) -> int:
        return len(self.request.prompt_token_ids)


class TextQueue:
    """Each text goes to the request that has had the fewest rows, among those of top priority."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, dict[Text, None]] = {}  # each request's, in order
        self._rows: dict[Hashable, int] = {}  # that each has had; a new one starts at the least

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, text: Text) -> None:
        if (key := _request_of(text)) not in self._waiting:
            self._rows[key] = min(self._rows.values(), default=0)
        self._waiting.setdefault(key, {})[text] = None

    def discard(self, text: Text) -> None:
        texts = self._waiting.get(key := _request_of(text), {})
        if text in texts:
            del texts[text]
            if not texts:
                del self._waiting[key], self._rows[key]

    def take(self, max_rows: int, max_texts: int) -> list[Text]:
        """One text at least. One that may have crashed verifiers is a batch of its own."""
        batch: list[Text] = []
        while self._waiting and len(batch) < max_texts:
            key = min(self._waiting, key=self._urgency)
            text = next(iter(self._waiting[key]))
            max_rows -= text.rows
            if batch and (max_rows < 0 or text.request.alone or batch[0].request.alone):
                break
            batch.append(text)
            self._rows[key] += text.rows
            self.discard(text)
        return batch

    def _urgency(self, key: Hashable) -> tuple[int, int]:
        return next(iter(self._waiting[key])).request.priority, self._rows[key]


def _request_of(text: Text) -> Hashable:
    """A client may choose its request's id, so the tenant's salt counts too."""
    return text.gateway, text.request.cache_salt, text.request.request_id
