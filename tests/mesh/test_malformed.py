"""Whatever comes to a frontend or a service, it answers or names the fault, and goes on serving."""

import json
import queue
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import grpc
import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1 import drafter_pb2_grpc, gateway_pb2, kvcache_pb2, verifier_pb2_grpc
from draftmesh.v1.common_pb2 import Draft, Hello, Sampling
from draftmesh.v1.drafter_pb2 import Extension, ProposeRequest
from draftmesh.v1.verifier_pb2 import VerifyRequest
from gateway.frontends.openai import schema
from support.fakes import opening
from support.fuzzing import json_values, seeded, some_of, spoiled
from support.kvcaches import start_kvcache

HUNG_SECONDS = 20  # not a measure of speed: `make isolation` has that
HELLO = Hello(protocol_version=PROTOCOL_VERSION)
CHAT = [{"role": "user", "content": "Hi"}]
opens = st.tuples(spoiled(opening([5, 6, 7], max_tokens=4)), spoiled(Sampling(max_tokens=4)))


@pytest.fixture
def target_of(mesh):
    """Gives a channel to a service. Afterwards none has restarted, and an answer is as before."""
    ask = {"temperature": 0, "max_tokens": 8, "logprobs": 1}
    processes, expected, channels = dict(mesh.processes), mesh.ask("Hi", **ask), []

    def connect(name):
        channels.append(grpc.insecure_channel(mesh.local.addresses[name]))
        return channels[-1]

    yield connect
    for channel in channels:
        channel.close()
    assert mesh.ask("Hi", **ask) == expected
    assert all(process.poll() is None for process in processes.values())


@contextmanager
def refusals(*codes):
    try:
        yield
    except grpc.RpcError as error:
        assert error.code() in codes and error.details(), error


@pytest.mark.parametrize(
    "good",
    [
        gateway_pb2.GenerateRequest(prompt="Hi", sampling={"max_tokens": 2}),
        gateway_pb2.GenerateRequest(messages=CHAT, sampling={"max_tokens": 2}),
        gateway_pb2.TokenizeRequest(messages=CHAT),
        gateway_pb2.DetokenizeRequest(),
    ],
    ids=["prompt", "chat", "tokenize", "detokenize"],
)
def test_the_grpc_frontend(target_of, good):
    name = good.DESCRIPTOR.name.removesuffix("Request")
    method = target_of("gateway").unary_stream(f"/draftmesh.v1.GatewayService/{name}")

    @seeded
    @given(spoiled(good).map(type(good).SerializeToString) | st.binary(max_size=8))
    def send(request):
        with refusals(StatusCode.INVALID_ARGUMENT):
            assert list(method(request, timeout=HUNG_SECONDS))

    send()


@pytest.mark.parametrize(
    ("path", "shape", "good"),
    [
        ("v1/completions", schema.CompletionBody, {"prompt": "Hi", "max_tokens": 2}),
        ("v1/chat/completions", schema.ChatBody, {"messages": CHAT, "max_tokens": 2}),
        ("tokenize", schema.TokenizeBody, {"messages": CHAT}),
        ("detokenize", schema.DetokenizeBody, {"tokens": [5]}),
    ],
    ids=["completions", "chat", "tokenize", "detokenize"],
)
def test_the_http_frontend(mesh, target_of, path, shape, good):
    changed = some_of(dict.fromkeys(shape.model_fields, json_values), most=2).map(good.__or__)
    bodies = (changed | changed | json_values).map(lambda body: json.dumps(body).encode())

    @seeded
    @given(bodies | st.binary(max_size=8))
    def send(body):
        try:
            assert (
                b"server_error"
                not in urlopen(f"{mesh.local.url}/{path}", body, HUNG_SECONDS).read()
            )
        except HTTPError as error:
            assert error.code in (400, 404) and json.load(error)["error"]["message"]

    send()


@contextmanager
def stream(method, hello):
    requests = queue.SimpleQueue()
    requests.put(hello)
    responses = method(iter(requests.get, None), timeout=HUNG_SECONDS)
    try:
        assert next(responses).HasField("hello")
        yield requests.put, responses
    finally:
        requests.put(None)
        responses.cancel()


