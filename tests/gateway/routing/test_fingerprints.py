"""Verifiers with different weights before one gateway."""

from queue import SimpleQueue

import pytest
from prometheus_client import CollectorRegistry

from draftmesh.config.options import GatewayOptions
from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello, Lease, Open, Sampling
from draftmesh.v1.gateway_pb2 import Usage
from draftmesh.v1.verifier_pb2 import Heartbeat, Update, VerifyResponse
from gateway.errors import Unavailable
from gateway.routing import Relay
from gateway.routing.replica_metrics import watch_replicas

TIMEOUT = 3  # shorter than the heartbeats', which these verifiers do not keep up


class Mesh:
    def __init__(self, monkeypatch, **options):
        addresses = {"verifier_address": ("a:1", "b:1", "c:1"), "prefill_address": ("p:1",)}
        options = GatewayOptions(model="toy", failover_timeout=TIMEOUT, **addresses, **options)
        self.relay = Relay(Hello(protocol_version=PROTOCOL_VERSION), options)
        self.links = self.relay.decoders.links | self.relay.prefills.links
        monkeypatch.setattr(metrics, "REGISTRY", CollectorRegistry())
        watch_replicas({"toy": self.relay})

    def start(self, name, fingerprint, blocks="", **adapters):
        hello = Hello(protocol_version=PROTOCOL_VERSION, max_model_len=64, max_num_seqs=64)
        hello.MergeFrom(
            Hello(model_fingerprint=fingerprint, block_fingerprint=blocks, adapters=adapters)
        )
        self.links[f"{name}:1"].received(VerifyResponse(hello=hello))
        self.links[f"{name}:1"].received(VerifyResponse(heartbeat=Heartbeat()))

    def drain(self, name):
        self.links[f"{name}:1"].received(VerifyResponse(heartbeat=Heartbeat(draining=True)))

    def end(self, name):
        self.links[f"{name}:1"].disconnected()

    def open(self, adapter="", prefix=b"", fingerprint=""):
        request = Open(prompt_token_ids=[1], sampling=Sampling(n=1, max_tokens=4), adapter=adapter)
        fingerprint = fingerprint or self.relay.fingerprint(adapter)
        return self.relay.open(request, prefix, SimpleQueue(), Usage(), fingerprint)[0]

    def holders(self):
        return {address[0] for address, link in self.links.items() if link.sequences}

    def answering(self, adapter=""):
        """The verifiers that new answers go to."""
        ids = [self.open(adapter, bytes([number])) for number in range(30)]
        holders = self.holders()
        for each in ids:
            self.relay.close(each)
        return holders

    def count(self, kind, role="verifier"):
        return metrics.REGISTRY.get_sample_value(
            f"draftmesh_{kind}_replicas", {"model": "toy", "role": role}
        )


@pytest.fixture
def mesh(monkeypatch):
    """It serves the old weights, and the new ones have come."""
    mesh = Mesh(monkeypatch)
    mesh.start("b", "old")
    assert mesh.answering() == {"b"}
    mesh.start("a", "new")
    return mesh


def test_other_weights_are_kept_out_with_one_warning_and_a_metric(mesh, caplog):
    mesh.start("c", "new")
    mesh.start("p", "new")
    mesh.relay.tick(1)
    assert mesh.answering() == {"b"}
    assert (mesh.relay.slots, mesh.relay.verifier_hello().model_fingerprint) == (64, "old")
    assert (mesh.count("ready"), mesh.count("excluded")) == (1, 2)
    assert (mesh.count("ready", "prefill"), mesh.count("excluded", "prefill")) == (0, 1)
    assert [record.args[0] for record in caplog.records] == ["c:1", "p:1"]
    assert "has fingerprint new, and this gateway serves old" in caplog.text


def test_an_upgrade_moves_over_once_when_the_last_old_replica_drains(mesh):
    mesh.start("c", "old")
    mesh.end("c")  # an earlier crash does not hold the upgrade up
    running = mesh.open()
    mesh.drain("b")
    assert mesh.relay.fingerprint("") == "new"
    with pytest.raises(Unavailable):
        mesh.open("", b"", "old")  # a further prompt of the running request
    mesh.end("b")
    assert mesh.holders() == set()
    mesh.start("c", "old")
    assert mesh.holders() == {"c"}  # it finishes on its own weights
    mesh.relay.close(running)
    assert mesh.answering() == {"a"}


