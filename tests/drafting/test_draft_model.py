import json
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from draftmesh.drafting import model_proposer
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.engine import Engine
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.proposers.draft_model import cache
from draftmesh.drafting.proposers.draft_model import proposer as draft_model
from draftmesh.drafting.proposers.draft_model.token_map import token_map
from draftmesh.drafting.proposers.ngram import NgramProposer
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh.v1.drafter_pb2 import ProposeRequest
from support.checkpoints import VOCAB_SIZE, edit_weights, write_tokenizer
from support.fakes import local_pool, opening
from support.models import cache_for, load, logits_of, sample_with
from support.proposers import Driven

FOUR = Budget(tokens=4)


@pytest.fixture(scope="module")
def vocabulary(target):
    return Vocabulary(Checkpoint(str(target)))


@pytest.fixture
def make(draft, vocabulary):
    def make(blocks=32, max_length=256, ahead=False, folder=draft):
        model = load(folder, dtype="bfloat16").model
        pool, memory = local_pool(blocks, 16), cache_for(model, 16 * blocks)
        proposer = draft_model.DraftModel(
            model,
            cache.DraftCache(model, pool, memory, max_length),
            token_map(vocabulary, Vocabulary(Checkpoint(str(folder))), model.kernels.device),
            CostModel(1e9, 1e6),
            sampler_factory(vocabulary),
            ahead,
        )
        return Driven(proposer)

    return make


@pytest.fixture
def answer(target, vocabulary):
    """The target's next tokens."""
    model = load(target, dtype="bfloat16").model
    make_sampler = sampler_factory(vocabulary)

    def answer(sequence, count):
        sampler, tokens = make_sampler(sequence.request), list(sequence.tokens)
        for _ in range(count):
            sampler.follow(tokens)
            tokens.append(sample_with(model.kernels, sampler, logits_of(model, tokens)[-1]))
        return tokens[len(sequence.tokens) :]

    return answer


@pytest.fixture
def clock(monkeypatch):
    """The proposer's. It stands still unless a test moves it."""
    clock = SimpleNamespace(now=0)
    clock.monotonic, clock.monotonic_ns = lambda: clock.now, lambda: int(1e9 * clock.now)
    for module in (draft_model, cache, model_proposer):
        monkeypatch.setattr(module, "time", clock)
    return clock


def opened(proposer, prompt, grammar=""):
    request = opening(prompt, temperature=0.7, seed=3)
    request.grammar = grammar
    proposer.open(sequence := Sequence(request))
    return sequence


def rows_computed(proposer, clock=None):
    """A list that gets each pass's number of rows. On the clock, a pass takes a second."""
    rows, model = [], proposer._model
    forward = model.forward

    def counted(tokens, *rest):
        rows.append(len(tokens))
        if clock:
            clock.now += 1
        return forward(tokens, *rest)

    model.forward = counted
    return rows


def rest(proposer):
    while proposer.work_ahead():
        pass


def alone(proposer, prompt):
    sequence = opened(proposer, prompt)
    return proposer.propose({sequence: FOUR}, None)[sequence]


def test_the_same_text_gives_the_same_draft_whatever_was_guessed_before(make):
    proposer = make()
    sequence, other = opened(proposer, range(3, 40)), opened(proposer, [9])
    for accepted in (0, 4, 2, 3, 1, 4, None, 0):
        chain = proposer.propose({other: FOUR, sequence: FOUR}, None)[sequence]
        assert chain == alone(make(), sequence.tokens)
        assert len(chain) == 4 and max(chain.tokens) < VOCAB_SIZE
        # None: many steps went by with no budget.
        sequence.tokens += range(50) if accepted is None else [*chain.tokens[:accepted], 5]


def with_a_tier(proposer, prompt):
    """A sequence whose blocks all seem to be on disk, and the future of their load."""
    sequence, pool, load = opened(proposer, prompt), proposer._cache.pool, Future()
    pool.service.tier.update(pool._keys.before(proposer._cache.tables[sequence], len(prompt)))
    pool.service.load = lambda *_: load
    return sequence, load


@pytest.mark.parametrize("length", [20, 100])
def test_a_block_that_a_tier_has_lost_costs_no_draft(make, length):
    proposer = make()
    sequence, load = with_a_tier(proposer, range(length))
    load.set_result(0)
    assert proposer.propose({sequence: FOUR}, None)[sequence] == alone(make(), range(length))


def test_after_a_late_load_has_failed_the_prompt_is_still_read_in_chunks(make):
    proposer = make()
    (sequence, load), rows = with_a_tier(proposer, range(100)), rows_computed(proposer)
    asks, later = {sequence: FOUR}, time.monotonic() + 600
    assert not proposer.propose(asks, later)
    load.set_result(0)
    assert not proposer.propose(asks, later)
    assert proposer.propose(asks, later)[sequence] == alone(make(), range(100))
    assert max(rows) == cache.CHUNK_TOKENS


