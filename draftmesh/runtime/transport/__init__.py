"""The gRPC settings and the handshake that all services share."""

from collections.abc import Sequence

from draftmesh.errors import DraftmeshError
from draftmesh.v1.common_pb2 import Hello, Lease, Open

PROTOCOL_VERSION = 1
# A message takes no further Open past this size, and a worker no further message between two
# steps. Opening sequences takes time by their size, and the running ones wait meanwhile.
OPEN_BYTES = 32 << 10
MAX_PIXEL_BYTES = 128 << 20  # of an Open's images
Options = Sequence[tuple[str, int | str]]

_MESSAGE_LIMIT = ("grpc.max_receive_message_length", 64 << 20)
# Ends a stream whose peer has vanished or is frozen, within 30 s.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # newer releases go by this one
    ("grpc.http2.max_pings_without_data", 0),  # or an idle stream gets only two
]
SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", _MESSAGE_LIMIT[1] + MAX_PIXEL_BYTES),
    *_KEEPALIVE,
    # By default, gRPC disconnects a client that pings more than once in five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default, calls past the thousandth of a burst are dropped before we can refuse them.
    ("grpc.server.max_pending_requests", 16_384),
    ("grpc.server.max_pending_requests_hard_limit", 16_384),
    ("grpc.so_reuseport", 0),  # or two servers could share a port
]
_NO_PROXY = ("grpc.enable_http_proxy", 0)
# Services start in any order and restart, and gRPC's own back-off grows to two minutes.
_BACKOFF = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 250)]
PEER_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # one step's logprobs can be large
    *_KEEPALIVE,
    *_BACKOFF,
    _NO_PROXY,
]


def client_options(target: str) -> list[tuple[str, int]]:
    """For a server, or a proxy, that may not allow our pings."""
    # gRPC would send even a loopback address to the environment's proxy.
    local = target.startswith(("127.", "localhost:", "[::1]:"))
    rare_pings = ("grpc.keepalive_time_ms", 310_000)  # as gRPC's defaults allow
    return [_MESSAGE_LIMIT, rare_pings, *_BACKOFF, *([_NO_PROXY] if local else [])]


def check_hello(ours: Hello, theirs: Hello, peer: str) -> None:
    if theirs.protocol_version != ours.protocol_version:
        raise DraftmeshError(
            f"the {peer} speaks protocol version {theirs.protocol_version}, not "
            f"{ours.protocol_version}; run one release of draftmesh for all services"
        )
    if len({ours.vocabulary_fingerprint, theirs.vocabulary_fingerprint} - {""}) > 1:
        raise DraftmeshError(
            f"the {peer} has another vocabulary; start all services with the same MODEL"
        )


def dropped_fingerprints(before: Hello, after: Hello) -> set[str]:
    """Those of the model and its adapters that a verifier's change takes away."""
    old, new = ({each.model_fingerprint, *each.adapters.values()} for each in (before, after))
    return old - new


def answering_fingerprint(request: Open) -> str:
    return request.adapter_fingerprint or request.model_fingerprint


def lease_seconds(lease: Lease) -> float:
    """The lease's duration, clamped to a valid gRPC timeout, since it comes from a peer."""
    return min(3600, max(0, lease.duration_ns / 1e9))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
