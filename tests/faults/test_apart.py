"""Services on TCP, with no `serve` to look after them."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from urllib.error import HTTPError
from urllib.request import urlopen

import grpc

from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.drafter_pb2 import ProposeResponse
from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh.v1.gateway_pb2_grpc import GatewayServiceStub
from support.certificates import write_certificates
from support.commands import free_address
from support.meshes import collect, eventually
from support.scraping import scrape
from support.services import Apart

PROMPT = [*range(10, 50)] * 2
OPTIONS = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "timeout": 60}


def status(url):
    try:
        return urlopen(url, timeout=10).status
    except HTTPError as error:
        return error.code


def test_they_start_in_any_order_over_mutual_tls_and_share_a_drafter(target, tmp_path):
    ours = write_certificates(tmp_path / "ours", "draftmesh")
    theirs = write_certificates(tmp_path / "theirs", "draftmesh")
    (theirs / "ca.crt").write_bytes((ours / "ca.crt").read_bytes())  # they trust us; we do not them
    verifier, prefill, drafter, cache, prefill_cache, admin = (free_address() for _ in range(6))
    workers = [f"--verifier-address={verifier}", f"--drafter-address={drafter}"]
    with Apart(target, tmp_path, f"--mesh-tls-dir={ours}") as mesh:
        gateways = [mesh.gateway(*workers, f"--prefill-address={prefill}"), mesh.gateway(*workers)]
        flags = ["--draft-tokens=3", "--draft-timeout=none", "--stall-timeout=2"]
        flags.append("--drafter=ngram")  # and so no lookups, which learn from the first answer
        decoder = mesh.verifier(verifier, cache, *flags, f"--admin-address={admin}")
        mesh.verifier(prefill, prefill_cache)
        mesh.start("drafter", target, f"--listen={drafter}")
        caches = [mesh.kvcache(each, "--kv-transport=grpc") for each in (cache, prefill_cache)]

        clients = [mesh.client(gateway) for gateway in gateways]
        for service in (verifier, prefill, drafter, cache):
            with Network(str(ours)).channel(service) as channel:
                eventually(lambda: is_serving(channel), seconds=60)
            for stranger in (Network(), Network(str(theirs))):
                with stranger.channel(service) as channel:
                    assert not is_serving(channel)

        def handed_off(salts=iter(range(999))):  # noqa: B008
            answer = collect(clients[0].generate(PROMPT, **OPTIONS, cache_salt=f"{next(salts)}"))
            return answer.usage.handoffs.moved_blocks.get("grpc") == 5

        eventually(handed_off)
        first, second = (collect(client.generate(PROMPT, **OPTIONS)) for client in clients)
        assert first == second and first.speculation == second.speculation
        assert first.speculation.drafted > 0
        assert scrape(f"http://{admin}")("draftmesh_drafted_tokens_total", source="ngram") > 0

        # A verifier that cannot go on says so, and one that loses its pool exits.
        assert status(f"http://{admin}/live") == status(f"http://{admin}/health") == 200
        caches[0].send_signal(signal.SIGSTOP)
        request = GenerateRequest(prompt_token_ids=PROMPT)
        with grpc.insecure_channel(gateways[0].address) as channel:
            call = GatewayServiceStub(channel).Generate(request)
            eventually(lambda: status(f"http://{admin}/live") == 503)
            call.cancel()
        caches[0].kill()
        assert decoder.wait(30) == 2
        assert "lost the KV-cache service" in decoder.stderr.read()


def test_a_drafter_that_sends_garbage_or_is_of_another_mesh_costs_only_speed(target, tmp_path):
    greetings, streams = [Hello(protocol_version=PROTOCOL_VERSION)], []

    def propose(requests, context):
        streams.append(greetings[-1])
        yield ProposeResponse(hello=streams[-1]).SerializeToString()
        yield from (b"\xff" for _ in islice(requests, 1, None))

    server = grpc.server(ThreadPoolExecutor(4))
    handlers = {"Propose": grpc.stream_stream_rpc_method_handler(propose)}
    server.add_registered_method_handlers("draftmesh.v1.DrafterService", handlers)
    verifier, cache, drafter = free_address(), free_address(), free_address()
    server.add_insecure_port(drafter)
    server.start()
    with Apart(target, tmp_path) as mesh:
        mesh.callback(server.stop, None)
        mesh.kvcache(cache)
        mesh.verifier(verifier, cache, "--draft-tokens=2")
        gateway = mesh.gateway(f"--verifier-address={verifier}", f"--drafter-address={drafter}")
        client = mesh.client(gateway)
        expected = collect(client.generate(PROMPT, **OPTIONS, draft_tokens=0))
        greetings.append(Hello(protocol_version=PROTOCOL_VERSION + 1))
        assert collect(client.generate(PROMPT, **OPTIONS)) == expected
        assert any("speaks protocol version" in line for line in gateway.stderr)
        assert collect(client.generate(PROMPT, **OPTIONS)) == expected
