"""Verifiers that differ in their adapters, as in a rolling update."""

from queue import SimpleQueue

import pytest

from draftmesh.config.options import GatewayOptions
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello, Open, Sampling
from draftmesh.v1.gateway_pb2 import Usage
from draftmesh.v1.verifier_pb2 import Heartbeat, VerifyResponse
from gateway.errors import Unavailable
from gateway.routing import Relay


def connect(link, **adapters):
    sizes = {"max_model_len": 64, "max_num_seqs": 64}
    hello = Hello(protocol_version=PROTOCOL_VERSION, adapters=adapters, **sizes)
    link.received(VerifyResponse(hello=hello))
    link.received(VerifyResponse(heartbeat=Heartbeat()))


def opened(link):
    request = link.next_request()
    return [(each.adapter, each.adapter_fingerprint) for each in request.opens] if request else []


def test_an_answer_goes_only_to_verifiers_with_its_version_of_the_adapter():
    options = GatewayOptions(model="toy", verifier_address=("first:1", "second:1"))
    relay = Relay(Hello(protocol_version=PROTOCOL_VERSION), options)
    first, second = relay.decoders.links.values()

    def ask(adapter, prefix):
        request = Open(prompt_token_ids=[1], sampling=Sampling(n=1, max_tokens=4), adapter=adapter)
        relay.open(request, prefix, SimpleQueue(), Usage(), relay.fingerprint(adapter))

    connect(first, a="old")
    connect(second, b="other")
    assert relay.adapters() == {"a": "old", "b": "other"}
    for number in range(8):
        ask("a", bytes([number]))
    assert (opened(first), opened(second)) == ([("a", "old")] * 8, [])

    first.disconnected()
    with pytest.raises(Unavailable):
        ask("a", b"")
    connect(first, a="new")
    assert (opened(first), opened(second)) == ([], [])
    second.disconnected()
    connect(second, a="old")
    assert (opened(first), opened(second)) == ([], [("a", "old")] * 8)
