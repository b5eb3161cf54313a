"""Makes a drafter of a Python function."""

import logging
import operator
import time
from collections.abc import Callable, Iterable
from itertools import islice

from draftmesh.config.options import InnerOptions
from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.server import serve
from draftmesh.drafting.tree import MAX_SOURCE_CHARACTERS, Tree
from draftmesh.runtime.limits import check_token_ids
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Budget, Hello

log = logging.getLogger(__name__)

Propose = Callable[[list[int], int], Iterable[int] | None]
_ANY_VOCABULARY = 2**31
_LEARNING_RATE = 0.02


class FunctionProposer:
    """Wraps a user's function, and tracks its acceptance rate so that budgets can trim drafts."""

    def __init__(self, propose: Propose, source: str) -> None:
        self._propose = propose
        self._source = source
        self._acceptance = 0.7
        self._guessed: dict[Sequence, tuple[int, list[int]]] = {}  # start position, draft tokens

    def open(self, sequence: Sequence) -> None:
        pass

    def close(self, sequence: Sequence) -> None:
        self._guessed.pop(sequence, None)

    def catch_up(self) -> bool:
        return False

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        chains = {}
        for sequence, budget in asks.items():
            if deadline is not None and time.monotonic() > deadline:
                break
            self._learn(sequence)
            guesses = self._guess(sequence.tokens, budget.tokens)
            self._guessed[sequence] = (len(sequence.tokens), guesses)
            chains[sequence] = Tree()
            for depth, token in enumerate(guesses):
                chains[sequence].add(depth - 1, token, self._acceptance, self._source)
        return chains

    def _guess(self, tokens: list[int], count: int) -> list[int]:
        try:
            given = self._propose(list(tokens), count)
            guesses = [] if given is None else [*map(operator.index, islice(given, count))]
            check_token_ids("token ids", guesses, _ANY_VOCABULARY)
        except Exception:
            log.exception("the drafter's function failed, so this step has no draft")
            return []
        return guesses

    def _learn(self, sequence: Sequence) -> None:
        start, guesses = self._guessed.get(sequence, (0, []))
        for guess, token in zip(
            guesses, sequence.tokens[start : start + len(guesses)], strict=False
        ):
            self._acceptance += _LEARNING_RATE * ((guess == token) - self._acceptance)
            if guess != token:
                break


def serve_drafter(
    propose: Propose,
    address: str = "127.0.0.1:50060",
    source: str = "custom",
    mesh_tls_dir: str | None = None,
) -> None:
    """Serves drafts to `draftmesh serve MODEL --drafter grpc:ADDRESS`, until it is interrupted.

    `propose(token_ids, max_tokens)` gets the prompt and the answer so far, and returns its guess
    at the next token ids. It is called from this thread alone. `source` labels them in the usage.
    """
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise ValueError(f"source must have {MAX_SOURCE_CHARACTERS} characters at most")
    engine = Engine([FunctionProposer(propose, source)], _ANY_VOCABULARY)
    options = InnerOptions(listen=address, mesh_tls_dir=mesh_tls_dir)
    serve(engine, Hello(protocol_version=PROTOCOL_VERSION), options)
