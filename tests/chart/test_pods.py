"""The rendered pods' own commands and environment make a working mesh."""

import shutil

import grpc
import pytest

from chart.pods import Node
from draftmesh import Client
from draftmesh.runtime.transport import PEER_OPTIONS
from draftmesh.runtime.transport.health import is_serving
from support.certificates import write_certificates
from support.checkpoints import VOCAB_SIZE, edit_json, write_checkpoint
from support.kubernetes import fetch, render
from support.meshes import collect, eventually
from support.pooling import TEXTS, Local, write_encoder

PROMPT = [3 + 7 * number % (VOCAB_SIZE - 3) for number in range(100)]
SETTINGS = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "timeout": 120}
MODEL = {"name": "/models/tiny", "volume": {"persistentVolumeClaim": {"claimName": "models"}}}
SMALL = {"poolSize": "16Mi", "replicas": 1}
ALWAYS_DRAFT = {"draft-tokens": 4, "draft-timeout": "none"}
ON_CPU = {"device": "cpu"}


@pytest.fixture
def sources(target, tmp_path):
    """The Secrets and claims. The model has room for an answer that outlasts a signal."""
    model = shutil.copytree(target, tmp_path / "models" / "tiny")
    edit_json(model / "config.json", max_position_embeddings=1024)
    return tmp_path


def stop(pod):
    for process in pod.processes.values():
        process.terminate()
    for name, process in pod.processes.items():
        assert process.wait(60) == 0, pod.log(name)


def test_a_model_is_all_that_it_needs(sources):
    with Node(render(model=MODEL, verifier=SMALL), sources, sources) as node:
        node.start()
        assert node.pods.keys() == {"gateway-0", "verifier-0"}
        assert "tokens" in node.helm_test()
        [address] = node.endpoints("gateway", 8000)
        assert "/models/tiny" in fetch(f"http://{address}/v1/models")
        with Client(*node.endpoints("gateway", 50051)) as client:
            answer = collect(
                client.generate(PROMPT, **SETTINGS | {"max_tokens": 200}, draft_tokens=4)
            )
        assert answer.speculation.accepted > 0


def test_an_embedding_model_runs_beside_the_model(sources):
    (folder := sources / "models" / "embed").mkdir()
    entry = {"id": "embed", "name": "/models/embed", "verifier": {"poolSize": "1Mi"}}
    expected = Local(write_encoder(folder)).embed().tolist()
    with Node(render(model=MODEL, verifier=SMALL, models=[entry]), sources, sources) as node:
        node.start()
        with Client(*node.endpoints("gateway", 50051)) as client:
            eventually(
                lambda: "embed" in fetch(f"http://{node.endpoints('gateway', 8000)[0]}/v1/models")
            )
            assert [each.values[:] for each in client.embed(TEXTS).embeddings] == expected
        stop(node.pods["embed-verifier-0"])


def test_a_pod_whose_gpu_does_not_work_does_not_serve(sources):
    hidden = [{"name": "CUDA_VISIBLE_DEVICES", "value": ""}]
    objects = render(model=MODEL, verifier=SMALL | {"gpus": 1, "env": hidden})
    del objects["Deployment"]["gateway"]
    with Node(objects, sources, sources) as node, pytest.raises(AssertionError, match=r"CUDA|cuda"):
        node.start()


def test_one_container_drafts_and_verifies_and_drains(sources):
    objects = render(
        "one-gpu",
        model=MODEL,
        gateway={"flags": {"failover-timeout": "1s"}},  # no other verifier will come
        verifier=SMALL | {"flags": ALWAYS_DRAFT | ON_CPU},
        drafter=SMALL | {"model": MODEL["name"], "flags": ON_CPU},
        kvcache={"flags": ON_CPU},
    )
    with Node(objects, sources, sources) as node:
        node.start()
        with Client(*node.endpoints("gateway", 50051)) as client:
            whole = collect(client.generate(PROMPT, **SETTINGS | {"max_tokens": 600}))
            assert whole.speculation.accepted > 100
            stream = client.generate(PROMPT, **SETTINGS | {"max_tokens": 600})
            first = next(stream)
            stop(node.pods["verifier-0"])
            assert collect([first, *stream]) == whole
        assert not list((node.pods["verifier-0"].folder / "pools").iterdir())


