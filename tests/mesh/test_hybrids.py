"""The families with windows, recurrent layers or sparse MLA, in meshes of real processes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from draftmesh.v1.common_pb2 import Logprobs
from draftmesh_kernels import NO_ADAPTER
from support.adapters import write_adapter
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.drafters import Puppet
from support.families import HYBRIDS
from support.hybrids import write_hybrid
from support.meshes import eventually, start_mesh
from support.models import load, logits_of
from support.mtp import WITH_MTP, last_layers_as_mtp
from support.scraping import scrape

pytestmark = pytest.mark.slow

PROMPT = random.Random(0).choices(range(3, VOCAB_SIZE), k=75)
SAMPLED = {"temperature": 0.8, "seed": 1, "ignore_eos": True, "max_tokens": 40}
FIXED = ["--draft-tokens=4", "--draft-timeout=none", "--max-num-batched-tokens=30", "--threads=1"]


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), **HYBRIDS[request.param])


def knowing(text):
    """A drafter's guesses, of which every fifth is wrong."""
    wrong = [(token + (at % 5 == 0)) % VOCAB_SIZE for at, token in enumerate(text)]
    return lambda tokens, count: wrong[len(tokens) :][:count]


def test_hand_off_failover_and_the_disk_with_an_fp8_cache(model, tmp_path):
    puppet, settings = Puppet(), SAMPLED | {"logprobs": 3}
    flags = [f"--drafter=grpc:{puppet.address}", "--kv-cache-dtype=fp8", "--kv-transport=grpc"]
    flags += ["--prefill=1", "--min-prefill-tokens=16", f"--kv-disk-dir={tmp_path}"]
    with start_mesh(model, *FIXED, *flags, "--kv-cache-memory-bytes=8MiB") as mesh:
        first = mesh.ask(PROMPT, **settings, draft_tokens=0, cache_salt="first")
        puppet.guess = knowing(PROMPT + first.token_ids)
        handed = mesh.ask(PROMPT, **settings)
        cached = mesh.ask(PROMPT, **settings)
        mesh.retire("prefill")
        plain = mesh.ask(PROMPT, **settings, draft_tokens=0, cache_salt="plain")
        with ThreadPoolExecutor(1) as thread:
            with puppet.holding_at(len(PROMPT) + 20) as reached:
                running = thread.submit(mesh.ask, PROMPT, **settings, cache_salt="lost")
                assert reached.wait(60)
                mesh.processes["kvcache"].kill()
                mesh.processes["verifier"].kill()
            resumed = running.result()
        eventually(lambda: mesh.serves("verifier"))
        stored = mesh.ask(PROMPT, **settings)
    assert first == handed == cached == resumed == stored == plain
    assert handed.usage.handoffs.moved_blocks["grpc"] > len(PROMPT) // 16
    assert handed.usage.handoffs.recomputed_tokens == len(PROMPT) % 16
    assert cached.usage.cached_tokens == stored.usage.cached_tokens == 64
    assert resumed.usage.failovers == 1
    assert min(each.speculation.accepted for each in (handed, cached, resumed, stored)) > 10


def test_two_ranks_agree_to_rounding(model):
    puppet, settings = Puppet(), SAMPLED | {"logprobs": VOCAB_SIZE}
    flags = ["--tensor-parallel-size=2", f"--drafter=grpc:{puppet.address}", "--dtype=float32"]
    with start_mesh(
        model, *FIXED, *flags, "--logprobs-mode=raw_logits", "--max-logprobs=-1"
    ) as mesh:
        text = PROMPT + mesh.ask(PROMPT, **SAMPLED, draft_tokens=0).token_ids
        puppet.guess = knowing(text)
        answer = mesh.ask(PROMPT, **settings)
    assert answer.usage.cached_tokens == 64 and answer.speculation.accepted > 10
    actual = torch.empty(len(answer.token_ids), VOCAB_SIZE)
    for row, entry in zip(actual, map(Logprobs.FromString, answer.logprobs), strict=True):
        row[entry.top_token_ids[:]] = torch.tensor(entry.top_logprobs)
    expected = logits_of(load(model).model, PROMPT + answer.token_ids[:-1])[-len(actual) :]
    assert_close(actual, expected, atol=1e-4, rtol=0)


