"""What the chart renders agrees with the command line, and with itself."""

import os
import re
import signal
import subprocess
import tomllib
from importlib.metadata import version

import pytest
import yaml

from chart.layouts import COMMIT, LAYOUTS, MODEL, commands, own_containers, pods, rendered, services
from chart.pods import command_line
from draftmesh.config.options import target_pools
from draftmesh.config.values import byte_size
from support.kubernetes import CHART, EXAMPLES, HelmError, helm, render, selects
from support.meshes import eventually

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def port_of(address):
    return int(address.rpartition(":")[2])


def may_reach(objects, source, target, port):
    """By the network policies, whose peers here are pods of the release or strangers."""
    [policy] = [
        item["spec"]
        for item in objects["NetworkPolicy"].values()
        if selects(item["spec"]["podSelector"]["matchLabels"], target)
    ]
    return any(
        {"port": port} in rule["ports"]
        and (
            "from" not in rule
            or any(
                selects(peer["podSelector"]["matchLabels"], source)
                for peer in rule["from"]
                if "podSelector" in peer
            )
        )
        for rule in policy["ingress"]
    )


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_linter_passes(example):
    report = helm("lint", "--strict", CHART, f"--values={CHART}/examples/{example}.yaml")
    assert "0 chart(s) failed" in report


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("draftmesh")


def test_the_image_is_built_from_every_package():
    project = tomllib.loads((CHART.parent / "pyproject.toml").read_text())
    needed = [*project["tool"]["scikit-build"]["wheel"]["packages"], project["project"]["readme"]]
    sent = re.findall(r"^!(.+)", (CHART.parent / ".dockerignore").read_text(), re.M)
    assert {path.partition("/")[0] for path in needed} <= set(sent)


@every_layout
def test_ports_and_probes_are_where_the_services_listen(layout):
    for pod in pods(rendered(layout)).values():
        for container in own_containers(pod):
            listening = {}
            for name, options in commands(container).items():
                listening[f"{name}-admin"] = port_of(options.admin_address)
                if name == "gateway":
                    listening |= {"gateway-grpc": options.port, "gateway-http": options.http_port}
                else:
                    listening[f"{name}-grpc"] = port_of(options.listen)
                assert options.drain_timeout + 5 < pod["spec"]["terminationGracePeriodSeconds"]
            assert {p["name"]: p["containerPort"] for p in container["ports"]} == listening
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert container[probe]["httpGet"]["port"] == f"{container['name']}-admin"


@every_layout
def test_the_gateway_and_no_stranger_reaches_each_role(layout):
    objects = rendered(layout)
    gateway, stranger = pods(objects)["gateway"], {"metadata": {"labels": {}}}
    options = services(gateway)["gateway"]
    roles = set()
    for role in ("verifier", "prefill", "drafter"):
        for address in getattr(options, f"{role}_address"):
            roles.add(role)
            assert address.startswith(f"dns:mesh-{role}:")
            spec = objects["Service"][role]["spec"]
            assert spec["clusterIP"] == "None"
            [pod] = [pod for pod in pods(objects).values() if selects(spec["selector"], pod)]
            worker = services(pod)["drafter" if role == "drafter" else "verifier"]
            assert port_of(worker.listen) == port_of(address)
            assert may_reach(objects, gateway, pod, port_of(address))
            assert not may_reach(objects, stranger, pod, port_of(address))
    assert roles == objects["Service"].keys() - {"gateway"}
    assert ("drafter" in roles) == (layout not in ("defaults", "platform", "no drafter", "IPv6"))
    assert may_reach(objects, stranger, gateway, options.http_port)


@every_layout
def test_each_model_has_a_pool_that_fits_in_its_pod(layout):
    for pod in pods(rendered(layout)).values():
        running = services(pod)
        wanted = set(
            target_pools(running["verifier"].parallelism.pools if "verifier" in running else 0)
        )
        wanted |= (
            {"draft"} if "drafter" in running and running["drafter"].drafters.draft_model else set()
        )
        pools = running["kvcache"].pool if "kvcache" in running else ()
        assert {pool.name for pool in pools} == wanted
        if pools:
            size = sum(pool.size_bytes or 0 for pool in pools)
            gpus = (
                pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
            )
            size += (gpus * 512 - 16 << 20) * (gpus > 1)  # for NCCL
            [volume] = [v["emptyDir"] for v in pod["spec"]["volumes"] if v["name"] == "pools"]
            assert volume["medium"] == "Memory"
            assert size < byte_size(volume["sizeLimit"]) < size + (32 << 20)
            [owner] = [each for each in pod["spec"]["containers"] if "kvcache" in commands(each)]
            assert byte_size(owner["resources"]["requests"]["memory"]) > size


