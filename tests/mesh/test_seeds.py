import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from support.web import fetch

ASK = [{"role": "user", "content": "Hi"}]
SAMPLED = {"max_tokens": 12, "temperature": 2, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/chat/completions", {"messages": ASK}), ("/v1/completions", {"prompt": ["Hi", "Hi"]})],
)
def test_each_choices_seed_replays_it(mesh, path, fields, stream):
    body = fields | SAMPLED | {"n": 3, "seed": -1, "stream": stream, "return_token_ids": True}
    reply = fetch(mesh, path, body)
    choices = [c for part in (reply.events if stream else [reply.body]) for c in part["choices"]]
    seeds = {choice["index"]: choice["seed"] for choice in choices if "seed" in choice}
    assert len(set(seeds.values()) - {-1}) == len(seeds) >= 3
    for index, seed in seeds.items():
        tokens = [token for c in choices if c["index"] == index for token in c["token_ids"]]
        assert mesh.ask(fields.get("messages", "Hi"), seed=seed, **SAMPLED).token_ids == tokens


def test_a_seed_of_minus_one_is_random_on_the_other_apis_too(mesh):
    answers = mesh.ask_n(ASK, n=2, seed=-1, **SAMPLED) + mesh.ask_n(ASK, n=2, seed=-1, **SAMPLED)
    seeds = [answer.seed for answer in answers]
    assert mesh.ask(ASK, seed=seeds[1], **SAMPLED).token_ids == answers[1].token_ids
    for path, field in [("/v1/responses", "input"), ("/v1/messages", "messages")] * 2:
        seeds.append(fetch(mesh, path, {field: ASK, "seed": -1} | SAMPLED).body["seed"])
    assert len(set(seeds) - {-1}) == 8
    with grpc.insecure_channel(mesh.address) as channel:
        request = vllm.GenerateRequest(text="Hi", sampling_params=SAMPLED | {"seed": -1})
        first, second = (next(VllmEngineStub(channel).Generate(request)) for _ in range(2))
    assert first.complete.output_ids != second.complete.output_ids
