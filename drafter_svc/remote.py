"""Gets drafts from another DrafterService server. Its replies are untrusted, and validated."""

import contextlib
import itertools
import logging
import queue
import threading
import time

import grpc

from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import Tree
from draftmesh.errors import DraftmeshError, one_line
from draftmesh.runtime.rpc import OPEN_BYTES, check_hello, client_options
from draftmesh.runtime.rpc.network import Network
from draftmesh.v1.common_pb2 import Budget, Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse
from draftmesh.v1.drafter_pb2_grpc import DrafterServiceStub

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


class _Conversation:
    """One stream, and what the server has been told on it."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[ProposeRequest | None] = queue.SimpleQueue()
        self.responses: queue.SimpleQueue[ProposeResponse | None] = queue.SimpleQueue()
        self.told: dict[Sequence, tuple[int, int]] = {}  # its id there, and its length
        self.closes: list[int] = []
        self.in_flight = False


class RemoteProposer:
    """Keeps one request in flight. While a late reply is outstanding, rounds get no draft here."""

    def __init__(self, network: Network, address: str, hello: Hello, vocab_size: int) -> None:
        self.connected = threading.Event()
        self._address = address
        self._channel = network.channel(address, client_options(address))
        self._hello = hello
        self._vocab_size = vocab_size
        self._ids = itertools.count(1)
        self._conversation: _Conversation | None = None  # set by the thread that reads
        threading.Thread(target=self._keep_connected, daemon=True).start()

    def open(self, sequence: Sequence) -> None:
        """The server hears of a sequence when it is first asked for a draft."""

    def close(self, sequence: Sequence) -> None:
        if (talk := self._conversation) and sequence in talk.told:
            talk.closes.append(talk.told.pop(sequence)[0])

    def catch_up(self) -> bool:
        if (talk := self._conversation) and talk.closes and self._is_free(talk):
            self._send(talk, {}, None)
        return False

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        talk = self._conversation
        if talk and talk.in_flight and deadline is None:
            self._receive(talk, None)
        if talk is None or not self._is_free(talk):
            return {}
        self._send(talk, asks, deadline)
        drafts = {draft.sequence_id: draft for draft in self._receive(talk, deadline).drafts}
        return {
            sequence: Tree.from_draft(draft, budget.tokens, self._vocab_size)
            for sequence, budget in asks.items()
            if sequence in talk.told
            and (draft := drafts.get(talk.told[sequence][0]))
            and draft.length == len(sequence.tokens)
        }

    def _is_free(self, talk: _Conversation) -> bool:
        if talk.in_flight:
            self._receive(talk, 0)  # a late answer is of no use
        return not talk.in_flight

    def _send(
        self, talk: _Conversation, asks: dict[Sequence, Budget], deadline: float | None
    ) -> None:
        request, size = ProposeRequest(closes=talk.closes), 0
        if deadline is not None:
            request.timeout_ns = max(0, int((deadline - time.monotonic()) * 1e9))
        for sequence, budget in asks.items():
            if sequence not in talk.told:
                if size >= OPEN_BYTES:
                    continue
                opening = request.opens.add()
                opening.CopyFrom(sequence.request)
                opening.sequence_id = next(self._ids)
                length = len(opening.prompt_token_ids) + len(opening.generated_token_ids)
                talk.told[sequence], size = (opening.sequence_id, length), size + opening.ByteSize()
            its_id, length = talk.told[sequence]
            new = sequence.tokens[length:]
            request.extensions.add(sequence_id=its_id, token_ids=new, budget=budget)
            talk.told[sequence] = (its_id, len(sequence.tokens))
        talk.closes, talk.in_flight = [], True
        talk.requests.put(request)

    def _receive(self, talk: _Conversation, deadline: float | None) -> ProposeResponse:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        with contextlib.suppress(queue.Empty):
            if (response := talk.responses.get(timeout=timeout)) is not None:
                talk.in_flight = False
                return response
        return ProposeResponse()

    def _keep_connected(self) -> None:
        last_problem = None
        while True:
            talk = _Conversation()
            talk.requests.put(ProposeRequest(hello=self._hello))
            call = DrafterServiceStub(self._channel).Propose(iter(talk.requests.get, None))
            problem: object = "it ended the stream"
            try:
                for response in call:
                    if self._conversation is None:
                        check_hello(self._hello, response.hello, "drafter")
                        self._conversation, last_problem = talk, None
                        self.connected.set()
                    elif talk.responses.empty():  # more than it was asked for is dropped
                        talk.responses.put(response)
            except grpc.RpcError as error:
                problem = error.details()
            except DraftmeshError as error:
                problem = error
            self._conversation = None
            call.cancel()
            talk.requests.put(None)
            talk.responses.put(None)
            if last_problem is None:
                log.warning("no drafts from %s: %s", self._address, one_line(problem))
            last_problem = problem
            time.sleep(_RETRY_SECONDS)