def test_on_its_own_device_it_reads_a_long_prompt_between_rounds(make):
    proposer = make(ahead=True)
    long, short = opened(proposer, range(200)), opened(proposer, [9])
    asks, later = {long: FOUR, short: FOUR}, time.monotonic() + 600
    assert list(proposer.propose(asks, later)) == [short]
    assert (long.prefill_ns, short.prefill_ns) == (0, None)
    rest(proposer)
    assert not proposer.propose(asks, time.monotonic())[long]
    assert proposer.propose(asks, later)[long] == alone(make(), range(200))


def test_on_shared_cores_it_works_only_within_the_rounds_that_ask(make, clock):
    proposer = make()
    rows, long = rows_computed(proposer, clock), opened(proposer, range(200))
    short = opened(proposer, [9])
    assert not proposer.work_ahead() and not rows
    assert not proposer.propose({long: FOUR}, clock.now + 2.5)
    assert (rows, long.prefill_ns) == ([32, 32], 2e9)
    # A sequence that is ready keeps half of the time.
    assert list(proposer.propose({long: FOUR, short: FOUR}, clock.now + 5)) == [short]
    assert rows[2:] == [32, 32, 1, 1] and not proposer.work_ahead()
    assert proposer.propose({long: FOUR}, clock.now + 9)[long] == alone(make(), range(200))


def test_a_prompt_is_read_only_if_that_takes_less_than_its_drafts_will_save(make, clock):
    proposer = make()
    rows, engine, sequences = (
        rows_computed(proposer, clock),
        Engine([proposer.proposer], VOCAB_SIZE),
        {},
    )

    def ask(number, prompt, seconds):
        rows.clear()
        request = ProposeRequest(opens=[opening(prompt, number)])
        request.extensions.add(
            sequence_id=number, budget=Budget(tokens=1, prefill_ns=seconds * 10**9)
        )
        [draft] = engine.round(sequences, request).drafts
        return len(draft.token_ids), draft.prefill_ns if draft.HasField("prefill_ns") else None

    assert ask(1, range(200), 1) == (0, 2e9)  # until it has learnt its speed
    assert ask(2, range(1, 201), 4) == (0, 0) and not rows
    assert ask(2, range(1, 201), 6) == (1, 6e9)
    assert ask(2, range(1, 201), 0) == (1, None)
    assert ask(3, range(1, 241), 1) == (1, 1e9)  # most of it is cached


def test_a_slow_spell_does_not_bar_long_prompts_for_good(make, clock):
    proposer = make()
    rows, forward = rows_computed(proposer), proposer._model.forward

    def drafts(first, pass_seconds):
        def timed(*arguments):
            clock.now += pass_seconds
            return forward(*arguments)

        proposer._model.forward = timed
        sequence = opened(proposer, range(first, first + 200))
        trees = proposer.propose({sequence: Budget(tokens=1, prefill_ns=10**9)}, None)
        proposer.close(sequence)
        clock.now += 30
        return bool(trees)

    assert not any(drafts(first, 1) for first in range(20))
    assert 2 < len(rows) < 0.015 * clock.now  # its probes take 1% of the time
    assert [drafts(first, 0.01) for first in range(20, 35)][-2:] == [True, True]


def test_a_sequence_past_the_drafters_context_spoils_no_other(make):
    proposer = make(max_length=32, ahead=True)
    sequences = [opened(proposer, range(length)) for length in (5, 31, 32, 33)]
    chains = proposer.propose(dict.fromkeys(sequences, FOUR), None)
    assert [len(chains.get(sequence, [])) for sequence in sequences] == [4, 2, 1, 0]
    assert chains[sequences[0]] == alone(make(), range(5))
    rest(proposer)
    assert all(len(table.blocks) <= 2 for table in proposer._cache.tables.values())


def test_a_sequence_that_outgrows_the_drafters_context_gives_up_its_blocks(make):
    proposer = make(blocks=2, max_length=32)
    long, short = opened(proposer, range(24)), opened(proposer, range(5))
    assert proposer.propose({long: FOUR}, None)[long]
    long.tokens += range(9)
    assert proposer.propose({long: FOUR, short: FOUR}, None) == {short: alone(make(), range(5))}
    proposer.close(long)
    proposer.close(short)
    proposer._cache.pool.service.audit()


