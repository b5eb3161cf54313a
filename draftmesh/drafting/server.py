from collections.abc import Iterator
from functools import partial

import grpc

from draftmesh.config.options import InnerOptions
from draftmesh.drafting.engine import Engine
from draftmesh.runtime.transport import frames
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.server import serving
from draftmesh.v1 import drafter_pb2_grpc
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse


class _Servicer(Inbox[ProposeRequest, ProposeResponse], drafter_pb2_grpc.DrafterServiceServicer):
    def Propose(
        self, request_iterator: Iterator[ProposeRequest], context: grpc.ServicerContext
    ) -> Iterator[ProposeResponse]:
        return self.handle(request_iterator, context)


def serve(engine: Engine, hello: Hello, options: InnerOptions) -> None:
    servicer = _Servicer(hello, ProposeResponse(hello=hello))
    add_servicer = partial(drafter_pb2_grpc.add_DrafterServiceServicer_to_server, servicer)
    with (
        frames.serving(options, servicer, ProposeRequest.FromString),
        serving(options, add_servicer, Health()),
    ):
        engine.run(servicer)
