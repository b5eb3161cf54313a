"""What a transport implements: both ends of a gateway's long-lived stream to a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol
from weakref import WeakSet

from draftmesh.runtime.transport.inbox import Heartbeat, Inbox, Request, Response, Stream
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeRequest, ProposeResponse
from draftmesh.v1.verifier_pb2 import VerifyRequest, VerifyResponse


@dataclass(frozen=True)
class Method(Generic[Request, Response]):
    peer: str  # who serves it, for messages
    service: str
    name: str
    request: type[Request]
    response: type[Response]


VERIFY = Method("verifier", "draftmesh.v1.VerifierService", "Verify", VerifyRequest, VerifyResponse)
PROPOSE = Method(
    "drafter", "draftmesh.v1.DrafterService", "Propose", ProposeRequest, ProposeResponse
)


@dataclass
class Worker(Generic[Request, Response]):
    """A transport greets each gateway with `hello`, and gives its requests to `inbox`."""

    method: Method[Request, Response]
    hello: Hello
    inbox: Inbox[Request, Response]
    heartbeat: Heartbeat[Response] | None
    streams: WeakSet[Stream[Response]] = field(default_factory=WeakSet)


@dataclass
class Caller(Generic[Request, Response]):
    """The gateway's side. A transport calls these from the event loop."""

    method: Method[Request, Response]
    hello: Hello
    received: Callable[[Response], None]  # the worker's greeting comes first
    next_request: Callable[[], Request | None]


class Connection(Protocol):
    """One stream of a `Caller`."""

    async def run(self) -> str | None:
        """Until the stream ends. Returns what went wrong, unless the worker is just not there.

        Raises what the caller's functions raise, and DraftmeshError if the worker refuses.
        """

    def write_soon(self) -> None:
        """Has `next_request` called once the stream can take a message."""

    def hang_up(self) -> None: ...
