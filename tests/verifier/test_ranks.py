"""Verifiers of several ranks, each a process."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Logprobs
from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.commands import free_address
from support.deepseek import prompt_of
from support.drafters import Puppet
from support.meshes import eventually, start_mesh
from support.models import load, logits_of
from support.services import Apart

TWO = ["--tensor-parallel-size=2", "--threads=1"]
FIXED = ["--draft-tokens=3", "--draft-timeout=none"]
ALL_LOGITS = ["--logprobs-mode=raw_logits", "--max-logprobs=-1", "--dtype=float32"]


def assert_logits_match(mesh, folder, prompt, exact=True):
    """With those of one rank and of transformers. Returns the answer."""
    answer = mesh.ask(
        prompt, temperature=0.7, seed=1, max_tokens=24, ignore_eos=True, logprobs=VOCAB_SIZE
    )
    actual = torch.empty(24, VOCAB_SIZE)
    for row, entry in zip(actual, map(Logprobs.FromString, answer.logprobs), strict=True):
        row[entry.top_token_ids[:]] = torch.tensor(entry.top_logprobs)
    tokens = prompt + answer.token_ids[:-1]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    one_rank = logits_of(load(folder).model, tokens)
    for logits in (one_rank, oracle(torch.tensor([tokens])).logits[0]):
        assert_close(actual, logits[-24:].detach(), atol=1e-4, rtol=0)
    assert not exact or torch.equal(actual, one_rank[-24:])
    return answer


def test_a_llama_on_two_ranks_with_a_draft_model_and_a_lost_rank(tmp_path):
    """Its one kv head is copied, its MLP splits unevenly, and its biases must count once."""
    sizes = {
        "num_key_value_heads": 1,
        "intermediate_size": 101,
        "attention_bias": True,
        "mlp_bias": True,
    }
    model, puppet = write_checkpoint(tmp_path, **sizes), Puppet()
    drafters = [
        f"--drafter=model:{model}",
        f"--drafter=grpc:{puppet.address}",
        "--draft-branches=2",
    ]
    prompt, greedy = list(range(5, 45)), {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    with start_mesh(model, *TWO, *FIXED, *ALL_LOGITS, *drafters) as mesh:
        assert assert_logits_match(mesh, model, prompt).speculation.accepted > 8
        expected = mesh.ask(prompt, **greedy)
        assert expected.usage.cached_tokens == 32
        with ThreadPoolExecutor(1) as thread:
            with puppet.holding_at(55) as reached:
                answer = thread.submit(mesh.ask, prompt, **greedy)
                assert reached.wait(60)
                verifier = mesh.processes["verifier"]
                [rank] = psutil.Process(verifier.pid).children()
                rank.kill()
                assert verifier.wait(10) == 2
            assert (answer.result(), answer.result().usage.failovers) == (expected, 1)

        verifier = psutil.Process(mesh.processes["verifier"].pid)
        [rank] = verifier.children()
        rank.suspend()
        verifier.kill()
        eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)


def test_a_deepseek_on_two_ranks_with_mtp_and_a_hand_off(trained):
    split = [
        "--prefill=1",
        "--min-prefill-tokens=1",
        "--mla-prefill=expanded",
        "--max-num-batched-tokens=30",
        "--drafter=mtp",
    ]
    with start_mesh(trained, *TWO, *FIXED, *ALL_LOGITS, *split) as mesh:
        answer = assert_logits_match(mesh, trained, prompt_of(trained, 70), exact=False)
    assert answer.usage.handoffs.moved_blocks == {"ipc": 4}
    assert answer.speculation.accepted_by_source["mtp"] > 12


def test_everything_at_once_is_the_plain_single_verifier(trained):
    """Disaggregation, MTP, data-parallel attention, overlapped rounds, chunked MLA and reuse."""
    lengths, flags = [1, 16, 17, 40, 48, 70, 100, 131], [*FIXED, "--drafter=mtp"]

    def ask_all(mesh, threads, **more):
        def ask(length):
            settings = {"temperature": length % 2 * 0.7, "seed": length, "max_tokens": 50}
            return mesh.ask(
                prompt_of(trained, length, length), **settings, **more, cache_salt=f"{length}"
            )

        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(ask, lengths))

    with start_mesh(trained, *flags) as mesh:
        plain, drafted = ask_all(mesh, 1, draft_tokens=0), ask_all(mesh, 1)
    flags += [
        *TWO,
        "--data-parallel-attention",
        "--overlap-rounds",
        "--prefill=1",
        "--min-prefill-tokens=16",
    ]
    with start_mesh(
        trained, *flags, "--mla-prefill=expanded", "--max-num-batched-tokens=64"
    ) as mesh:
        cold, cached, alone = ask_all(mesh, 8), ask_all(mesh, 8), ask_all(mesh, 1)
        used = [
            mesh.pool(service, pool).cached_blocks
            for service in ("kvcache", "prefill-kvcache")
            for pool in ("target", "target1")
        ]
    assert cold == cached == alone == plain
    assert sum(a.speculation.accepted for a in drafted) > 220
    for answers in (cold, cached, alone):
        assert [a.speculation for a in answers] == [a.speculation for a in drafted]
    assert [sum(a.usage.handoffs.moved_blocks.values()) for a in cold] == [n // 16 for n in lengths]
    assert [a.usage.cached_tokens for a in cached[3:]] == [(n - 1) // 16 * 16 for n in lengths[3:]]
    assert all(used)


def test_a_hand_off_between_unequal_layouts_is_refused_at_start(target, tmp_path):
    decoder, prefill, *caches = (free_address() for _ in range(4))
    with Apart(target, tmp_path) as apart:
        for address, cache, flags in zip((decoder, prefill), caches, ([], TWO), strict=True):
            apart.kvcache(cache)
            apart.verifier(address, cache, *flags)
        for address in (decoder, prefill):
            with Network().channel(address) as channel:
                eventually(lambda: is_serving(channel), seconds=90)
        gateway = apart.gateway(f"--verifier-address={decoder}", f"--prefill-address={prefill}")
        assert gateway.wait(60) == 2
        assert "has --tensor-parallel-size 2, and the decoding verifiers" in gateway.stderr.read()
