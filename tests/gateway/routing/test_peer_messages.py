from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.verifier_pb2 import PeerMessage
from gateway.routing.peers import Peers
from gateway.routing.verifier_link import VerifierLink


def test_large_messages_to_other_gateways_go_one_at_a_time_and_in_order():
    link = VerifierLink("verifier:1", Hello(), print, print, print, print, Peers(), False)
    link.up = True
    for number in range(3):
        link._send_to_peer(PeerMessage(number=number, body=bytes(1 << 20)))
    sent = [[each.number for each in r.peer_messages] for r in iter(link.next_request, None)]
    assert sent == [[0], [1], [2]]
