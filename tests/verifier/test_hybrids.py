"""With windows and recurrent layers too, nothing changes a token or a bit of its logprobs."""

import random
from itertools import count

import pytest

from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.fakes import opening
from support.families import HYBRIDS
from support.verifiers import Verifier
from verifier_svc.sequence import Sequence

TEXT = random.Random(0).choices(range(3, VOCAB_SIZE), k=80)
PROMPTS = [TEXT[:1], TEXT[:16], TEXT[7:40], TEXT[20:79]]
BLOCK, ANSWER = 8, 24


def request(prompt, max_tokens=ANSWER, generated=(), **fields):
    made = opening(prompt, max_tokens=max_tokens, temperature=0.8, seed=len(prompt), logprobs=3)
    made.MergeFrom(type(made)(generated_token_ids=generated, **fields))
    return made


class Family:
    def __init__(self, folder, config, cache_dtype):
        self._folder, self._numbers = folder, count()
        self._model = write_checkpoint(folder / "model", **config)
        self._flags = [f"--kv-cache-dtype={cache_dtype}", f"--block-size={BLOCK}"]
        self._plain = self.start()
        self.texts, self.answers = zip(*map(self.plainly, PROMPTS), strict=True)

    def start(self, **sizes):
        pool = self._folder / f"pool{next(self._numbers)}"
        return Verifier(self._model, pool, *self._flags, **sizes)

    def plainly(self, prompt):
        """Alone, in one chunk, with no draft and no reuse."""
        [sequence], [answer] = self._plain.answer([request(prompt, cache_nonce=b"1")])
        assert len(answer) == ANSWER and not sequence.admission.cached_tokens
        return sequence.tokens, answer


@pytest.fixture(
    scope="module",
    params=[(name, dtype) for name in HYBRIDS for dtype in ("auto", "fp8")],
    ids="-".join,
)
def family(request, tmp_path_factory):
    name, cache_dtype = request.param
    return Family(tmp_path_factory.mktemp("hybrid"), HYBRIDS[name], cache_dtype)


@pytest.mark.parametrize("rows", [1, 7, 40])
def test_trees_and_chunks_of_any_size(family, rows):
    verifier = family.start(rows=rows)
    assert verifier.groups.windows or verifier.groups.snapshot_blocks
    assert verifier.answer(map(request, PROMPTS), family.texts)[1] == list(family.answers)
    assert rows == 1 or verifier.accepted > 8


def test_hits_after_a_prompt_after_an_answer_and_where_prompts_part(family):
    verifier, prompt, text = family.start(rows=40), PROMPTS[-1], family.texts[-1]
    verifier.answer([request(prompt)], [text])
    later = [prompt, text + TEXT[:5], prompt[:27] + TEXT[:9], prompt[:27] + TEXT[9:20]]
    hits = []
    for each in later:
        text, plain = family.plainly(each)
        [sequence], [answer] = verifier.answer([request(each)], [text])
        assert answer == plain
        hits.append(sequence.admission.cached_tokens)
    assert hits == [56, 80, 0 if verifier.groups.snapshot_blocks else 24, 24]


def test_preemption(family):
    verifier = family.start(rows=40, tokens=len(family.texts[-1]))
    requests = [request(PROMPTS[1], cache_salt=f"{salt}") for salt in range(6)]
    assert verifier.answer(requests, [family.texts[1]] * 6)[1] == [family.answers[1]] * 6
    assert verifier.scheduler.preempted and verifier.accepted


def test_hand_off_and_failover(family):
    prefill, decoder = family.start(rows=13), family.start(rows=40)
    decoder.service.lender = prefill.service
    for prompt, text, plain in list(zip(PROMPTS, family.texts, family.answers, strict=True))[1:]:
        fields = {"cache_nonce": b"1"} if len(prompt) == 33 else {"cache_salt": f"{len(prompt)}"}
        _, [first] = prefill.answer([request(prompt, hand_off=True, **fields)])
        taken, transfers = request(prompt, generated=[first[0][0]], **fields), []
        decoder.pool.pull(Sequence(taken).table, len(prompt), transfers.append)
        [sequence], [rest] = decoder.answer([taken], [text])
        assert first + rest == plain
        assert transfers[0].moved_blocks > len(prompt) // BLOCK
        assert sequence.admission.cached_tokens == len(prompt) // BLOCK * BLOCK

        resumed = request(prompt, generated=text[len(prompt) :][:11], **fields)
        assert prefill.answer([resumed], [text])[1] == [plain[11:]]
    assert decoder.accepted and prefill.accepted
