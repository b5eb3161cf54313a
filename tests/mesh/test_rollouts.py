"""What a trainer asks of a mesh: token ids, the sampled distribution, and the loop in the docs."""

import json
import re
import runpy
import sys
from pathlib import Path

import httpx2
import pytest
import torch

from support.changes import KEY, Admin
from support.checkpoints import VOCAB_SIZE, edit_json, write_checkpoint
from support.meshes import start_mesh
from support.models import load, logits_of

PROMPT = [5, 9, 200, 31]
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.float32)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=2, temperature=0.1)
    return folder


@pytest.fixture(scope="module")
def admin(model):
    flags = [f"--admin-key={KEY}", "--api-key=client", "--logprobs-mode=processed_logprobs"]
    with start_mesh(model, *flags) as mesh:
        yield Admin(mesh.local.url)


def generate(admin, stream=False, **params):
    params = {"max_tokens": 6, "seed": 1, "ignore_eos": True} | params
    body = {"token_ids": PROMPT, "sampling_params": params, "stream": stream, "cache_salt": "3"}
    return admin.post("/inference/v1/generate", json=body)


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.6, "top_k": 3, "logit_bias": {7: 4}}, {"temperature": 0}]
)
def test_logprobs_are_those_of_the_distribution_that_was_sampled(admin, model, params):
    reply = generate(admin, logprobs=5, prompt_logprobs=1, **params).json()
    [choice] = reply["choices"]
    tokens = choice["token_ids"]
    raw = logits_of(load(model).model, PROMPT + tokens[:-1])
    logits = raw[len(PROMPT) - 1 :].clone()
    logits[:, 7] += params.get("logit_bias", {}).get(7, 0)
    least = logits.topk(params.get("top_k", VOCAB_SIZE)).values[:, -1:]
    kept = logits.masked_fill(logits < least, -torch.inf) / (params.get("temperature") or 1)
    rows = kept.log_softmax(1).clamp(min=-9999)
    for token, entry, row in zip(tokens, choice["logprobs"]["content"], rows, strict=True):
        assert entry["token"] == f"token_id:{token}"
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        top = [each["logprob"] for each in entry["top_logprobs"]]
        assert top == pytest.approx(row.topk(5).values.tolist(), rel=1e-3, abs=1e-4)
    # prime-rl takes each position's first entry for the prompt's own token.
    first, *scored = reply["prompt_logprobs"]
    own = raw.log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert first is None and [int(next(iter(each))) for each in scored] == PROMPT[1:]
    assert [next(iter(each.values()))["logprob"] for each in scored] == pytest.approx(own, abs=1e-4)


def test_a_stream_has_the_same_tokens_and_a_stop_token_ends_them(admin):
    reply = generate(admin).json()
    tokens = reply["choices"][0]["token_ids"]
    assert reply["request_id"] and reply["usage"]["completion_tokens"] == 6
    events = re.findall(r"data: (\{.*)", generate(admin, stream=True).text)
    assert [t for each in events for t in json.loads(each)["choices"][0]["token_ids"]] == tokens
    [stopped] = generate(admin, stop_token_ids=[tokens[0]]).json()["choices"]
    assert (stopped["token_ids"], stopped["finish_reason"]) == (tokens[:1], "stop")
    outside = {"token_ids": [VOCAB_SIZE], "sampling_params": {}}
    assert admin.refusal("/inference/v1/generate", **outside).startswith("token_ids")


def test_an_api_key_cannot_pause(admin):
    assert httpx2.post(f"{admin.url}/pause", headers={"x-api-key": "client"}).status_code == 403
    assert not admin.is_paused()


def test_the_rollout_loop_of_the_docs_runs(admin, model, tmp_path, monkeypatch, capsys):
    [program] = re.findall(r"```python\n(.*?)```", (DOCS / "training.md").read_text(), re.S)
    (tmp_path / "loop.py").write_text(program)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRAFTMESH_ADMIN_KEY", KEY)
    monkeypatch.setattr(sys, "argv", ["loop.py", str(model), admin.url])
    try:
        runpy.run_path("loop.py")
    finally:
        admin.update(model)
    steps = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len({fingerprint for fingerprint, *_ in steps}) == 3
    # The trainer and the mesh agree on every step's logprobs, so they have the same weights.
    assert [ratio for *_, ratio in steps] == ["1.000"] * 3