@every_layout
def test_a_pod_with_gpus_must_use_them(layout):
    for pod in pods(rendered(layout)).values():
        limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
        devices = {its.device for name, its in services(pod).items() if name != "gateway"}
        assert devices <= {"cuda" if "nvidia.com/gpu" in limits else "cpu"}


@pytest.mark.parametrize("name", ["/models/a b.Q4_K_M.gguf", "some/model-GGUF:Q4_K_M"])
def test_a_model_can_be_a_gguf_file(name):
    running = pods(render(model={"name": name}, drafter={"model": name}))
    assert {services(pod)[role].model for role, pod in running.items()} == {name}
    pinned = name if name.startswith("/") else f"{name}@{COMMIT}"
    assert services(running["drafter"])["drafter"].drafters.draft_model == pinned


def test_all_that_use_a_gpu_share_its_container():
    deployments = rendered("one-gpu")["Deployment"]
    assert deployments.keys() == {"gateway", "verifier"}
    [container] = pods(rendered("one-gpu"))["verifier"]["spec"]["containers"]
    assert commands(container).keys() == {"verifier", "drafter", "kvcache"}
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert deployments["verifier"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


@pytest.mark.parametrize(
    ("verifier", "pools"),
    [
        ({"gpus": 4}, ["target"]),
        (
            {"gpus": 1, "flags": {"tensor-parallel-size": 4, "data-parallel-attention": True}},
            ["target", "target1", "target2", "target3"],
        ),
    ],
)
def test_each_rank_gets_a_gpu_on_both_sides_of_a_hand_off(verifier, pools):
    both = pods(render(model=MODEL, verifier=verifier, prefill={"enabled": True, "gpus": 1}))
    for role in ("verifier", "prefill"):
        [container] = both[role]["spec"]["containers"]
        running = commands(container)
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
        assert running["verifier"].tensor_parallel_size == 4
        assert [pool.name for pool in running["kvcache"].pool] == pools


def test_only_verifiers_reach_a_prefill_nodes_blocks():
    objects = rendered("IPv6")
    prefill = pods(objects)["prefill"]
    cache = commands(prefill["spec"]["containers"][1], "fd00::1")["kvcache"]
    assert (cache.listen, cache.advertise_address) == ("[::]:50054", "[fd00::1]:50054")
    allowed = [
        name for name, pod in pods(objects).items() if may_reach(objects, pod, prefill, 50054)
    ]
    assert allowed == ["verifier"]


def test_helm_test_is_let_in_where_clients_are_listed():
    client = {"metadata": {"labels": {"app": "chat"}}}
    objects = render(
        "cpu", networkPolicy={"clients": [{"podSelector": {"matchLabels": {"app": "chat"}}}]}
    )
    gateway = pods(objects)["gateway"]
    sources = [client, objects["Pod"]["test"], pods(objects)["drafter"]]
    assert [may_reach(objects, pod, gateway, 50051) for pod in sources] == [True, True, False]


def test_an_autoscaler_alone_sets_its_workloads_replicas():
    objects = rendered("deepseek-disaggregated")
    [scaler] = objects["HorizontalPodAutoscaler"].values()
    assert scaler["spec"]["scaleTargetRef"]["name"] == "mesh-gateway"
    assert (scaler["spec"]["minReplicas"], scaler["spec"]["maxReplicas"]) == (2, 6)
    replicas = {name: item["spec"].get("replicas") for name, item in objects["Deployment"].items()}
    assert replicas == {"gateway": None, "verifier": 2, "prefill": 1, "drafter": 2}
    for name, pod in pods(objects).items():
        assert selects(objects["PodDisruptionBudget"][name]["spec"]["selector"]["matchLabels"], pod)


def test_secrets_go_only_where_they_are_used():
    objects = render(
        "cpu",
        model={"tokenSecret": {"name": "hub"}},
        gateway={"apiKeySecret": {"name": "keys"}, "tlsSecret": "front"},
    )
    seen = {
        container["name"]: [
            *(e["name"] for e in container["env"] if "secretKeyRef" in e.get("valueFrom", {})),
            *(m["name"] for m in container["volumeMounts"] if m["name"].endswith("tls")),
        ]
        for pod in pods(objects).values()
        for container in pod["spec"]["containers"]
    }
    assert seen == {
        "gateway": ["HF_TOKEN", "DRAFTMESH_API_KEY", "front-tls"],
        "verifier": ["HF_TOKEN"],
        "drafter": ["HF_TOKEN"],
        "kvcache": [],
    }


def test_values_reach_the_services_as_they_were_given():
    text = "{{ a }} \"b\" 'c' $(POD_IP) $$ `d` ; #\n- é: *"
    running = {
        name: services(pod)
        for name, pod in pods(
            render(
                model={"name": f"/models/{text}", "revision": "0123"},
                gateway={"flags": {"chat-template": text, "enable-prefix-caching": False}},
                kvcache={"flags": {"no-such-flag": None}},
                verifier={"gpus": 1, "flags": {"block-size": 32, "max-num-seqs": 2, "threads": 3}},
                prefill={"enabled": True, "flags": {"max-num-seqs": 10**7}},
                drafter={"flags": {"drafter": ["grpc:a:1", "grpc:b:2"]}},
            )
        ).items()
    }
    gateway, drafter = running["gateway"]["gateway"], running["drafter"]["drafter"]
    verifier, prefill = running["verifier"]["verifier"], running["prefill"]["verifier"]
    for options in (gateway, drafter, verifier, prefill):
        assert (options.model, options.revision) == (f"/models/{text}", "0123")
    assert (gateway.chat_template, gateway.enable_prefix_caching) == (text, False)
    assert drafter.drafter == ("ngram", "grpc:a:1", "grpc:b:2")
    assert (verifier.block_size, verifier.max_num_seqs) == (32, 2)
    assert (prefill.block_size, prefill.max_num_seqs) == (32, 10**7)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": {"name": ""}}, "set model.name"),
        ({"model": {"name": "--help"}}, "model.name"),
        ({"valuesVersion": 2}, "valuesVersion"),
        ({"verifier": {"replica": 2}}, "replica"),
        ({"verifier": {"poolSize": "2GB"}}, "poolSize"),
        ({"verifier": {"poolSize": "auto"}}, "auto is for GPUs"),
        ({"prefill": {"flags": {"tensor-parallel-size": 2}}}, "one layout on both sides"),
        ({"gateway": {"flags": {"api-key": "in the clear"}}}, "api-key"),
        (
            {"verifier": {"flags": {"max-num-seq": 2}}},
            "max-num-seq, which is not a flag",
        ),
        ({"prefill": {"flags": {"chat-template": "a"}}}, "put it in gateway.flags"),
        ({"image": {"digest": "latest"}}, "digest"),
        ({"verifier": {"hosts": 2, "flags": {"tensor-parallel-size": 3}}}, "a multiple of"),
        ({"gateway": {"grpcRoute": {"enabled": True}}}, "set gateway.grpcRoute.parentRefs"),
        ({"drafter": {"enabled": True, "ngram": False}}, "nothing to draft with"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(**{"model": MODEL} | values)


@pytest.mark.parametrize("ending", ["SIGTERM", "a service fails"])
def test_services_in_one_container_end_together(ending, tmp_path):
    """The slow one stands for a verifier: it is told once, and has the time that it needs."""
    [container] = pods(rendered("one-gpu"))["verifier"]["spec"]["containers"]
    slow = (
        'trap "echo told >> log" TERM; echo "$0" > log; until [ -e drained ]; do sleep 0.02; done'
    )
    quick = "touch up; until [ -e fail ]; do sleep 0.02; done; exit 3"
    text = "$HOME `id` 'a' *"
    arguments = ["sh", "-c", slow, text, ";", "sh", "-c", quick, ";"]
    command = command_line({"command": container["command"]}, {}) + arguments
    log = tmp_path / "log"
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        try:
            eventually(lambda: (tmp_path / "up").exists() and log.exists() and log.read_text())
            if ending == "a service fails":
                (tmp_path / "fail").touch()
            else:
                process.terminate()
            eventually(lambda: "told" in log.read_text())
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            (tmp_path / "drained").touch()
            assert process.wait(60) == (0 if ending == "SIGTERM" else 3)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert log.read_text() == f"{text}\ntold\n"