def test_a_waiting_sequence_gives_up_its_blocks_to_one_that_decodes(make):
    proposer = make(blocks=4, ahead=True)
    waiting = opened(proposer, range(60))
    rest(proposer)
    assert alone(proposer, range(20)) == alone(make(), range(20))
    assert proposer.propose({waiting: FOUR}, None)[waiting] == alone(make(), range(60))


def test_a_cache_hit_on_prompt_or_answer_gives_the_same_draft(make):
    proposer = make()
    sequence = opened(proposer, range(3, 30))
    for accepted in (4, 1, 4, 0, 4, 4):
        chain = proposer.propose({sequence: FOUR}, None)[sequence]
        sequence.tokens += [*chain.tokens[:accepted], 5]
    proposer.close(sequence)
    rows = rows_computed(proposer)
    for length in (16, 17, 32, 33, 49):
        rows.clear()
        assert alone(proposer, sequence.tokens[:length]) == alone(make(), sequence.tokens[:length])
        assert rows == [(length - 1) % 16 + 1, 1, 1, 1]


@pytest.mark.parametrize("ahead", [False, True])
def test_answers_to_one_prompt_read_it_once(make, ahead):
    proposer = make(ahead=ahead)
    rows, sequences = rows_computed(proposer), [opened(proposer, range(100)) for _ in range(3)]
    rest(proposer)
    drafts = proposer.propose(dict.fromkeys(sequences, FOUR), time.monotonic() + 600)
    assert rows == [32, 32, 32, 3 * 4, 3, 3, 3]
    assert list(drafts.values()) == [alone(make(), range(100))] * 3


def test_a_tree_that_the_deadline_cut_short_leaves_the_cache_right(make, clock):
    proposer, budget, depths = make(), Budget(tokens=9, branches=3), set()
    rows_computed(proposer, clock)
    sequence = opened(proposer, range(3, 20))
    for ticks in (1, 3, 4, 1000, 3, 1000):
        tree = proposer.propose({sequence: budget}, clock.now + ticks)[sequence]
        depths.add(max(tree.depths()))
        path = [max(range(len(tree)), key=lambda node: (tree.depths()[node], node))]
        while tree.parents[path[0]] >= 0:
            path.insert(0, tree.parents[path[0]])
        sequence.tokens += [*(tree.tokens[node] for node in path), 5]
    assert len(depths) > 2
    assert proposer.propose({sequence: FOUR}, None)[sequence] == alone(make(), sequence.tokens)


@pytest.mark.parametrize(
    ("budget", "grammar"),
    [(FOUR, ""), (Budget(tokens=8, branches=3), ""), (FOUR, "start: /[a-z ]{999}/")],
)
def test_most_drafts_are_ready_ahead_and_all_are_those_made_in_turn(
    make, answer, clock, budget, grammar
):
    ahead, in_turn = make(ahead=True), make()
    sequence, rows, at_once = opened(ahead, range(3, 9), grammar), rows_computed(ahead), []
    in_turn.open(sequence)
    for round_ in range(14):
        rows.clear()
        tree = ahead.propose({sequence: budget}, None)[sequence]
        at_once.append(not rows)
        assert tree == in_turn.propose({sequence: budget}, None)[sequence]
        if round_ < 10:
            rest(ahead)
        else:  # the request interrupts it
            for _ in range(round_ - 10):
                ahead.work_ahead()
        tokens = answer(sequence, 1 + max(tree.depths()))
        sequence.tokens += tokens[: len(tree.path(tokens)) + 1]
        clock.now += 1
    assert sum(at_once[1:11]) >= 7 and not in_turn.work_ahead()
    ahead.close(sequence)
    ahead._cache.pool.service.audit()


def test_a_priced_tree_goes_on_past_the_nodes_that_were_not_worth_computing_ahead(
    make, answer, clock
):
    proposer = make(ahead=True)
    budget = Budget(tokens=12, branches=4, token_ns=4 * 10**9, min_acceptance=[0.02] * 12)
    sequence, rows = opened(proposer, range(3, 9)), rows_computed(proposer, clock)
    ready = []  # the depths of the trees that needed no pass
    for _ in range(12):
        rows.clear()
        tree, answered = proposer.propose({sequence: budget}, None)[sequence], clock.now
        ready += [] if rows else [max(tree.depths())]
        rest(proposer)
        tokens = answer(sequence, 1 + max(tree.depths()))
        sequence.tokens += tokens[: len(tree.path(tokens)) + 1]
        clock.now = max(clock.now, answered + 10)
    assert len(ready) >= 5 and min(ready) >= 2
    assert proposer.propose({sequence: FOUR}, None)[sequence] == alone(make(), sequence.tokens)


