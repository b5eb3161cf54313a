from draftmesh.config.options import InnerOptions
from draftmesh.drafting.engine import Engine
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.interface import PROPOSE
from draftmesh.runtime.transport.streams import serving_streams
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse


def serve(engine: Engine, hello: Hello, options: InnerOptions) -> None:
    inbox = Inbox[ProposeRequest, ProposeResponse]()
    with serving_streams(options, PROPOSE, hello, inbox, Health()):
        engine.run(inbox)