def test_a_crash_and_a_restart_is_no_upgrade(mesh):
    mesh.end("b")
    mesh.relay.tick(TIMEOUT)
    assert not mesh.relay.ready
    with pytest.raises(Unavailable):
        mesh.open()
    mesh.start("b", "old")
    mesh.relay.tick(1)
    assert mesh.answering() == {"b"}


def test_a_crashed_replica_is_waited_for_only_until_the_timeout(mesh):
    mesh.end("b")
    mesh.relay.tick(TIMEOUT + 1)
    mesh.start("b", "old")
    assert mesh.answering() == {"a"}


def test_a_replica_that_comes_back_with_other_weights_is_not_waited_for(mesh):
    mesh.end("b")
    mesh.start("b", "new")
    assert mesh.answering() == {"a", "b"}


def test_a_replica_that_dns_no_longer_lists_is_not_waited_for(mesh):
    mesh.relay.decoders._found["b:1"] = []
    mesh.end("b")
    assert mesh.answering() == {"a"}


def test_under_serve_the_weights_never_change(monkeypatch):
    mesh = Mesh(monkeypatch, run_dir="/run")
    mesh.start("a", "old")
    assert mesh.answering() == {"a"}
    mesh.end("a")
    mesh.start("a", "new")
    mesh.relay.tick(TIMEOUT + 1)
    assert not mesh.relay.ready


@pytest.mark.parametrize("order", ["abc", "cba", "bac"])
def test_gateways_that_start_agree_on_the_commonest(monkeypatch, order):
    mesh = Mesh(monkeypatch)
    for name in order:
        mesh.start(name, "rare" if name == "a" else "common")
    assert mesh.answering() == {"b", "c"}


def test_an_adapter_has_one_fingerprint_at_a_time_too(monkeypatch):
    mesh = Mesh(monkeypatch)
    mesh.start("b", "base", tuned="old")
    assert mesh.answering("tuned") == {"b"}
    mesh.start("a", "base", tuned="new")
    mesh.start("c", "other", another="its")
    assert (mesh.answering("tuned"), mesh.answering()) == ({"b"}, {"a", "b"})
    assert (mesh.count("ready"), mesh.count("excluded")) == (2, 2)
    assert (mesh.relay.adapters(), mesh.relay.adapter_names()) == ({"tuned": "old"}, ("tuned",))
    mesh.end("b")
    with pytest.raises(Unavailable):
        mesh.open("tuned")
    mesh.start("b", "base", tuned="old")
    mesh.drain("b")
    assert (mesh.answering("tuned"), mesh.relay.fingerprint("tuned")) == ({"a"}, "new")


def test_a_prefill_node_serves_only_the_decoders_that_can_read_its_blocks(monkeypatch, caplog):
    mesh = Mesh(monkeypatch, min_prefill_tokens=1)
    mesh.start("a", "same", blocks="no head")
    mesh.start("p", "same", blocks="a head")
    mesh.relay.tick(1)
    assert (mesh.answering(), mesh.count("excluded", "prefill")) == ({"a"}, 1)
    assert [record.args for record in caplog.records] == [("p:1",)]
    mesh.start("b", "same", blocks="a head")
    assert (mesh.count("ready"), mesh.count("excluded", "prefill")) == (2, 0)
    for number in range(30):
        mesh.open(prefix=bytes([number]))
    held = {address[0]: set(link.sequences) for address, link in mesh.links.items()}
    assert held["a"] and held["b"] and held["p"] == held["b"]


@pytest.mark.parametrize("blocks", ["one rank", "two ranks"])
def test_a_decoders_successor_gets_the_lease_only_if_it_can_read_the_blocks(monkeypatch, blocks):
    mesh = Mesh(monkeypatch, min_prefill_tokens=1)
    mesh.start("a", "same", blocks="one rank")
    mesh.start("p", "same", blocks="one rank")
    sequence_id = mesh.open()

    def step(address, **update):
        updates = [Update(sequence_id=sequence_id, **update)]
        mesh.links[address].received(VerifyResponse(updates=updates))

    step("a:1", declined=True)
    mesh.end("a")
    mesh.start("b", "same", blocks=blocks)
    step("p:1", token_ids=[7], lease=Lease(id=1))
    [opening] = mesh.links["b:1"].next_request().opens
    assert opening.generated_token_ids == [7]
    assert opening.HasField("lease") == ("p" in mesh.holders()) == (blocks == "one rank")
