"""Verifiers that span hosts, each host in a network namespace."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file, save_file

from draftmesh import Client
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from support.certificates import write_certificates
from support.checkpoints import write_checkpoint
from support.deepseek import prompt_of
from support.drafters import Puppet
from support.hosts import Hosts
from support.meshes import collect, eventually, start_mesh
from support.services import Apart

pytestmark = pytest.mark.slow

FIXED = ["--threads=1", "--draft-tokens=4", "--draft-branches=2", "--draft-timeout=none"]
SETTINGS = {"max_tokens": 40, "temperature": 0.7, "seed": 3, "ignore_eos": True, "logprobs": 2}


def ask(client, prompt):
    return collect(client.generate(prompt, timeout=200, **SETTINGS))


def start_group(hosts, socket, model, *flags, common=()):
    """Two hosts. Their pools differ in size, and each copies blocks by gRPC."""
    group = SimpleNamespace(hosts=[hosts.add(), hosts.add()], nodes=[], address=f"unix:{socket}")
    for rank, host in enumerate(group.hosts):
        cache = f"{host.address}:50054"
        pool = [f"--pool=target={rank + 1}MiB", f"--shm-dir={socket.parent}"]
        host.start("kvcache", f"--listen={cache}", *pool, "--kv-transport=grpc", *common)
        place = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={group.hosts[0].address}"]
        place += [f"--kvcache-address={cache}", f"--listen={group.address}{rank or ''}"]
        group.nodes.append(host.start("verifier", model, *place, *flags, *common))
    return group


def await_serving(group):
    def serves():
        for node in group.nodes:
            assert node.poll() is None, node.stderr.read()
        return is_serving(channel)

    with Network().channel(group.address) as channel:
        eventually(serves, seconds=200)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_two_hosts_answer_as_one_hand_off_and_fail_over(trained, tmp_path, data_parallel):
    flags = [*FIXED, "--tensor-parallel-size=2", *["--data-parallel-attention"] * data_parallel]
    flags.append("--drafter=mtp")  # and so no lookups, whose drafts depend on earlier answers
    prompts = [prompt_of(trained, length, length) for length in (40, 70, 100, 131)]
    with start_mesh(trained, *flags) as mesh:
        expected = [ask(mesh.client, prompt) for prompt in prompts]
    assert sum(answer.speculation.accepted for answer in expected) > 40

    tls = [f"--mesh-tls-dir={write_certificates(tmp_path / 'tls', 'draftmesh')}"] * data_parallel
    with Hosts() as hosts, Apart(trained, tmp_path) as apart, ThreadPoolExecutor(4) as threads:
        first, second = (
            start_group(hosts, tmp_path / n, trained, *flags, common=tls) for n in "ab"
        )
        await_serving(first)
        await_serving(second)
        decoder = f"--verifier-address={first.address}"

        split = [f"--prefill-address={second.address}", "--min-prefill-tokens=16"]
        client = apart.client(apart.gateway(decoder, *split))
        answers = list(threads.map(lambda prompt: ask(client, prompt), prompts))
        assert answers == expected
        assert [a.speculation for a in answers] == [a.speculation for a in expected]
        for answer, prompt in zip(answers, prompts, strict=True):
            assert answer.usage.handoffs.moved_blocks == {"grpc": len(prompt) // 16}
            assert answer.usage.handoffs.recomputed_tokens < 16

        # The gateway finds the second group only once the answer runs on the first.
        puppet, spare = Puppet(), tmp_path / "spare"
        more = [f"--verifier-address=unix:{spare}", f"--drafter-address={puppet.address}"]
        client = apart.client(apart.gateway(decoder, *more))
        with puppet.holding_at(len(prompts[1]) + 15) as reached:
            answer = threads.submit(ask, client, prompts[1])
            assert reached.wait(60)
            spare.symlink_to(second.address.removeprefix("unix:"))
            first.hosts[1].unplug()
        assert (answer.result(), answer.result().usage.failovers) == (expected[1], 1)
        for node, lost in zip(first.nodes, ("node 1", "node 0"), strict=True):
            assert node.wait(30) == 2
            assert f"error: lost {lost}" in node.stderr.read()

        with puppet.holding_at(len(prompts[2]) + 15) as reached:
            answer = threads.submit(ask, client, prompts[2])
            assert reached.wait(60)
            second.nodes[1].terminate()
        assert (answer.result(), answer.result().usage.failovers) == (expected[2], 0)
        assert [node.wait(30) for node in second.nodes] == [0, 0]


def test_serve_runs_two_ranks_a_host_and_restores_a_restarted_hosts_blocks(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"))
    flags, prompt = ["--threads=1", "--tensor-parallel-size=4", "--drafter=none"], [*range(5, 75)]
    with start_mesh(model, *flags) as mesh:
        expected = ask(mesh.client, prompt)
    shm, disk = tmp_path_factory.mktemp("m"), tmp_path_factory.mktemp("disk")
    with Hosts() as hosts:
        leader, follower = hosts.add(), hosts.add()
        flags += ["--nnodes=2", f"--master-addr={leader.address}", f"--shm-dir={shm}"]
        flags += [f"--kv-disk-dir={disk}"]

        def follow():
            return follower.start("serve", model, *flags, "--node-rank=1")

        second, first = follow(), leader.start("serve", model, *flags)
        assert any("serving" in line for line in first.stderr)
        assert any("node 1 is ready" in line for line in second.stderr)
        [socket] = shm.glob("*/gateway")
        with Client(f"unix:{socket}") as client, Network().channel(f"unix:{socket}") as channel:
            assert ask(client, prompt) == expected
            eventually(lambda: len(list(disk.rglob("*.kv"))) == 2 * 6)
            services = psutil.Process(second.pid).children(recursive=True)
            for each in (second, *services):
                each.kill()
            eventually(lambda: not is_serving(channel))
            follow()
            eventually(lambda: is_serving(channel), seconds=200)
            again = ask(client, prompt)  # from memory on one host, and from disk on the other
        assert (again, again.usage.cached_tokens) == (expected, 64)


def test_a_node_that_differs_is_refused(target, tmp_path):
    other = shutil.copytree(target, tmp_path / "fine-tuned")
    weights = load_file(target / "model.safetensors")
    weights["model.norm.weight"] += 1
    save_file(weights, other / "model.safetensors")
    flags = ["--nnodes=2", "--tensor-parallel-size=2", "--threads=1"]
    with Hosts() as hosts:
        leader, follower = hosts.add(), hosts.add()
        flags += [f"--master-addr={leader.address}"]
        for host in (leader, follower):
            host.start("kvcache", "--pool=target=1MiB", f"--shm-dir={tmp_path}")

        def fails(host, message, *arguments):
            node = host.start("verifier", *arguments, *flags)
            assert node.wait(200) == 2
            assert message in node.stderr.read()

        fails(follower, "is not this host", target)
        first = leader.start("verifier", target, *flags)
        fails(follower, "the nodes differ in weights", other, "--node-rank=1")
        fails(follower, "in --block-size: '8' here", target, "--node-rank=1", "--block-size=8")
        copy = shutil.copytree(target, tmp_path / "copy")
        fails(follower, "lost node 0", copy, "--node-rank=1", "--kernels=reference")
        assert "node 1 computes differently" in first.stderr.read()
