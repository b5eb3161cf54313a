"""vLLM's gRPC protocol, through the stubs that its routers use."""

import io
import json
import signal
from hashlib import sha256
from zipfile import ZipFile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from tokenizers import Tokenizer

from support.checkpoints import CHAT_TEMPLATE, END
from support.meshes import eventually

PROMPT = [5, 6, 7] * 7


@pytest.fixture
def stub(mesh):
    with grpc.insecure_channel(mesh.address) as channel:
        yield VllmEngineStub(channel)


def generate(stub, params, **fields):
    fields = fields if "text" in fields else {"tokenized": {"input_ids": PROMPT}} | fields
    return stub.Generate(vllm.GenerateRequest(sampling_params=params, **fields), timeout=60)


@pytest.mark.parametrize("stream", [False, True])
def test_answers_and_logprobs_are_those_of_our_own_protocol(mesh, stub, stream):
    params = {"n": 2, "seed": 3, "max_tokens": 12, "ignore_eos": True, "temperature": 1.3}
    params |= {"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "logit_bias": {9: 2}}
    params |= {"logprobs": 2, "prompt_logprobs": 1}
    ours, messages = (
        mesh.client.complete(PROMPT, **params),
        list(generate(stub, params, stream=stream)),
    )
    assert any(m.HasField("chunk") for m in messages) == stream
    for answer in ours.answers:
        parts = [getattr(m, m.WhichOneof("response")) for m in messages]
        *chunks, complete = (part for part in parts if part.index == answer.index)
        assert (complete.output_ids, complete.finish_reason) == (answer.token_ids, "length")
        assert (complete.prompt_tokens, complete.completion_tokens) == (21, 12)
        assert [t for chunk in chunks for t in chunk.token_ids] == answer.token_ids[:] * stream
        assert sum(chunk.completion_tokens for chunk in chunks) == 12 * stream

        output, prompt = vllm.OutputLogProbs(), vllm.InputLogProbs()
        for part in (*chunks, complete):
            output.MergeFrom(part.output_logprobs)
            prompt.MergeFrom(part.input_logprobs)
        assert (output.token_ids, prompt.token_ids) == (answer.token_ids, PROMPT)
        assert output.token_logprobs == [entry.logprob for entry in answer.logprobs]
        assert not prompt.token_logprobs[0].HasField("value")
        assert [each.value for each in prompt.token_logprobs[1:]] == [
            entry.logprob for entry in answer.prompt_logprobs
        ]
        tops = [*prompt.top_logprobs[1:], *output.top_logprobs]
        assert [(top.token_ids, top.values) for top in tops] == [
            (e.top_token_ids, e.top_logprobs) for e in (*answer.prompt_logprobs, *answer.logprobs)
        ]
    accepted = sum(message.complete.spec_accepted_tokens for message in messages)
    assert accepted == ours.usage.speculation.accepted > 0


def test_unstreamed_answers_come_by_index_whichever_ends_first(stub):
    params = {"n": 8, "seed": 1, "temperature": 50, "choice": {"choices": ["x", "y" * 30]}}
    done = [message.complete for message in generate(stub, params)]
    assert [each.index for each in done] == list(range(8))
    lengths = [len(each.output_ids) for each in done]
    assert lengths != sorted(lengths)


def test_constraints_and_stops(mesh, stub):
    def ending(**params):
        [message] = generate(stub, params, text="Hi")
        done, kind = message.complete, message.complete.WhichOneof("matched_stop")
        tokens = [token for token in done.output_ids if token != END]
        return mesh.client.detokenize(tokens), done.finish_reason, kind and getattr(done, kind)

    [semicolon] = mesh.client.tokenize(";")
    assert ending(choice={"choices": ["x;y"]}, max_tokens=10**6) == ("x;y", "stop", None)
    assert ending(regex="x;y", stop=[";"]) == ("x;", "stop", ";")
    assert ending(grammar='root ::= "x;y"', stop_token_ids=[semicolon]) == ("x;", "stop", semicolon)
    assert ending(json_schema='{"enum": [7]}') == ("7", "stop", None)


def test_cached_and_truncated_prompts_are_counted(stub):
    *_, [again] = ([*generate(stub, {"max_tokens": 1})] for _ in range(2))
    [cut] = generate(stub, {"max_tokens": 1, "truncate_prompt_tokens": 3})
    assert (again.complete.cached_tokens, cut.complete.prompt_tokens) == (16, 3)


@pytest.mark.parametrize(
    ("params", "fields", "cause"),
    [
        ({"structural_tag": "{}"}, {}, "structural_tag: is not supported"),
        ({}, {"kv_transfer_params_json": "{}"}, "kv_transfer_params_json: is not supported"),
        ({}, {"mm_inputs": {"mm_hashes": ["a"]}}, "mm_inputs: is not supported"),
        ({}, {"tokenized": {"input_ids": [2**32 - 1]}}, "out of range"),
        ({}, {"tokenized": {"input_ids": [5] * 256}}, "the prompt is too long"),
        ({}, {"request_id": "a" * 257}, "request_id: may have 256 characters"),
        ({"temperature": float("nan")}, {}, "temperature"),
    ],
)
def test_a_bad_request_is_refused(stub, params, fields, cause):
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        list(generate(stub, params, **fields))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_abort_ends_the_request_that_it_names(mesh, stub):
    """With the drafter frozen and no draft timeout, no answer ends by itself."""

    def running():
        return stub.GetLoads(vllm.GetLoadsRequest()).loads[0].num_running_reqs

    mesh.processes["drafter"].send_signal(signal.SIGSTOP)
    try:
        params = {"n": 2, "ignore_eos": True, "max_tokens": 20}
        named, other = (generate(stub, params, request_id=id_) for id_ in "ab")
        eventually(lambda: running() == 4)
        stub.Abort(vllm.AbortRequest(request_ids=["a", "unknown"]))
        assert [m.complete.finish_reason for m in named] == ["abort"] * 2
        assert running() == 2
    finally:
        mesh.processes["drafter"].send_signal(signal.SIGCONT)
    assert [m.complete.finish_reason for m in other] == ["length"] * 2


def test_a_router_can_learn_the_model_and_its_tokenizer(mesh, stub):
    assert stub.HealthCheck(vllm.HealthCheckRequest()).healthy
    info = stub.GetModelInfo(vllm.GetModelInfoRequest())
    assert (info.served_model_name, info.max_context_length) == ("tiny", 256)
    assert END in info.eos_token_ids
    assert stub.GetServerInfo(vllm.GetServerInfoRequest()).max_num_seqs == 64

    chunks = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert sha256(data).hexdigest() == chunks[-1].sha256
    with ZipFile(io.BytesIO(data)) as files:
        tokenizer = Tokenizer.from_buffer(files.read("tokenizer.json"))
        assert tokenizer.encode("Hello").ids == mesh.client.tokenize("Hello")
        assert json.loads(files.read("tokenizer_config.json"))["chat_template"] == CHAT_TEMPLATE

    with pytest.raises(grpc.RpcError) as caught:
        stub.Embed(vllm.EmbedRequest())
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
