"""Two models with different tokenizers, behind one port."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import openai
import pytest

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from support import checkpoints
from support.adapters import write_adapter
from support.changes import KEY, Admin, open_requests
from support.commands import free_port, started
from support.meshes import eventually, start_mesh
from support.models import load, logits_of
from support.scraping import scrape

PROMPT = "the drafter guesses"
CHAT = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def folders(target, tmp_path_factory):
    first = shutil.copytree(target, tmp_path_factory.mktemp("first") / "model")
    second = checkpoints.write_checkpoint(tmp_path_factory.mktemp("second"), "Qwen2")
    checkpoints.write_tokenizer(second, checkpoints.CORPUS[::-1])
    return {"first": first, "second": second}


@pytest.fixture(scope="module")
def both(folders, tmp_path_factory):
    adapter = write_adapter(folders["second"], tmp_path_factory.mktemp("adapter"))
    entries = [
        {"served-model-name": "first", "max-num-seqs": 1, "max-num-queued-seqs": 0},
        {
            "served-model-name": ["second", "alias"],
            "max-model-len": 100,
            "lora-modules": f"tuned={adapter}",
        },
    ]
    models = [
        json.dumps(entry | {"model": str(folder)})
        for entry, folder in zip(entries, folders.values(), strict=True)
    ]
    with start_mesh(models, "--drafter=none", "--heartbeat-timeout=10m") as mesh:
        yield mesh


@pytest.mark.parametrize(
    ("name", "model"), [("", "first"), ("second", "second"), ("alias", "second")]
)
def test_a_request_gets_the_tokenizer_and_the_weights_that_it_names(both, folders, name, model):
    tokenizer = Vocabulary(Checkpoint(str(folders[model]))).tokenizer
    prompt = tokenizer.encode(PROMPT).ids
    assert both.client.tokenize(PROMPT, model=name) == prompt
    assert both.client.detokenize(prompt, model=name) == tokenizer.decode(prompt, False)
    answer = both.ask(PROMPT, model=name, temperature=0, max_tokens=6, ignore_eos=True)
    logits = logits_of(load(folders[model]).model, prompt + answer.token_ids[:-1])
    assert answer.token_ids == logits[len(prompt) - 1 :].argmax(1).tolist()
    assert answer.text == tokenizer.decode(answer.token_ids)


def test_every_api_names_the_model_that_answered(both):
    listed = {each.id: each for each in both.openai().models.list()}
    assert list(listed) == ["first", "second", "alias", "tuned"]
    assert (listed["second"].max_model_len, listed["tuned"].parent) == (100, "second")
    assert len({each.system_fingerprint for each in listed.values()}) == 3
    assert both.client.model_info("tuned").models == ["first", "second"]
    bodies = {
        "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
        "/v1/completions": {"prompt": PROMPT, "max_tokens": 2},
        "/v1/messages": {"messages": CHAT, "max_tokens": 2},
        "/v1/responses": {"input": PROMPT, "max_output_tokens": 16},
    }
    for path, body in bodies.items():
        for name in ("second", "tuned"):
            reply = httpx2.post(both.local.url + path, json=body | {"model": name}).json()
            assert reply["model"] == name
            assert reply["system_fingerprint"] == listed[name].system_fingerprint
    counted = scrape(both.local.url)
    durations = "gen_ai_server_request_duration_seconds_count"
    assert counted(durations, gen_ai_request_model="second") >= 2 * len(bodies)
    assert counted("draftmesh_ready_replicas", model="second", role="verifier") == 1
    with pytest.raises(openai.NotFoundError, match="'first', 'second', 'alias', 'tuned'"):
        both.openai().completions.create(model="third", prompt=PROMPT)


def test_a_full_queue_keeps_no_one_from_the_other_model(both):
    verifier, api = both.processes["verifier"], both.openai()
    with ThreadPoolExecutor() as threads:
        verifier.send_signal(signal.SIGSTOP)
        try:
            held = both.generate(PROMPT, max_tokens=2)
            waiting = threads.submit(list, held)
            eventually(lambda: open_requests(both) == 1)
            with pytest.raises(openai.RateLimitError):
                api.completions.create(model="first", prompt=PROMPT)
            assert api.completions.create(model="second", prompt=PROMPT, max_tokens=2).choices
        finally:
            verifier.send_signal(signal.SIGCONT)
        assert waiting.result()[-1].finish_reason


def test_a_gateway_apart_outlasts_one_models_mismatch_and_cannot_change_the_other(both, folders):
    """Both its models have the first one's tokenizer, and no verifier has --allow-changes."""
    folder, port = str(folders["first"]), free_port()
    entries = [
        {"model": folder, "served-model-name": name, "verifier-address": both.local.addresses[name]}
        for name in ("verifier", "model2-verifier")
    ]
    admin, flags = Admin(f"http://127.0.0.1:{port}"), [f"--http-port={port}", f"--admin-key={KEY}"]
    with started("gateway", *map(json.dumps, entries), *flags) as gateway:
        assert any("not using" in line for line in gateway.stderr)
        ask = partial(httpx2.post, f"{admin.url}/v1/completions", timeout=120)
        eventually(lambda: ask(json={"prompt": PROMPT, "max_tokens": 2}).is_success)
        assert ask(json={"model": "model2-verifier", "prompt": PROMPT}).status_code == 503
        assert "--allow-changes" in admin.refusal("/update_weights", weight_dir=folder)


def test_a_model_that_is_lost_for_good_leaves_the_other_serving(both, folders, caplog):
    before = both.ask(PROMPT, model="second", seed=1, max_tokens=4)
    (folders["first"] / "model.safetensors").unlink()
    both.processes["verifier"].kill()
    eventually(lambda: "giving up on the verifier" in caplog.text)
    with pytest.raises(openai.InternalServerError, match="no verifier is ready"):
        both.openai().completions.create(model="first", prompt=PROMPT)
    assert both.ask(PROMPT, model="second", seed=1, max_tokens=4) == before
    assert [each.id for each in both.openai().models.list()] == ["second", "alias", "tuned"]
    assert httpx2.get(f"{both.local.url}/health").status_code == 200
    assert not both.local.supervisor.failure
