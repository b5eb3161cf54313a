"""Whatever is delayed, lost, cancelled, preempted or killed, each answer is the undisturbed one."""

import random
from collections import Counter, defaultdict

import pytest

from draftmesh.v1.common_pb2 import Open
from draftmesh.v1.gateway_pb2 import Usage
from gateway.errors import RequestError
from support import toy
from support.fakes import opening
from support.world import World
from verifier_svc import crash_trials

MAX_FAULTS = 3  # four in a row, and the last two in its trials, are held against a request


class Request:
    def __init__(self, rng, relay, prompt):
        settings = {"max_tokens": rng.randint(1, 16), "n": rng.choice([1, 1, 3])}
        settings |= {"seed": rng.randrange(9), "stop_token_ids": rng.choice([[], [], [0]])}
        settings |= {"prompt_logprobs": 0} if rng.random() < 0.3 else {}
        self.opening, self.relay, self.usage = opening(prompt, 0, **settings), relay, Usage()
        self.tokens, self.scores = defaultdict(list), defaultdict(list)
        self.accepted, self.error, self.cancelled = 0, None, False
        self.ids = relay.open(
            self.opening, bytes(prompt[:4]), self, self.usage, relay.fingerprint("")
        )

    def put(self, step):
        if isinstance(step, RequestError):
            self.error = step
            return self.cancel()
        sequence_id, update, _ = step
        assert not update.refusal
        self.tokens[sequence_id] += update.token_ids
        self.scores[sequence_id] += [entry.rank for entry in update.prompt_logprobs]
        self.accepted += len(update.accepted_sources)
        return None

    def cancel(self):
        self.cancelled = True
        for sequence_id in self.ids:
            self.relay.close(sequence_id)

    def check(self):
        prompt, sampling = self.opening.prompt_token_ids[:], self.opening.sampling
        assert (self.error is not None) == (toy.POISON in prompt)
        scored = toy.slots_of(prompt)[:-1] if sampling.HasField("prompt_logprobs") else []
        for choice, sequence_id in enumerate(self.ids):
            request = Open(sampling=sampling, choice=choice)
            for got, expected in [
                (self.tokens[sequence_id], toy.continuation(request, prompt, sampling.max_tokens)),
                (self.scores[sequence_id], [] if choice else [*map(toy.score, scored)]),
            ]:
                assert got == (expected[: len(got)] if self.cancelled else expected)


def run(seed, poisoned, *model):
    rng = random.Random(seed)
    world, requests = World(rng, *model), []
    stems = [rng.choices(range(toy.POISON), k=22) for _ in range(2)]
    prompts = [[*rng.choice(stems)[: rng.randint(0, 22)], rng.randrange(3)] for _ in range(6)]
    if poisoned:
        prompts[rng.randrange(6)][-1] = toy.POISON
    faults = set() if poisoned else set(rng.sample(range(4, 50), rng.randint(0, MAX_FAULTS)))
    for moment in range(3000):
        world.advance()
        relay = rng.choice(world.relays)
        if prompts and relay.decoders.ready() and rng.random() < 0.3:
            requests.append(Request(rng, relay, prompts.pop()))
        if moment in faults:
            world.disturb()
        if requests and not poisoned and rng.random() < 0.02:
            rng.choice(requests).cancel()
        if not prompts and not any(relay.load for relay in world.relays) and world.is_idle():
            break
    else:
        raise AssertionError("an answer never ended, or a block never came back")

    for verifier in world.verifiers.values():
        verifier.cache.audit()
        world.seen["preemptions"] += verifier.scheduler.preempted
    assert not any(wire.link.sequences for wire in world.wires)
    for request in requests:
        request.check()
        usage = request.usage
        world.seen.update(usage.handoffs.outcomes, failovers=usage.failovers)
        world.seen.update(hits=usage.cached_tokens, accepted=request.accepted)
    return world.seen


def run_all(seeds, poisoned, *model):
    seen = Counter()
    for seed in seeds:
        try:
            seen += run(seed, poisoned, *model)
        except Exception as error:
            error.add_note(f"the seed is {seed}")
            raise
    return seen


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(crash_trials, "FLUSH_SECONDS", 0)


def test_every_answer_is_the_undisturbed_one_and_every_block_comes_back():
    seen = run_all(range(2000), poisoned=False)
    for event in (
        "preemptions",
        "failovers",
        "hits",
        "accepted",
        "done",
        "failed",
        "late",
        "no_room",
    ):
        assert seen[event] > 20, f"the schedules hardly have {event}: {seen}"


@pytest.mark.parametrize(
    ("model", "events"),
    [
        (((5, 5), 0), ["given back"]),
        (((), 3), ["restored"]),
        (((2, 8), 2), ["given back", "restored"]),
    ],
    ids=["windows", "recurrent", "both"],
)
def test_so_it_is_with_windowed_groups_and_recurrent_state(model, events):
    seen = run_all(range(60), False, model)
    for event in ("preemptions", "failovers", "hits", "accepted", "done", *events):
        assert seen[event] > 5, f"the schedules hardly have {event}: {seen}"


def test_a_request_that_kills_verifiers_fails_and_its_batch_mates_do_not():
    assert run_all(range(300), poisoned=True)["failovers"] > 300 * 4
