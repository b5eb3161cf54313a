"""The disk tier, as a client sees it."""

from support.checkpoints import VOCAB_SIZE
from support.meshes import eventually, start_mesh
from support.scraping import scrape

SETTINGS = {"max_tokens": 12, "temperature": 0.8, "seed": 1, "ignore_eos": True, "logprobs": 3}


def prompt(number):
    return [3 + (number + 7 * index) % (VOCAB_SIZE - 3) for index in range(100)]


def test_blocks_come_back_after_eviction_and_after_a_restart(target, tmp_path):
    """The target drafts for itself, so a wrong block in the draft pool would lower acceptance."""
    flags = [f"--drafter=model:{target}", "--draft-tokens=3", "--draft-timeout=none"]
    flags += [f"--kv-disk-dir={tmp_path}", "--max-model-len=128", "--max-num-seqs=1"]

    def blocks(mesh, outcome):
        return scrape(mesh.local.url)("draftmesh_tier_blocks_total", tier="disk", outcome=outcome)

    def ask(mesh, number, **more):
        answer = mesh.ask(prompt(number), **SETTINGS, **more)
        return answer, answer.speculation, answer.usage.cached_tokens

    with start_mesh(target, *flags) as mesh:
        assert mesh.pool().total_blocks == 8
        *first, cached = ask(mesh, 0)
        assert cached == 0
        eventually(lambda: blocks(mesh, "saved") == 6)
        *second, _ = ask(mesh, 1)
        eventually(lambda: blocks(mesh, "saved") == 12)
        assert ask(mesh, 0) == (*first, 96)
        assert blocks(mesh, "loaded") >= 10
        earlier = set(tmp_path.rglob("*.kv"))
        *last, _ = ask(mesh, 2)
    for file in earlier:
        file.write_bytes(file.read_bytes()[:-1])

    with start_mesh(target, *flags) as mesh:
        assert ask(mesh, 2) == (*last, 96)
        assert blocks(mesh, "loaded") == 12
        assert ask(mesh, 1) == (*second, 0)
        assert blocks(mesh, "unreadable") > 0
        assert ask(mesh, 2, cache_salt="another tenant") == (*last, 0)
