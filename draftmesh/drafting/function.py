"""Makes a drafter of a Python function."""

import logging
import operator
import os
import time
from collections.abc import Callable, Iterable
from itertools import islice

from draftmesh.config.options import InnerOptions
from draftmesh.config.values import with_home
from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposer import Ask, Sequence, TreeProposer
from draftmesh.drafting.tree import MAX_SOURCE_CHARACTERS, Tree
from draftmesh.runtime.limits import check_token_ids
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello

log = logging.getLogger(__name__)

Propose = Callable[[list[int], int], Iterable[int] | None]
_ANY_VOCABULARY = 2**31
_LEARNING_RATE = 0.02


class FunctionProposer(TreeProposer[Sequence]):
    """Wraps a user's function, and tracks its acceptance rate so that budgets can trim drafts."""

    def __init__(self, propose: Propose, source: str) -> None:
        super().__init__(source)
        self._propose = propose
        self._acceptance = 0.7

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        for ask in asks:
            if deadline is not None and time.monotonic() > deadline:
                break
            chain = Tree()
            for token in self._call(ask.sequence.tokens, ask.budget.tokens):
                chain.add(len(chain) - 1, token, self._acceptance, self.name)
            self.set_tree(ask.sequence, chain)

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        for depth, outcome in enumerate(new_tokens):
            for token, _, _ in self.guess(sequence, tuple(new_tokens[:depth])):
                self._acceptance += _LEARNING_RATE * ((token == outcome) - self._acceptance)
        super().advance(sequence, new_tokens)

    def _call(self, tokens: list[int], count: int) -> list[int]:
        try:
            given = self._propose(list(tokens), count)
            guesses = [] if given is None else [*map(operator.index, islice(given, count))]
            check_token_ids("token ids", guesses, _ANY_VOCABULARY)
        except Exception:
            log.exception("the drafter's function failed, so this step has no draft")
            return []
        return guesses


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
    folder = mesh_tls_dir and os.path.expanduser(mesh_tls_dir)  # noqa: PTH111
    options = InnerOptions(listen=with_home(address), mesh_tls_dir=folder)
    engine.serve(Hello(protocol_version=PROTOCOL_VERSION), options)
