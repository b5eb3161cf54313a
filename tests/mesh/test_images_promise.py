"""With images, no drafter, hand-off, failover or rank changes a token: `make test-images`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.assistants import write_assistant
from support.checkpoints import edit_weights
from support.dflash import DSPARK, write_head
from support.drafters import Puppet
from support.eagle3 import write_eagle3
from support.hybrids import write_hybrid
from support.meshes import start_mesh
from support.pictures import picture
from support.scraping import scrape
from support.vision import FAMILIES, TEXT, message, write_seeing

pytestmark = pytest.mark.slow

QUESTION = [message("compare ", picture(61, 43), "with", picture(30, 90, 1), "and guess the next")]
SAMPLED = {"temperature": 3, "seed": 1, "ignore_eos": True, "max_tokens": 100, "logprobs": 3}
FIXED = ["--draft-tokens=4", "--draft-timeout=none", "--max-num-batched-tokens=30", "--threads=1"]
SIZE = {"vocab_size": TEXT["vocab_size"]}


def drafter_for(method, folder):
    """A model that sees, and the flag of a drafter of that method."""
    model, head = folder / "model", folder / "head"
    if method == "mtp":
        return write_seeing(model, "qwen3.5", write_hybrid), "mtp"
    if method == "assistant":
        write_assistant(head, FAMILIES["gemma4"].text, SIZE)
        return write_seeing(model, "gemma4"), f"assistant:{head}"
    layers = {"num_hidden_layers": 4} if method == "eagle3" else {}
    write_seeing(model, "gemma3" if method == "self" else "qwen3-vl", **layers)
    if method == "eagle3":
        return model, f"eagle3:{write_eagle3(head, 0, **SIZE)}"
    if method in ("dflash", "dspark"):
        return model, f"{method}:{write_head(head, **SIZE, **DSPARK if method == 'dspark' else {})}"
    return model, f"{method}:{model}" if method in ("model", "sibling") else method


@pytest.mark.parametrize(
    "method",
    [
        "model",
        "sibling",
        "self",
        "mtp",
        "eagle3",
        "dflash",
        "dspark",
        "assistant",
        "ngram",
        "suffix",
        "recycle",
    ],
)
def test_a_drafter_changes_no_token_and_is_accepted(method, tmp_path):
    model, drafter = drafter_for(method, tmp_path)
    # A lookup needs repeats, and an untrained head is right by the noise that it shares.
    settings = SAMPLED | ({"allowed_token_ids": [5, 6]} if method in ("ngram", "suffix") else {})
    settings |= {"temperature": 0} if method == "recycle" else {}  # it knows no noise
    with start_mesh(model, *FIXED, f"--drafter={drafter}", "--draft-branches=2") as mesh:
        plain = mesh.ask(QUESTION, **settings, draft_tokens=0, cache_salt="plain")
        drafted, cached = (mesh.ask(QUESTION, **settings) for _ in range(2))
    assert plain == drafted == cached
    assert cached.usage.cached_tokens > 48
    for answer in (drafted, cached):
        assert answer.speculation.accepted_by_source[method.replace("sibling", "model")] > 10


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_hand_off_failover_and_two_ranks(name, tmp_path):
    model, puppet, settings = write_seeing(tmp_path, name), Puppet(), SAMPLED | {"max_tokens": 30}
    flags = [*FIXED, f"--drafter=grpc:{puppet.address}", "--prefill=1", "--min-prefill-tokens=16"]
    with start_mesh(model, *flags, transport="grpc") as mesh:
        handed, length = mesh.ask(QUESTION, **settings), len(mesh.client.tokenize(QUESTION))
        mesh.retire("prefill")
        with ThreadPoolExecutor(1) as thread:
            with puppet.holding_at(length + 10) as reached:
                running = thread.submit(mesh.ask, QUESTION, **settings, cache_salt="lost")
                assert reached.wait(60)
                mesh.processes["verifier"].kill()
            resumed = running.result()
    assert handed.usage.handoffs.outcomes == {"done": 1}
    assert resumed.usage.failovers == 1
    ranks = ["--tensor-parallel-size=2", *["--data-parallel-attention"] * (name == "gemma3")]
    ranks.append("--max-num-batched-tokens=9")  # fewer than an image has
    with start_mesh(model, *FIXED, *ranks) as mesh:
        assert mesh.ask(QUESTION, **settings) == handed == resumed
        assert scrape(mesh.local.url)("draftmesh_image_tiles_total") == 2


def test_two_ranks_serve_text_if_the_first_cannot_load_the_encoder(tmp_path):
    model = write_seeing(tmp_path, "qwen3-vl")
    edit_weights(model, lambda tensors: tensors.pop("model.visual.merger.norm.bias"))
    with start_mesh(model, *FIXED, "--tensor-parallel-size=2") as mesh:
        assert not mesh.client.model_info().takes_images
        assert mesh.ask([message("compare")], **SAMPLED).usage.completion_tokens == 100
