"""A checkpoint's own MTP layer against transformers', and through every feature of the mesh."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.config.drafters import Drafters
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from support.checkpoints import edit_weights
from support.deepseek import prompt_of, read_with_transformers, their_mtp, write_trained
from support.families import VARIANTS
from support.meshes import start_mesh
from support.models import head_logits, load
from support.scraping import scrape

FIXED = ["--draft-tokens=3", "--draft-timeout=none"]
LENGTHS = [1, 2, 15, 16, 17, 32, 33, 100]


@torch.no_grad()
def test_its_logits_are_those_of_transformers_also_for_a_deeper_guess(trained):
    tokens, (main, mtp) = prompt_of(trained, 50), read_with_transformers(trained)
    _, first, _ = their_mtp((main, mtp), torch.tensor([tokens]))
    # The second guess reads the layer's own state in place of the model's.
    hidden = main(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1]
    hidden[:, -1] = their_mtp((main, mtp), torch.tensor([tokens]))[2][:, -1]
    deeper = mtp.forward_layer(
        0, hidden, torch.arange(1, 51)[None], None, torch.tensor([[*tokens[1:], 9]])
    )
    expected = torch.cat([first[0], main.lm_head(deeper[0, -1:])])
    for kernels in draftmesh_kernels.available():
        for form in ("absorbed", "expanded"):
            loaded = load(trained, kernels, drafter="mtp", mla_prefill=form)
            assert_close(head_logits(loaded, tokens, [9]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["glm4.5", "glm4.5-air"])
@torch.no_grad()
def test_glms_logits_are_those_of_transformers(tmp_path, variant):
    def as_published(tensors):
        """With copies of the tokens' matrices, and norms and biases that are not plain."""
        for tensor in (each for each in tensors.values() if each.dim() == 1):
            tensor += 0.2 * torch.randn_like(tensor)
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        for name, original in copies.items():
            tensors[f"model.layers.2.{name}.weight"] = tensors[f"{original}.weight"].clone()

    edit_weights(write_trained(tmp_path, VARIANTS[variant], steps=0), as_published)
    tokens = prompt_of(tmp_path, 50)
    _, expected, _ = their_mtp(read_with_transformers(tmp_path), torch.tensor([tokens]))
    logits = head_logits(load(tmp_path, drafter="mtp"), tokens)
    assert_close(logits, expected[0], atol=1e-4, rtol=0)


def test_it_is_on_by_default_only_if_its_weights_are_there(trained, tmp_path):
    assert find_head(Drafters(), Checkpoint(str(trained))).config.kind == "mtp"
    assert find_head(Drafters(["ngram"]), Checkpoint(str(trained))) is None
    copy = shutil.copytree(trained, tmp_path / "model")
    edit_weights(copy, lambda tensors: [tensors.pop(n) for n in list(tensors) if "layers.2." in n])
    assert find_head(Drafters(), Checkpoint(str(copy))) is None


def ask(mesh, trained, length, salt):
    settings = {"temperature": length % 2 * 0.8, "seed": length, "max_tokens": 45, "logprobs": 2}
    return mesh.ask(prompt_of(trained, length), **settings, ignore_eos=True, cache_salt=salt)


def ask_all(mesh, trained, salt, threads=1):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda n: ask(mesh, trained, n, f"{salt} {n}"), LENGTHS))


def speculation(answers):
    return [answer.speculation for answer in answers]


def per_step(answers):
    return sum(len(a.token_ids) for a in answers) / sum(a.speculation.steps for a in answers)


@pytest.fixture(scope="module", params=["auto", "fp8"])
def simple(request, trained):
    """Answers without drafts and with, cold, in one chunk and on one verifier."""
    flags = [f"--kv-cache-dtype={request.param}", "--drafter=mtp", *FIXED]
    with start_mesh(trained, *flags) as mesh:
        drafted = ask_all(mesh, trained, "")
        generate = mesh.generate
        mesh.generate = lambda *given, **settings: generate(*given, **settings, draft_tokens=0)
        plain = ask_all(mesh, trained, "plain")
        # With no budget the head still wrote its slots, or these hits would draft badly.
        mesh.generate = generate
        assert speculation(ask_all(mesh, trained, "plain")) == speculation(drafted)
    assert drafted == plain and per_step(plain) == 1 and per_step(drafted) > 2.5
    return flags, drafted


def test_mla_mtp_chunking_reuse_and_hand_off_together(trained, simple):
    flags, expected = simple
    split = ["--prefill=1", "--min-prefill-tokens=15", "--max-num-batched-tokens=23"]
    with start_mesh(trained, *flags, *split, "--kv-transport=grpc") as mesh:
        handed, cached = ask_all(mesh, trained, ""), ask_all(mesh, trained, "")
    assert handed == cached == expected
    assert speculation(handed) == speculation(cached) == speculation(expected)
    for length, answer in zip(LENGTHS[2:], handed[2:], strict=True):
        assert sum(answer.usage.handoffs.moved_blocks.values()) == length // 16
        assert answer.usage.handoffs.recomputed_tokens == length % 16
    assert [a.usage.cached_tokens for a in cached] == [(n - 1) // 16 * 16 for n in LENGTHS]


def test_trees_of_two_sources_and_preemption_change_no_token(trained, simple):
    flags, expected = simple
    tree = ["--drafter=ngram", "--draft-tokens=9", "--draft-branches=3"]
    small = f"--kv-cache-memory-bytes={40 if 'fp8' in flags[0] else 110}KiB"
    with start_mesh(trained, *flags, *tree, small) as mesh:
        alone = ask_all(mesh, trained, "a")
        for attempt in range(20):  # whether the pool runs out depends on the order of arrival
            together = ask_all(mesh, trained, f"b{attempt}", len(LENGTHS))
            assert alone == together == expected
            if preempted := scrape(mesh.local.url)("draftmesh_preemptions_total"):
                break
        assert preempted
    assert per_step(alone) > per_step(expected) and per_step(together) > 2
    assert {s for a in alone for s in a.speculation.drafted_by_source} == {"mtp", "ngram"}


def test_the_expanded_form_and_samples_made_ahead_give_the_same_tokens(trained, simple):
    flags, expected = simple
    other = ["--mla-prefill=expanded", "--max-num-batched-tokens=23", "--kernels=reference"]
    with start_mesh(trained, *flags, *other, "--threads=1") as mesh:
        for answers in (ask_all(mesh, trained, ""), ask_all(mesh, trained, "", 4)):
            assert [a.token_ids for a in answers] == [a.token_ids for a in expected]
            assert per_step(answers) == pytest.approx(per_step(expected), rel=0.05)
