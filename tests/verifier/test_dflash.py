"""A DFlash head through the features of the mesh. `make test-dflash` runs these."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support.deepseek import generated_text, prompt_of
from support.dflash import write_head
from support.hybrids import write_hybrid
from support.meshes import start_mesh
from support.scraping import scrape
from support.training import train_head

pytestmark = pytest.mark.slow
LENGTHS = [1, 2, 15, 16, 17, 32, 33, 100]
# Each length has one of these, in turn.
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0.8, "structured_output": {"regex": "[a-y ,]{400}"}},
    {"temperature": 0, "frequency_penalty": 0.2},
]


@pytest.fixture(scope="module")
def flags(trained, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("dflash"), random.Random(0)
    (folder / "prompts").write_text("".join(f"{generated_text(rng, 2)}\n" for _ in range(70)))
    head = train_head(trained, folder / "prompts", folder / "head", "--kind=dflash", "--steps=60")
    tree = ["--draft-tokens=9", "--draft-branches=2", "--draft-timeout=none"]
    return [f"--drafter=dflash:{head}", *tree, "--threads=1"]


def ask_all(mesh, trained, salt="", threads=1, **more):
    def ask(length, settings):
        settings = settings | {"seed": length, "max_tokens": 45, "min_tokens": 45, "logprobs": 2}
        prompt = prompt_of(trained, length, length)
        return mesh.ask(prompt, **settings, **more, cache_salt=f"{salt} {length}")

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(ask, LENGTHS, 2 * SETTINGS))


def speculation(answers):
    return [answer.speculation for answer in answers]


def per_step(answers):
    return sum(len(a.token_ids) for a in answers) / sum(a.speculation.steps for a in answers)


@pytest.fixture(scope="module")
def expected(trained, flags):
    with start_mesh(trained, *flags) as mesh:
        drafted, plain = ask_all(mesh, trained), ask_all(mesh, trained, "plain", draft_tokens=0)
        assert drafted == plain and per_step(plain) == 1
        # With no budget the head still wrote its slots, or these hits would draft badly.
        assert speculation(ask_all(mesh, trained, "plain")) == speculation(drafted)
        # A guess that the grammar forbids is never made, and one that it forces always is.
        commas = {"structured_output": {"regex": ",{40}"}, "temperature": 0.8, "max_tokens": 36}
        forced = mesh.ask(prompt_of(trained, 5), **commas)
        assert (forced.speculation.steps, forced.speculation.accepted) == (5, 31)
    return drafted


def test_it_is_accepted_greedy_sampled_with_a_grammar_and_with_penalties(expected):
    for kind in range(len(SETTINGS)):
        assert per_step(expected[kind :: len(SETTINGS)]) > 2


def test_chunks_hits_and_a_hand_off_give_the_same_drafts(trained, flags, expected):
    # A step has rows for a block's tokens and a whole tree, which follow a hand-off together.
    split = ["--prefill=1", "--min-prefill-tokens=15", "--max-num-batched-tokens=27"]
    with start_mesh(trained, *flags, *split) as mesh:
        handed, cached = ask_all(mesh, trained), ask_all(mesh, trained)
    assert handed == cached == expected
    assert speculation(handed) == speculation(cached) == speculation(expected)
    for length, answer in zip(LENGTHS[2:], handed[2:], strict=True):
        assert sum(answer.usage.handoffs.moved_blocks.values()) == length // 16
    assert [a.usage.cached_tokens for a in cached] == [(n - 1) // 16 * 16 for n in LENGTHS]


def test_preemption_and_a_full_pool_change_no_token(trained, flags, expected):
    with start_mesh(trained, *flags, "--kv-cache-memory-bytes=160KiB") as mesh:
        together = ask_all(mesh, trained, threads=len(LENGTHS))
        assert scrape(mesh.local.url)("draftmesh_preemptions_total") > 0
    assert together == expected and per_step(together) > 0.8 * per_step(expected)


@pytest.mark.parametrize("layout", [[], ["--data-parallel-attention"]])
def test_two_ranks_draft_as_one_does(trained, flags, expected, layout):
    with start_mesh(trained, *flags, "--tensor-parallel-size=2", *layout) as mesh:
        answers = ask_all(mesh, trained, threads=4)
    assert [a.token_ids for a in answers] == [a.token_ids for a in expected]
    assert per_step(answers) == pytest.approx(per_step(expected), rel=0.05)


def test_a_recurrent_target_gives_the_same_drafts_after_a_hit(tmp_path):
    """The head is untrained, and agrees with the model as far as their shared noise decides."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    model, head = write_hybrid(tmp_path / "model"), write_head(tmp_path / "head", **kinds)
    flags = [f"--drafter=dflash:{head}", "--draft-tokens=5", "--draft-timeout=none", "--threads=1"]
    prompt, hot = list(range(3, 73)), {"temperature": 5, "seed": 1, "logprobs": 1}
    with start_mesh(model, *flags, "--max-num-batched-tokens=30") as mesh:
        ask = partial(mesh.ask, prompt, **hot, max_tokens=40, ignore_eos=True)
        cold, cached = ask(), ask()
        assert cold == cached == ask(draft_tokens=0)
    assert cached.usage.cached_tokens == 64
    assert cold.speculation == cached.speculation and per_step([cold]) > 2
