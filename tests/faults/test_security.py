import signal
import ssl
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import grpc
import openai
import psutil
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from draftmesh import Client, join
from draftmesh.runtime.transport.health import is_serving
from support.certificates import write_certificates
from support.commands import fails_with, run
from support.meshes import eventually, start_mesh

KEYS = ["first-key", "second-key"]
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("front"), "127.0.0.1")


@pytest.fixture(scope="module")
def guarded(target, folder):
    tls = [f"--ssl-certfile={folder}/tls.crt", f"--ssl-keyfile={folder}/tls.key"]
    flags = [*tls, "--strict-fields", f"--allowed-origins={ORIGIN}"]
    with start_mesh(target, *flags, *(f"--api-key={key}" for key in KEYS)) as mesh:
        yield mesh


def test_the_grpc_door_needs_tls_and_a_key(guarded, folder):
    for key in KEYS:
        with Client(guarded.address, api_key=key, tls=folder / "ca.crt") as client:
            assert join(client.generate("Hi", max_tokens=2, ignore_eos=True)).finish_reason
    for key in (None, "first-ke", "first-key,second-key"):
        with Client(guarded.address, api_key=key, tls=folder / "ca.crt") as client:
            for call in (
                lambda: list(client.generate("Hi")),
                lambda: client.complete("Hi"),
                lambda: client.tokenize("Hi"),
                lambda: client.detokenize([5]),
                client.model_info,
            ):
                with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                    call()
    for tls in (False, True):  # the second trusts only public authorities
        with (
            Client(guarded.address, api_key=KEYS[0], tls=tls) as client,
            pytest.raises(grpc.RpcError, match="UNAVAILABLE"),
        ):
            client.model_info()
    trust = grpc.ssl_channel_credentials((folder / "ca.crt").read_bytes())
    with grpc.secure_channel(guarded.address, trust) as channel:
        assert is_serving(channel)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()


def test_vllms_protocol_needs_a_key_and_aborts_only_that_keys_requests(guarded):
    mine, other = ([("authorization", f"Bearer {key}")] for key in KEYS)
    request = vllm.GenerateRequest(
        request_id="a", text="Hi", sampling_params={"max_tokens": 2, "ignore_eos": True}
    )
    with grpc.insecure_channel(guarded.local.addresses["gateway"]) as channel:
        stub = VllmEngineStub(channel)
        assert stub.HealthCheck(vllm.HealthCheckRequest()).healthy
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            list(stub.Generate(request))
        guarded.processes["verifier"].send_signal(signal.SIGSTOP)
        try:
            answer, loads = stub.Generate(request, metadata=mine), vllm.GetLoadsRequest()
            eventually(lambda: stub.GetLoads(loads, metadata=mine).loads[0].num_total_reqs)
            stub.Abort(vllm.AbortRequest(request_ids=["a"]), metadata=other)
        finally:
            guarded.processes["verifier"].send_signal(signal.SIGCONT)
        assert [message.complete.finish_reason for message in answer] == ["length"]


def test_the_http_door_needs_tls_and_a_key(guarded, folder):
    trust, url = ssl.create_default_context(cafile=folder / "ca.crt"), guarded.local.url

    def status(path, authorization):
        try:
            return urlopen(
                Request(url + path, None, {"authorization": authorization}), context=trust
            ).status
        except HTTPError as error:
            return error.code

    paths = ["/v1/models", "/v1/completions", "/tokenize", "/metrics", "/health/../metrics", "/x"]
    for wrong in ("", "Bearer", "Bearer é", f"Basic {KEYS[0]}", KEYS[0]):
        assert {status(path, wrong) for path in paths} == {401}
    assert status("/health", "") == status("/dashboard", "") == 200
    assert status("/metrics", f"bearer  {KEYS[1]}") == 200

    def complete(key):
        transport = openai.DefaultHttpxClient(verify=trust)
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=transport) as client:
            return client.completions.create(model="", prompt="Hi", max_tokens=1)

    assert complete(KEYS[0]).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as refused:
        complete("wrong")
    assert refused.value.code == "invalid_api_key"


@pytest.fixture
def web(guarded, folder):
    trust = ssl.create_default_context(cafile=folder / "ca.crt")
    with openai.DefaultHttpxClient(base_url=guarded.local.url, verify=trust) as client:
        yield client


def test_only_an_allowed_origins_page_may_call_and_it_needs_the_key(web):
    def preflight(origin):
        asks = {"access-control-request-method": "POST", "origin": origin}
        asks["access-control-request-headers"] = "authorization"
        reply = web.options("/v1/completions", headers=asks)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert preflight(ORIGIN) == (200, ORIGIN)
    assert preflight("https://other.example") == (400, None)
    reply = web.get("/v1/models", headers={"origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert reply.headers["x-request-id"]


def test_strict_fields_refuses_an_unknown_field_but_not_a_harmless_one(web):
    def send(**fields):
        body = {"prompt": "Hi", "max_tokens": 1} | fields
        return web.post("/v1/completions", json=body, headers={"x-api-key": KEYS[0]})

    assert send(user="me", best_of=1).status_code == 200
    assert send(colour="red").json()["error"]["message"] == "colour: is not supported"


def test_the_command_line_is_such_a_client(guarded, folder, monkeypatch):
    command = ["generate", "Hi", f"--target={guarded.address}", f"--ssl-ca-certs={folder}/ca.crt"]
    fails_with("API key", *command)
    monkeypatch.setenv("DRAFTMESH_API_KEY", f"{KEYS[0]}\n")
    assert run(*command, "--max-tokens=2").returncode == 0


def test_only_the_gateway_is_on_the_network_and_no_command_line_has_a_key(guarded):
    for name, child in guarded.processes.items():
        process = psutil.Process(child.pid)
        assert not any(key in " ".join(process.cmdline()) for key in KEYS)
        listening = [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2 * (
            name == "gateway"
        )
    pool = guarded.pool().path
    for path in (pool, *(pool.rsplit("/", levels)[0] for levels in (1, 2))):
        assert not Path(path).stat().st_mode & 0o077


def test_bad_files_and_keys_are_refused_before_anything_starts(target, folder, tmp_path):
    other = write_certificates(tmp_path, "127.0.0.1")
    for pattern, *flags in [
        (
            "KEY_VALUES_MISMATCH",
            f"--ssl-certfile={folder}/tls.crt",
            f"--ssl-keyfile={other}/tls.key",
        ),
        ("give --ssl-certfile", f"--ssl-keyfile={folder}/tls.key"),
        ("No such file", f"--mesh-tls-dir={tmp_path}/none"),
        ("--api-key is malformed; expected printable", "--api-key=two words"),
        ("--api-key is malformed", "--api-key="),
    ]:
        fails_with(pattern, "serve", target, *flags)
