import asyncio
from types import SimpleNamespace

import pytest

from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.verifier_pb2 import PeerMessage
from gateway.errors import Unavailable
from gateway.routing import peers
from gateway.routing.peers import Peers
from gateway.routing.verifier_link import VerifierLink


def test_large_messages_to_other_gateways_go_one_at_a_time_and_in_order():
    link = VerifierLink("verifier:1", Hello(), print, print, print, print, Peers(), False)
    link.up = True
    for number in range(3):
        link._send_to_peer(PeerMessage(number=number, body=bytes(1 << 20)))
    sent = [[each.number for each in r.peer_messages] for r in iter(link.next_request, None)]
    assert sent == [[0], [1], [2]]


UNKNOWN, KNOWN, SILENT = {"undeliverable": True}, {"body": b"it"}, None


def ask_through(*verifiers):
    """Each verifier is a list of its replies."""
    asker = Peers()

    def verifier(replies):
        def send(question):
            if fields := replies.pop(0):
                reply = PeerMessage(number=question.number, is_reply=True, **fields)
                asker.received(send, reply)

        return send

    for replies in verifiers:
        asker.connected(verifier(replies))
    return asyncio.run(asker.ask("other", b""))


def test_a_gateway_is_gone_only_if_no_verifier_knows_it(monkeypatch):
    monkeypatch.setattr(peers, "_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(peers, "_RECONNECT_SECONDS", 0)
    assert ask_through([UNKNOWN], [UNKNOWN]) is None
    assert ask_through([UNKNOWN], [SILENT], [KNOWN]) == b"it"
    for verifiers in ([], [[SILENT]], [[UNKNOWN], [SILENT]]):
        with pytest.raises(Unavailable):
            ask_through(*verifiers)


def test_a_gateway_gets_time_to_reach_a_verifier_that_has_just_started(monkeypatch):
    monkeypatch.setattr(peers, "_RECONNECT_SECONDS", 0.01)
    monkeypatch.setattr(peers, "time", SimpleNamespace(monotonic=lambda: 0))
    assert ask_through([UNKNOWN, KNOWN]) == b"it"
    assert ask_through([UNKNOWN, UNKNOWN]) is None
