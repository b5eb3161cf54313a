"""Verifiers that differ in back end, ranks or head give one answer, and share what blocks fit."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import draftmesh_kernels
from support.commands import free_address
from support.meshes import collect, eventually, start_mesh
from support.scraping import scrape
from support.services import Apart

STORED = Path(__file__).parents[1] / "released" / "stored"
MODEL, HEAD = STORED / "model", f"--drafter=mtp:{STORED / 'mtp'}"
PROMPT = list(range(10, 110))
SAMPLED = {"max_tokens": 60, "temperature": 0.8, "seed": 5, "ignore_eos": True, "logprobs": 3}
# AVX-512 and AVX2 where the processor has both, and otherwise its best and the portable path.
_BEST, *_OTHERS = (name for name in draftmesh_kernels.available() if name != "reference")
BEST, PLAIN = f"--kernels={_BEST}", f"--kernels={'avx2' if 'avx2' in _OTHERS else 'portable'}"

two_back_ends = pytest.mark.skipif(not _OTHERS, reason="this processor has one back end")


def start_verifier(apart, flag):
    address, cache, admin = free_address(), free_address(), free_address()
    apart.kvcache(cache)
    flags = [flag, f"--admin-address={admin}", "--draft-timeout=none"]
    verifier = apart.verifier(address, cache, *flags)
    verifier.address, verifier.url = address, f"http://{admin}"
    return verifier


def start_gateway(apart, *flags):
    """Gives a client, and a function that counts replicas."""
    admin = free_address()
    client = apart.client(apart.gateway(*flags, f"--admin-address={admin}"))

    def count(kind, role):
        return scrape(f"http://{admin}")(f"draftmesh_{kind}_replicas", role=role)

    return client, count


def ask(client, salt, **more):
    return collect(client.generate(PROMPT, **SAMPLED, **more, cache_salt=salt, timeout=120))


@pytest.mark.parametrize(
    ("lost_flag", "successor_flag"),
    [
        pytest.param(BEST, PLAIN, id="back_ends", marks=two_back_ends),
        pytest.param("--tensor-parallel-size=1", "--tensor-parallel-size=2", id="ranks"),
        pytest.param(HEAD, "--drafter=suffix", id="head"),
    ],
)
def test_an_answer_goes_on_at_an_unlike_verifier(tmp_path, puppet, lost_flag, successor_flag):
    with Apart(MODEL, tmp_path) as apart, ThreadPoolExecutor(1) as thread:
        lost, successor = (start_verifier(apart, flag) for flag in (lost_flag, successor_flag))
        addresses = [f"--verifier-address={each.address}" for each in (lost, successor)]
        client, count = start_gateway(apart, *addresses, f"--drafter-address={puppet.address}")
        eventually(lambda: (count("ready", "verifier"), count("ready", "drafter")) == (2, 1), 90)
        for salt in map(str, range(40)):  # until one is routed to the verifier that is to be lost
            with puppet.holding_at(len(PROMPT) + 30) as reached:
                running = thread.submit(ask, client, salt, draft_tokens=2)
                assert reached.wait(60)
                if scrape(lost.url)("draftmesh_sequences"):
                    lost.kill()
            if (resumed := running.result()).usage.failovers:
                break
        alone = ask(client, "the successor's own")
        assert (resumed.usage.failovers, alone.usage.failovers) == (1, 0)
        assert resumed == alone


@two_back_ends
@pytest.mark.parametrize("flags", [(BEST, PLAIN), (PLAIN, BEST)], ids=" to ".join)
def test_blocks_are_handed_off_between_back_ends(tmp_path, flags):
    with Apart(MODEL, tmp_path) as apart:
        prefill, decoder = (start_verifier(apart, flag) for flag in flags)
        addresses = f"--prefill-address={prefill.address}", f"--verifier-address={decoder.address}"
        client, count = start_gateway(apart, *addresses)
        eventually(lambda: count("ready", "prefill"), seconds=90)
        handed = ask(client, "handed off")
        counts = handed.usage.handoffs
        assert (dict(counts.outcomes), sum(counts.moved_blocks.values())) == ({"done": 1}, 6)
        assert counts.recomputed_tokens == 4
        prefill.kill()
        eventually(lambda: not count("ready", "prefill"))
        alone = ask(client, "the decoder's own")
        assert (alone, dict(alone.usage.handoffs.outcomes)) == (handed, {"no_prefill_node": 1})


def test_a_prefill_node_without_the_decoders_head_is_passed_over(tmp_path):
    with Apart(MODEL, tmp_path) as apart:
        prefill, decoder = (start_verifier(apart, flag) for flag in ("--drafter=none", HEAD))
        addresses = f"--prefill-address={prefill.address}", f"--verifier-address={decoder.address}"
        client, count = start_gateway(apart, *addresses)
        eventually(lambda: count("excluded", "prefill"), seconds=90)
        assert dict(ask(client, "").usage.handoffs.outcomes) == {"no_prefill_node": 1}


def tier_blocks(mesh, outcome):
    return scrape(mesh.local.url)("draftmesh_tier_blocks_total", tier="disk", outcome=outcome)


@two_back_ends
def test_one_back_end_hits_the_disk_tier_that_another_wrote(tmp_path):
    """The target drafts for itself, so a wrong block in the draft pool would lower acceptance."""
    flags = [f"--drafter=model:{MODEL}", "--draft-tokens=3", "--draft-timeout=none"]
    flags.append(f"--kv-disk-dir={tmp_path}")
    with start_mesh(MODEL, BEST, *flags) as mesh:
        written = ask(mesh.client, "")
    with start_mesh(MODEL, PLAIN, *flags) as mesh:
        read = ask(mesh.client, "")
        assert tier_blocks(mesh, "loaded") == 12  # half of them the draft model's
    assert (written.usage.cached_tokens, read.usage.cached_tokens) == (0, 96)
    assert (read, read.speculation) == (written, written.speculation)


def test_a_head_and_its_absence_share_no_block_on_disk(tmp_path):
    answers = []
    for drafter in ("--drafter=none", HEAD):
        with start_mesh(MODEL, drafter, f"--kv-disk-dir={tmp_path}") as mesh:
            answers.append(ask(mesh.client, ""))
            assert answers[-1].usage.cached_tokens == tier_blocks(mesh, "unreadable") == 0
    assert answers[0] == answers[1]


def test_a_released_disk_tier_opens_and_its_blocks_are_computed_again(tmp_path, capfd):
    """With the flags that wrote it, on the prompt whose two blocks it holds."""
    case = json.loads((STORED / "5b27dfc" / "answers.json").read_text())["disk"]
    folder = tmp_path / "verifier" / f"draftmesh-kv-{os.getuid()}" / "0"
    shutil.copytree(STORED / "5b27dfc" / "disk", folder)
    old = set(folder.rglob("*.kv"))
    with start_mesh(MODEL, HEAD, "--kernels=portable", f"--kv-disk-dir={tmp_path}") as mesh:
        first, second = (mesh.ask(case["prompt"], **case["settings"]) for _ in range(2))
        assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 32)
        assert tier_blocks(mesh, "loaded") == tier_blocks(mesh, "unreadable") == 0
    assert old < set(folder.rglob("*.kv"))
    assert not capfd.readouterr().err