def test_recurrent_layers_with_mtp_and_a_4_bit_copy(tmp_path):
    """The copy's passes read the sequence's state, and must leave it as it is."""
    flags = ["--drafter=mtp", "--drafter=self", "--draft-branches=2", "--min-prefill-tokens=16"]
    with start_mesh(write_hybrid(tmp_path), *FIXED, *flags, "--prefill=1") as mesh:
        handed, cached = (mesh.ask(PROMPT, **SAMPLED, logprobs=3) for _ in range(2))
        longer = PROMPT + handed.token_ids + PROMPT[:5]
        next_turn = mesh.ask(longer, **SAMPLED, logprobs=3)
        mesh.retire("prefill")
        plain = [
            mesh.ask(each, **SAMPLED, logprobs=3, draft_tokens=0, cache_salt=f"{len(each)}")
            for each in (PROMPT, longer)
        ]
    assert handed == cached == plain[0] and next_turn == plain[1]
    assert handed.usage.handoffs.recomputed_tokens == len(PROMPT) % 16
    assert [each.usage.cached_tokens for each in (cached, next_turn)] == [64, 112]
    assert {"mtp", "self"} <= {*cached.speculation.drafted_by_source}
    assert min(each.speculation.accepted for each in (handed, cached, next_turn)) > 5


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_data_parallel_attention_with_an_adapter_and_a_4_bit_copy(name, tmp_path):
    write = write_hybrid if name == "qwen3.5" else write_checkpoint
    model = write(tmp_path / "model", **HYBRIDS[name])
    adapter = write_adapter(model, tmp_path / "tuned", target_modules=["q_proj", "o_proj"])
    flags = ["--tensor-parallel-size=2", "--data-parallel-attention", "--dtype=float32"]
    flags += [f"--lora-modules=tuned={adapter}", "--drafter=self", "--draft-branches=2"]
    flags += ["--drafter=mtp"] * (name == "qwen3.5")
    lengths, settings = [33, 48, 60, 75], SAMPLED | {"max_tokens": 16, "logprobs": 1}

    def ask_all(salt, **more):
        def ask(length):
            own = {"cache_salt": f"{salt}{length}", "model": "tuned" if length > 50 else ""}
            return mesh.ask(PROMPT[:length], **settings, **own, **more)

        with ThreadPoolExecutor(len(lengths)) as threads:
            return list(threads.map(ask, lengths))

    with start_mesh(model, *FIXED, *flags) as mesh:
        plain, cold, cached = ask_all("plain", draft_tokens=0), ask_all(""), ask_all("")
        assert all(mesh.pool(name=pool).cached_blocks for pool in ("target", "target1"))
    assert cold == cached == plain
    assert [each.usage.cached_tokens for each in cached] == [32, 32, 48, 64]
    assert sum(each.speculation.accepted_by_source["self"] for each in cached) > 8
    one_rank = load(model, adapters=[adapter]).model
    for length, answer in zip(lengths, plain, strict=True):
        text, number = PROMPT[:length] + answer.token_ids, 0 if length > 50 else NO_ADAPTER
        rows = logits_of(one_rank, text[:-1], adapter=number)[length - 1 :].log_softmax(1)
        actual = [Logprobs.FromString(entry).logprob for entry in answer.logprobs]
        expected = rows[range(len(rows)), answer.token_ids]
        assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=0)


def test_a_draft_model_with_recurrent_layers(tmp_path):
    model = write_hybrid(tmp_path)
    with start_mesh(model, *FIXED, f"--drafter=model:{model}", "--draft-branches=2") as mesh:
        plain = mesh.ask(PROMPT, **SAMPLED, draft_tokens=0, cache_salt="plain")
        cold, cached = mesh.ask(PROMPT, **SAMPLED), mesh.ask(PROMPT, **SAMPLED)
    assert cold == cached == plain
    assert cold.speculation.accepted == cached.speculation.accepted >= 20


def test_a_draft_model_with_windows(tmp_path):
    model = write_checkpoint(tmp_path, **HYBRIDS["gemma3"])
    with start_mesh(model, *FIXED, f"--drafter=model:{model}") as mesh:
        plain = mesh.ask(PROMPT, **SAMPLED, draft_tokens=0, cache_salt="plain")
        cold, cached = mesh.ask(PROMPT, **SAMPLED), mesh.ask(PROMPT, **SAMPLED)
        total = scrape(mesh.local.url)
    assert cold == cached == plain
    counts = (f"draftmesh_pool_{name}_blocks_total" for name in ("queried", "hit"))
    assert [total(name, pool="target") for name in counts] == [12, 4]
    # It is its own draft model, so only a fault in that one's cache would make a guess wrong.
    assert cold.speculation.accepted == cached.speculation.accepted >= 30


@pytest.mark.parametrize("name", ["glm5", "nemotron3"])
def test_two_ranks_with_mtp_and_a_hand_off_have_one_ranks_bits(name, tmp_path):
    last_layers_as_mtp(model := write_checkpoint(tmp_path, **WITH_MTP[name]))
    flags = ["--drafter=mtp", "--drafter=self", "--draft-branches=2", "--min-prefill-tokens=16"]
    with start_mesh(model, *FIXED, *flags, "--prefill=1", "--tensor-parallel-size=2") as mesh:
        handed, cached = (mesh.ask(PROMPT, **SAMPLED, logprobs=3) for _ in range(2))
    with start_mesh(model, "--drafter=none", "--threads=1") as mesh:
        assert handed == cached == mesh.ask(PROMPT, **SAMPLED, logprobs=3)
    assert handed.usage.handoffs.recomputed_tokens == len(PROMPT) % 16
    assert cached.usage.cached_tokens == 64 and cached.speculation.accepted > 5
    assert {"mtp", "self"} <= {*cached.speculation.drafted_by_source}
