"""A model's plain answers, and verifiers whose answers must equal them."""

import random
from itertools import count

from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.fakes import opening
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

    def check_hand_off_and_failover(self):
        prefill, decoder = self.start(rows=13), self.start(rows=40)
        decoder.service.lender, groups = prefill.service, prefill.groups
        for prompt, text, plain in list(zip(PROMPTS, self.texts, self.answers, strict=True))[1:]:
            fields = (
                {"cache_nonce": b"1"} if len(prompt) == 33 else {"cache_salt": f"{len(prompt)}"}
            )
            _, [first] = prefill.answer([request(prompt, hand_off=True, **fields)])
            taken, transfers = request(prompt, generated=[first[0][0]], **fields), []
            decoder.pool.pull(Sequence(taken).table, len(prompt), transfers.append)
            [sequence], [rest] = decoder.answer([taken], [text])
            assert first + rest == plain
            further = transfers[0].moved_blocks - len(prompt) // BLOCK
            assert further > 0 if groups.windows or groups.snapshot_blocks else further == 0
            assert sequence.admission.cached_tokens == len(prompt) // BLOCK * BLOCK

            resumed = request(prompt, generated=text[len(prompt) :][:11], **fields)
            assert prefill.answer([resumed], [text])[1] == [plain[11:]]
        assert decoder.accepted and prefill.accepted
