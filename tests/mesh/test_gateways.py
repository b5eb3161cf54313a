"""Two gateways before one verifier, with the services apart."""

import urllib.request
from contextlib import ExitStack, closing

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftmesh import Client
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from support.commands import free_address, free_port
from support.meshes import eventually
from support.services import Apart

ASK = {"model": "tiny", "max_output_tokens": 16, "temperature": 0}


class Gateway:
    def __init__(self, apart, verifier, *flags):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        keys = ("--api-key=ours", "--api-key=theirs", "--served-model-name=tiny")
        where = (f"--http-port={port}", f"--verifier-address={verifier}")
        self.process = apart.gateway(*keys, *where, *flags)

    def wait(self):
        with Network().channel(self.process.address) as channel:
            eventually(lambda: is_serving(channel), seconds=90)

    def responses(self, key="ours"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0).responses

    def metrics(self, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(f"{self.url}/metrics", headers=headers)) as reply:
            families = text_string_to_metric_families(reply.read().decode())
            return {each.name: each for each in families}

    def load(self):
        """As the inference extension reads it: the first series of each gauge."""
        found = self.metrics(authorization="Bearer ours")
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        assert all(found[f"vllm:{name}"].type == "gauge" for name in names)
        return [found[f"vllm:{name}"].samples[0].value for name in names]


@pytest.fixture(scope="module")
def gateways(target, tmp_path_factory):
    kvcache, verifier = free_address(), free_address()
    with Apart(target, tmp_path_factory.mktemp("shm")) as apart:
        apart.kvcache(kvcache)
        apart.verifier(verifier, kvcache, "--max-num-seqs=2", "--drafter=none", "--threads=1")
        both = Gateway(apart, verifier, "--keyless-load-metrics"), Gateway(apart, verifier)
        for gateway in both:
            gateway.wait()
        yield both


@pytest.fixture
def fill_the_queue(gateways):
    """With far more work for the first gateway than a test lasts."""
    with ExitStack() as stack:

        def fill():
            client = stack.enter_context(Client(gateways[0].process.address, api_key="ours"))
            for n in range(6):  # each goes ahead of the last, so its first token comes at once
                stream = client.generate("the", n=128, max_tokens=250, ignore_eos=True, priority=-n)
                next(stack.enter_context(closing(stream)))
            return stack

        yield fill


def test_a_conversation_goes_on_at_either_gateway(gateways):
    def converse(*places):
        ids, texts = [openai.omit], []
        for gateway, text in zip(places, ("how fast", "which tokens", "never"), strict=True):
            reply = gateway.responses().create(input=text, previous_response_id=ids[-1], **ASK)
            ids.append(reply.id), texts.append((reply.output_text, reply.usage.input_tokens))
        return texts

    first, second = gateways
    assert converse(first, second, first) == converse(second, second, second)


def test_items_of_both_gateways_are_found(gateways):
    made = [each.responses().create(input="the", **ASK).output[0] for each in gateways]
    named = [{"type": "item_reference", "id": item.id} for item in made]
    question = {"role": "user", "content": "and"}
    counts = [
        gateway.responses().input_tokens.count(model="tiny", input=[question, *items, question])
        for gateway, items in zip(gateways, (named, made), strict=True)
    ]
    assert counts[0] == counts[1]


def test_only_its_tenant_reads_or_deletes_a_response_at_another_gateway(gateways):
    made = gateways[0].responses().create(input="the", **ASK)
    ours, theirs = gateways[1].responses(), gateways[1].responses("theirs")
    for attempt in (theirs.retrieve, theirs.cancel, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    with pytest.raises(openai.NotFoundError, match="is not stored"):
        theirs.create(input="and", previous_response_id=made.id, **ASK)
    assert ours.retrieve(made.id) == made
    ours.delete(made.id)
    with pytest.raises(openai.NotFoundError):
        gateways[0].responses().retrieve(made.id)


def test_the_id_of_a_gateway_that_is_gone_is_not_found(gateways):
    with pytest.raises(openai.NotFoundError, match="is not stored"):
        gateways[0].responses().create(input="a", previous_response_id=f"resp_{'0' * 40}", **ASK)


def test_a_router_reads_the_load_and_a_waiting_response_is_cancelled(gateways, fill_the_queue):
    busy, other = gateways
    eventually(lambda: busy.load() == other.load() == [0, 0, 0])
    streams = fill_the_queue()
    waiting = other.responses().create(input="the", background=True, **ASK)

    def is_reported():
        (running, queued, usage), of_other = busy.load(), other.load()
        return running == 2 and queued > 100 and 0 < usage < 0.5 and of_other[:2] == [0, 1]

    eventually(is_reported)
    assert busy.responses().retrieve(waiting.id).status == "in_progress"
    assert busy.responses().cancel(waiting.id).status == "cancelled"
    streams.close()
    eventually(lambda: busy.load() == other.load() == [0, 0, 0])


def test_with_no_key_a_router_gets_the_load_alone_and_only_if_that_is_on(gateways):
    found = gateways[0].metrics()
    assert len(found) == 5 and all(name.startswith("vllm:") for name in found)
    [config] = found["vllm:cache_config_info"].samples
    assert config.labels == {"model_name": "tiny", "block_size": "16", "num_gpu_blocks": "256"}
    for gateway, headers in (
        (gateways[1], {}),
        (gateways[0], {"x-forwarded-for": "192.0.2.1"}),
        (gateways[0], {"authorization": "Bearer wrong"}),
    ):
        with pytest.raises(OSError, match="401"):
            gateway.metrics(**headers)
