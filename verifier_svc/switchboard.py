"""Passes messages between gateways, which have no other way to each other. See PeerMessage."""

from draftmesh.runtime.transport.inbox import Stream
from draftmesh.v1.verifier_pb2 import PeerMessage, VerifyRequest, VerifyResponse

Gateway = Stream[VerifyResponse]


class Switchboard:
    def __init__(self) -> None:
        self._by_id: dict[str, Gateway] = {}

    def take(self, gateway: Gateway, request: VerifyRequest) -> None:
        if request.gateway_id:
            self.remove(gateway)
            self._by_id[request.gateway_id] = gateway
        for message in request.peer_messages:
            if receiver := self._by_id.get(message.receiver):
                receiver.send(VerifyResponse(peer_message=message))
            elif not message.is_reply:
                returned = PeerMessage(number=message.number, is_reply=True, undeliverable=True)
                gateway.send(VerifyResponse(peer_message=returned))

    def remove(self, gateway: Gateway) -> None:
        self._by_id = {id_: each for id_, each in self._by_id.items() if each is not gateway}
