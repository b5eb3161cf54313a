"""An embedding model and a reranker beside a model that generates, as clients see them."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from draftmesh import AsyncClient
from support.meshes import eventually, start_mesh
from support.pooling import QUERY, TEXTS, WORDS, Local, write_encoder
from support.web import fetch


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "embed": write_encoder(tmp_path_factory.mktemp("embed")),
        "rerank": write_encoder(
            tmp_path_factory.mktemp("rerank"), head="ForSequenceClassification"
        ),
    }


@pytest.fixture(scope="module")
def mesh(target, folders):
    named = ({"chat": target} | folders).items()
    models = [f'{{"model": "{path}", "served-model-name": "{name}"}}' for name, path in named]
    with start_mesh(models, "--max-num-seqs=4", "--max-num-queued-seqs=40") as mesh:
        yield mesh


@pytest.fixture(scope="module")
def vectors(folders):
    return Local(folders["embed"]).embed().tolist()


@pytest.fixture(scope="module")
def scores(folders):
    return Local(folders["rerank"]).score().tolist()


def values(response):
    return [each.values[:] for each in response.embeddings]


def test_every_client_gets_the_same_bits(mesh, vectors):
    create = mesh.openai().embeddings.create
    for reply in (
        create(model="embed", input=TEXTS),  # in base64
        create(model="embed", input=TEXTS, encoding_format="float"),
        create(model="embed", input=[mesh.client.tokenize(t, model="embed") for t in TEXTS]),
    ):
        assert [each.embedding for each in reply.data] == vectors
        assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    native = mesh.client.embed(TEXTS)
    assert values(native) == vectors and values(mesh.client.embed(TEXTS[1])) == vectors[1:2]
    assert (reply.model, reply.usage.total_tokens) == ("embed", native.usage.prompt_tokens)
    fingerprint = mesh.client.model_info("embed").fingerprint
    assert reply.system_fingerprint == native.system_fingerprint == fingerprint

    async def later():
        async with AsyncClient(mesh.address) as client:
            return await client.embed(TEXTS), await client.rerank(QUERY, TEXTS)

    assert asyncio.run(later()) == (native, mesh.client.rerank(QUERY, TEXTS))
    assert len(create(model="embed", input="42", dimensions=7).data[0].embedding) == 7


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_best_first(mesh, scores, path):
    best = sorted(range(len(TEXTS)), key=lambda n: -scores[n])[:3]
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = fetch(mesh, path, {"query": QUERY, "documents": documents, "top_n": 3}).body
    assert body["model"] == "rerank" and body["results"] == [
        {"index": n, "document": {"text": TEXTS[n]}, "relevance_score": scores[n]} for n in best
    ]
    native = mesh.client.rerank(QUERY, TEXTS, top_n=3).results
    assert [(each.index, each.relevance_score) for each in native] == [(n, scores[n]) for n in best]


def test_scores_come_in_order_and_an_embedding_models_are_cosines(mesh, scores, vectors):
    def score(**body):
        return [each["score"] for each in fetch(mesh, "/score", body).body["data"]]

    assert score(text_1=QUERY, text_2=TEXTS) == scores
    assert score(queries=[QUERY] * 2, documents=TEXTS[:2]) == scores[:2]
    assert score(queries=QUERY, documents="tokens come", max_tokens_per_doc=1) == scores[1:2]
    cosine = sum(a * b for a, b in zip(*vectors[:2], strict=True))
    found = score(model="embed", queries=TEXTS[:2], documents=[TEXTS[1]] * 2)
    assert found == pytest.approx([cosine, 1], abs=1e-6)


def test_requests_larger_than_the_queue_run_side_by_side(mesh, vectors):
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(mesh.client.embed, [TEXTS * 30, TEXTS[::-1] * 30, TEXTS]))
    assert [*map(values, replies)] == [vectors * 30, vectors[::-1] * 30, vectors]


def test_langchains_token_ids_get_the_setting_to_change(mesh):
    with pytest.raises(openai.BadRequestError, match=r"input: .*check_embedding_ctx_length=False"):
        mesh.openai().embeddings.create(model="embed", input=[[15339, 1917]])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "input: must have from 1 to 2048 texts"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input: must have from 1 to 2048 texts"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input"),
        ("/v1/embeddings", {"input": [2, 999, 3]}, "input must be from 0 to 127, not 999"),
        ("/v1/embeddings", {"input": "", "add_special_tokens": False}, "text 0 is empty"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions: must be from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "must be over the 2"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 49}, "or from 1 to 48"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8"}, "embed_dtype: is not supported"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "only generates; use 'embed' or"),
        ("/v1/embeddings", {"input": "a", "model": "rerank"}, "is a reranker, and gives no vec"),
        ("/v1/completions", {"prompt": "a", "model": "embed"}, "use /v1/embeddings"),
        ("/rerank", {"query": "a", "documents": []}, "documents: must have from 1"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n: must not be negative"),
        ("/score", {"queries": ["a"] * 2, "documents": ["a"] * 3}, "as many as the documents"),
    ],
)
def test_a_bad_request_gets_its_cause(mesh, path, body, message):
    reply = fetch(mesh, path, body)
    assert reply.status == 400 and message in reply.body["error"]["message"]


def test_only_the_model_that_generates_has_a_pool(mesh):
    assert [name for name in mesh.processes if "kvcache" in name] == ["kvcache"]
    assert len(mesh.ask("the", max_tokens=3, ignore_eos=True).token_ids) == 3
    assert [each.id for each in mesh.openai().models.list()] == ["chat", "embed", "rerank"]
    with pytest.raises(grpc.RpcError, match="cannot generate; use /v1/rerank"):
        mesh.ask("the", model="rerank")


def test_a_request_outlives_its_verifier(mesh):
    texts = [" ".join(WORDS[n:]) for n in range(20)]
    expected, verifier = values(mesh.client.embed(texts)), mesh.processes["model2-verifier"].pid

    def is_open():
        metrics = fetch(mesh, "/metrics").data.decode().splitlines()
        return any(m.startswith("draftmesh_open_requests") and m.endswith(" 1.0") for m in metrics)

    os.kill(verifier, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(mesh.client.embed, texts)
        eventually(is_open)
        os.kill(verifier, signal.SIGKILL)
        assert values(reply.result()) == expected and reply.result().usage.failovers