def test_the_verifier(target_of):
    verify = verifier_pb2_grpc.VerifierServiceStub(target_of("verifier")).Verify
    draft = Draft(sequence_id=1, length=4, token_ids=[5], parents=[-1], acceptance=[1], sources="x")

    @seeded
    @given(opens, spoiled(draft))
    def send(pair, draft):
        request, sampling = pair
        request.sampling.MergeFrom(sampling)
        request.sampling.max_tokens = min(8, request.sampling.max_tokens)
        with stream(verify, VerifyRequest(hello=HELLO)) as (put, responses):
            put(VerifyRequest(opens=[request], closes=[99], drafts=[draft]))
            for update in (update for response in responses for update in response.updates):
                if update.finish_reason or update.refusal or update.declined or update.lease.id:
                    return
                length = len(request.prompt_token_ids) + len(request.generated_token_ids)
                put(VerifyRequest(drafts=[draft]))
                for more in range(9):  # whichever it is waiting for
                    put(
                        VerifyRequest(
                            drafts=[{"sequence_id": update.sequence_id, "length": length + more}]
                        )
                    )
            pytest.fail("the stream ended")

    send()


def test_the_drafter(target_of):
    propose = drafter_pb2_grpc.DrafterServiceStub(target_of("drafter")).Propose
    extension = Extension(sequence_id=1, token_ids=[5], budget={"tokens": 3})

    @seeded
    @given(opens, spoiled(extension), spoiled(ProposeRequest()))
    def send(pair, extension, other):
        request, sampling = pair
        request.sampling.MergeFrom(sampling)
        with stream(propose, ProposeRequest(hello=HELLO)) as (put, responses):
            for message in (ProposeRequest(opens=[request], extensions=[extension] * 2), other):
                put(message)
                assert len(next(responses).drafts) <= len(message.extensions)

    send()


def test_a_worker_refuses_a_stream_that_does_not_greet_it(target_of):
    for name, path in [
        ("verifier", "VerifierService/Verify"),
        ("drafter", "DrafterService/Propose"),
    ]:
        method = target_of(name).stream_stream(f"/draftmesh.v1.{path}")
        for first, cause in [(b"", "protocol version 0"), (b"\xff", "deserializing")]:
            with pytest.raises(grpc.RpcError, match=cause):
                list(method(iter([first]), timeout=HUNG_SECONDS))


def test_the_kvcache_service(tmp_path):
    with (
        start_kvcache(tmp_path, 4096) as service,
        service.attach(256) as attachment,
    ):
        writer, lease = attachment._writer, attachment.lend([])
        goods = [
            kvcache_pb2.DescribePoolRequest(name="target"),
            kvcache_pb2.LookupRequest(writer=writer),
            kvcache_pb2.AcquireRequest(writer=writer, count=1),
            kvcache_pb2.PublishRequest(writer=writer, blocks=[0], keys=[b"a"]),
            kvcache_pb2.ReleaseRequest(writer=writer, blocks=[1]),
            kvcache_pb2.LendRequest(writer=writer),
            kvcache_pb2.PullRequest(writer=writer, lease=lease),
            kvcache_pb2.DescribeLeaseRequest(lease=lease),
            kvcache_pb2.ReadLeaseRequest(lease=lease),
            kvcache_pb2.EndLeaseRequest(lease=lease),
        ]

        @seeded
        @given(st.lists(st.one_of(map(spoiled, goods)), min_size=4, max_size=8))
        def send(requests):
            for request in requests:
                method = getattr(service.stub, request.DESCRIPTOR.name.removesuffix("Request"))
                with refusals(
                    StatusCode.INVALID_ARGUMENT,
                    StatusCode.NOT_FOUND,
                    StatusCode.FAILED_PRECONDITION,
                    StatusCode.RESOURCE_EXHAUSTED,
                ):
                    response = method(request, timeout=HUNG_SECONDS)
                    with suppress(TypeError):
                        list(response)
            assert service.describe().total_blocks == 16  # and it passes its audit

        send()