def test_no_pass_ahead_begins_that_the_next_request_would_wait_for(make, clock):
    proposer = make(ahead=True)
    rows, sequence = rows_computed(proposer, clock), opened(proposer, range(3, 9))
    proposer.propose({sequence: FOUR}, None)
    clock.now += 2.5
    sequence.tokens += [5, 5]
    proposer.propose({sequence: FOUR}, None)
    rows.clear()
    rest(proposer)
    assert len(rows) == 2


def test_with_kernels_that_take_no_tree_it_drafts_ahead_along_one_chain(make, monkeypatch):
    proposer = make(ahead=True)
    monkeypatch.setattr(type(proposer._cache.memory), "trees", False)
    rows, sequence = rows_computed(proposer), opened(proposer, range(3, 9))
    chain = proposer.propose({sequence: Budget(tokens=4, branches=3)}, None)[sequence]
    rest(proposer)
    assert proposer._expansions[sequence].parents == list(range(-1, 7))
    sequence.tokens += chain.tokens
    sequence.tokens += alone(make(), sequence.tokens).tokens[:1]
    rows.clear()
    assert proposer.propose({sequence: FOUR}, None)[sequence] == alone(make(), sequence.tokens)
    assert not rows


@pytest.mark.parametrize("grammar", ["", "start: /[a-z ]{999}/"])
def test_the_target_under_other_ids_is_always_accepted(make, answer, copy, grammar):
    order = [0, 1, 2, *range(VOCAB_SIZE - 3, 2, -1), VOCAB_SIZE - 2, VOCAB_SIZE - 1]
    spec = json.loads((copy / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {token: order[n] for token, n in spec["model"]["vocab"].items()}
    (copy / "tokenizer.json").write_text(json.dumps(spec))
    edit_weights(copy, lambda t: t.update({n: t[n][order] for n in t if len(t[n]) == VOCAB_SIZE}))
    proposer = make(folder=copy)
    sequence = opened(proposer, range(3, 50), grammar)
    for _ in range(5):
        tokens = answer(sequence, 5)
        assert proposer.propose({sequence: FOUR}, None)[sequence].tokens == tokens[:4]
        sequence.tokens += tokens


def test_tokens_that_the_draft_model_lacks_are_spelt_out_and_never_drafted(make, vocabulary, copy):
    write_tokenizer(copy, "quite other words make quite other merges")
    ours, theirs = vocabulary.tokenizer, Vocabulary(Checkpoint(str(copy))).tokenizer
    proposer, words = make(folder=copy), ours.encode(" the verifier checks tokens é").ids
    sequence = opened(proposer, words)
    for _ in range(4):
        tree = proposer.propose({sequence: FOUR}, None)[sequence]
        assert len(tree) == 4 and tree == alone(make(folder=copy), sequence.tokens)
        assert all(theirs.token_to_id(ours.id_to_token(token)) is not None for token in tree.tokens)
        read = proposer._cache.tables[sequence].tokens
        assert len(read) > len(sequence.tokens)
        assert theirs.decode(read) == ours.decode(sequence.tokens)
        sequence.tokens += tree.tokens[:2] + words


def test_a_lookup_drafts_for_the_model_which_then_needs_fewer_passes(make):
    def passes(*others):
        proposer = make()
        sequence, rows = opened(proposer, range(3, 30)), rows_computed(proposer)
        for other in others:
            other.open(sequence)
            other.advance(sequence, [*chain.tokens, *sequence.tokens])  # as if it had come before
        tree = proposer.propose({sequence: FOUR}, None, others)[sequence]
        assert (tree.tokens, tree.sources[:2]) == (chain.tokens, ["model"] * 2)
        return len(rows)

    chain = alone(make(), range(3, 30))
    assert (passes(), passes(NgramProposer(4, True, False, 99, shared=False))) == (4, 1)


def test_of_a_long_prompt_it_reads_as_much_as_its_drafts_will_pay_for(make, clock):
    proposer = make(blocks=64, max_length=512)
    rows = rows_computed(proposer, clock)

    def read(prompt, seconds):
        rows.clear()
        sequence = opened(proposer, prompt)
        budget = Budget(tokens=1, token_ns=1, prefill_ns=seconds * 10**9)
        tree, count = proposer.propose({sequence: budget}, None)[sequence], sum(rows)
        assert (
            tree and proposer._cache.tables[sequence].tokens == prompt[:16] + prompt[16 - count :]
        )
        proposer.close(sequence)
        return count

    prompts = [list(range(first, first + 250)) for first in range(4)]
    assert read(prompts[0], 1000) == 96  # until it has learnt its speed, 32 tokens a second
    assert [read(*each) for each in zip(prompts[1:], (4, 20, 40), strict=True)] == [96, 160, 250]