def test_disaggregated_with_a_key_and_tls_throughout(sources):
    flags = ALWAYS_DRAFT | {"max-model-len": 512, "tensor-parallel-size": 2}
    objects = render(
        "deepseek-disaggregated",
        model=MODEL,
        verifier=SMALL | {"gpus": 0, "flags": flags},
        prefill=SMALL | {"gpus": 0},
        drafter=SMALL | {"model": MODEL["name"]},
    )
    with Node(objects, sources, sources) as node:
        front = write_certificates(sources / "draftmesh-front-tls", node.pods["gateway-0"].address)
        write_certificates(sources / "draftmesh-mesh-tls", "draftmesh")
        (sources / "draftmesh-api-key").mkdir()
        (sources / "draftmesh-api-key" / "api-key").write_text("old,new")
        node.start()
        assert "tokens" in node.helm_test()

        [address], authority = node.endpoints("gateway", 50051), str(front / "ca.crt")
        with Client(address, api_key="new", tls=authority) as client:
            answer = collect(client.generate(PROMPT, **SETTINGS))
        assert answer.usage.handoffs.outcomes == {"done": 1}
        assert answer.usage.handoffs.moved_blocks == {"grpc": len(PROMPT) // 16}
        assert answer.speculation.accepted > 0

        [web] = node.endpoints("gateway", 8000)
        assert "/models/tiny" in fetch(f"https://{web}/v1/models", key="old", authority=authority)
        with pytest.raises(OSError, match="401"):
            fetch(f"https://{web}/v1/models", key="wrong", authority=authority)

        for pod in node.pods.values():
            for name, port in pod.ports.items():
                if name.endswith("-admin"):
                    assert "draftmesh_" in fetch(f"http://{pod.address}:{port}/metrics")
        [verifier] = node.endpoints("verifier", 50052)
        with grpc.insecure_channel(verifier, PEER_OPTIONS) as channel:
            assert not is_serving(channel)
        for pod in node.pods.values():
            stop(pod)


@pytest.mark.slow
def test_groups_of_two_pods_hand_off_and_drain(sources):
    objects = render(
        model=MODEL,
        verifier=SMALL | {"hosts": 2, "flags": ALWAYS_DRAFT},
        prefill=SMALL | {"enabled": True},
        drafter={"withVerifier": True, "model": MODEL["name"], "poolSize": "16Mi"},
        kvcache={"disk": {"enabled": True}},
    )
    with Node(objects, sources, sources) as node:
        node.start()
        with Client(*node.endpoints("gateway", 50051)) as client:
            answer = collect(client.generate(PROMPT, **SETTINGS))
        assert answer.usage.handoffs.moved_blocks == {"grpc": len(PROMPT) // 16}
        assert answer.speculation.accepted > 0
        workers = [pod for name, pod in node.pods.items() if name.endswith("-1")]
        assert len(workers) == 2
        for pod in workers:
            stop(pod)
            assert len(list(pod.folder.rglob("*.kv"))) >= len(PROMPT) // 16


def test_two_models_share_a_gateway_that_outlasts_either(sources):
    write_checkpoint(sources / "models" / "other", "Qwen2")
    other = {"id": "b", "name": "/models/other", "gateway": {"flags": {"served-model-name": "b"}}}
    with Node(render(model=MODEL, verifier=SMALL, models=[other]), sources, sources) as node:
        node.start()
        assert node.pods.keys() == {"gateway-0", "verifier-0", "b-verifier-0"}
        with Client(*node.endpoints("gateway", 50051)) as client:
            first, b = (collect(client.generate(PROMPT, **SETTINGS, model=m)) for m in ("", "b"))
            assert first != b
            stop(node.pods["verifier-0"])
            assert collect(client.generate(PROMPT, **SETTINGS, model="b")) == b
            assert node.pods["gateway-0"].passes("readinessProbe")
