from itertools import compress
from queue import SimpleQueue

import pytest

from draftmesh.config.options import GatewayOptions
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello, Open, Sampling
from draftmesh.v1.drafter_pb2 import ProposeResponse
from draftmesh.v1.gateway_pb2 import Usage
from draftmesh.v1.verifier_pb2 import Heartbeat, VerifyResponse
from gateway.routing import Relay


@pytest.mark.parametrize(
    ("greeted", "no_drafter", "told"),
    [
        ([], True, []),
        ([True], False, [True]),
        ([False], False, [False]),
        ([False, True], False, [False, True]),
    ],
)
def test_a_sequence_goes_only_to_a_drafter_that_has_greeted(greeted, no_drafter, told):
    addresses = tuple(f"drafter:{number}" for number in range(len(greeted)))
    hello = Hello(protocol_version=PROTOCOL_VERSION, max_model_len=64, max_num_seqs=4)
    relay = Relay(hello, GatewayOptions(model="toy", drafter_address=addresses))
    [verifier], drafters = relay.decoders.links.values(), map(relay.drafters.links.get, addresses)
    verifier.received(VerifyResponse(hello=hello))
    verifier.received(VerifyResponse(heartbeat=Heartbeat()))
    for drafter in compress(drafters, greeted):
        drafter.received(ProposeResponse(hello=hello))
    sampling = Sampling(n=1, max_tokens=4)
    request = Open(prompt_token_ids=[1], sampling=sampling)
    relay.open(request, b"", SimpleQueue(), Usage(), relay.fingerprint(""))
    assert verifier.next_request().opens[0].no_drafter == no_drafter
    assert [bool(relay.drafters.links[each].next_request()) for each in addresses] == told
