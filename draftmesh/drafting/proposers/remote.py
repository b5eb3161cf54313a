"""`grpc:HOST:PORT`: another DrafterService server. Its replies are untrusted, and validated."""

import logging
import queue
import threading
import time
from collections import defaultdict, deque
from dataclasses import replace
from statistics import median_high

import grpc

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.client import DrafterClient
from draftmesh.drafting.proposer import Ask, Sequence, TreeProposer
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.tree import ROOT, Tree
from draftmesh.errors import DraftmeshError, one_line
from draftmesh.runtime.transport import check_hello, client_options
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Budget, Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse
from draftmesh.v1.drafter_pb2_grpc import DrafterServiceStub

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_GRACE_SECONDS = 2  # at the start, so that the first requests do not miss a server that is there
_LEARNING_RATE = 0.05
_LEAST_GAIN = 0.03  # tokens a round: a server that answers this fast is always waited for
_Reply = tuple[ProposeResponse, float]  # with the time of its arrival


class _Conversation:
    """One stream, and what the server has been told on it."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[ProposeRequest | None] = queue.SimpleQueue()
        self.responses: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        self.client = DrafterClient[Sequence](lambda sequence, length: sequence.tokens[length:])
        self.sent = 0.0  # when the request in flight was


class RemoteProposer(TreeProposer[Sequence]):
    """Keeps one request in flight, and holds a round up for the reply only while that pays.

    The verifier judges our service as a whole, so it would drop the other proposers along with a
    slow server. A server that is not waited for is still asked: its late drafts are re-rooted,
    and they show when it pays again.
    """

    def __init__(self, network: Network, address: str, hello: Hello, vocab_size: int) -> None:
        super().__init__("remote")
        self._connected = threading.Event()
        self._address = address
        self._channel = network.channel(address, client_options(address))
        self._hello = hello
        self._vocab_size = vocab_size
        self._latencies = deque([0.0], maxlen=5)  # of the latest replies, in seconds
        self._gain = 1.0  # accepted tokens a draft, on average
        self._promised = 1.0  # and by the server's own estimates
        # Drafts whose outcome is still open, oldest first, with the lengths that they extend.
        self._pending: dict[Sequence, list[tuple[int, Tree]]] = defaultdict(list)
        self._conversation: _Conversation | None = None  # set by the thread that reads
        threading.Thread(target=self._keep_connected, daemon=True).start()

    @classmethod
    def create(cls, context: Context) -> list["RemoteProposer"]:
        network, size = Network(context.options.mesh_tls_dir), context.vocabulary.size
        addresses = context.options.drafters.arguments("grpc")
        remotes = [cls(network, address, context.hello, size) for address in addresses]
        for remote in remotes:
            remote._connected.wait(_GRACE_SECONDS)
        return remotes

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        self._pending.pop(sequence, None)
        if talk := self._conversation:
            talk.client.close(sequence)

    def work_ahead(self) -> bool:
        if (talk := self._conversation) and talk.client.unsent and self._is_free(talk):
            self._send(talk, {}, None)
        return False

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        talk, budgets = self._conversation, {ask.sequence: ask.budget for ask in asks}
        if talk and talk.client.in_flight and deadline is None:
            self._receive(talk, None)
        if talk and self._is_free(talk):
            self._send(talk, budgets, deadline)
            self._receive(talk, None if deadline is None else self._patience(budgets, deadline))
        for sequence, budget in budgets.items():
            tree = self._score_pending(sequence)
            self.set_tree(sequence, self._discounted(tree) if is_priced(budget) else tree)

    def _discounted(self, tree: Tree) -> Tree:
        """Or a server that is sure and wrong would crowd out the later proposers."""
        trust = min(1, (self._gain + _LEAST_GAIN) / (self._promised + _LEAST_GAIN))
        nodes = zip(tree.parents, tree.acceptance, strict=True)
        return replace(tree, acceptance=[a * trust if p == ROOT else a for p, a in nodes])

    def _patience(self, asks: dict[Sequence, Budget], deadline: float) -> float:
        """Seconds to wait: what the drafts should save, or 0 if the server tends to take longer."""
        left = max(0, deadline - time.monotonic())
        # A fixed budget puts no price on a token, but a deadline is about a step's time.
        token_seconds = sum(budget.token_ns / 1e9 or left for budget in asks.values())
        patience = min(left, max(_LEAST_GAIN, self._gain) * token_seconds)
        return patience if median_high(self._latencies) < patience else 0

    def _score_pending(self, sequence: Sequence) -> Tree:
        """Scores the drafts that the sequence has left. Returns the rest of the newest other."""
        rest, pending = Tree(), self._pending.pop(sequence, [])
        for length, tree in pending:
            if below := tree.below(sequence.tokens[length:]):
                rest = below
                self._pending[sequence].append((length, tree))
            else:
                accepted = len(tree.path(sequence.tokens[length:]))
                self._gain += _LEARNING_RATE * (accepted - self._gain)
                self._promised += _LEARNING_RATE * (sum(tree.path_probs()) - self._promised)
        return rest

    def _is_free(self, talk: _Conversation) -> bool:
        if talk.client.in_flight:
            self._receive(talk, 0)
        return not talk.client.in_flight

    def _send(
        self, talk: _Conversation, asks: dict[Sequence, Budget], deadline: float | None
    ) -> None:
        for sequence, budget in asks.items():
            talk.client.ask(sequence, budget)
        talk.sent = time.monotonic()
        timeout_ns = None if deadline is None else max(0, int((deadline - talk.sent) * 1e9))
        if request := talk.client.next_request(timeout_ns):
            talk.requests.put(request)

    def _receive(self, talk: _Conversation, timeout: float | None) -> None:
        try:
            reply = talk.responses.get(timeout=timeout)
        except queue.Empty:
            return
        if reply is None:  # the stream has ended
            talk.responses.put(None)
            return
        response, arrived = reply
        if drafts := talk.client.drafts(response):
            self._latencies.append(arrived - talk.sent)
        for sequence, budget, draft in drafts:
            if talk.client.is_open(sequence):
                tree = Tree.from_draft(draft, budget.tokens, self._vocab_size)
                self._pending[sequence].append((draft.length, tree))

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
                        self._connected.set()
                    elif talk.responses.empty():  # more than it was asked for is dropped
                        talk.responses.put((response, time.monotonic()))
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
