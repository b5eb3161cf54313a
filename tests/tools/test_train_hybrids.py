"""Heads for the families with windows or recurrent layers."""

import json

import pytest

from draftmesh.tools.training import trainer
from draftmesh.tools.training.answers import read_answers
from support.checkpoints import CORPUS, write_checkpoint
from support.driver import COST, Driver
from support.fakes import opening
from support.families import HYBRIDS, VARIANTS
from support.training import train_head
from support.verifiers import Verifier
from verifier_svc.speculation.policy import DraftPolicy

MODELS = {name: HYBRIDS[name] for name in ("gemma4", "gpt-oss", "nemotron3")} | {
    name: VARIANTS[name] for name in ("gemma3-multimodal", "qwen3.5-moe")
}


def served(verifier, prompts, **sampling):
    """Each prompt's tokens with their logprobs, and the sources of all drafted nodes."""
    policy = DraftPolicy(None, "none", COST())
    driver = Driver(verifier.scheduler, verifier.runner, verifier.proposers, policy=policy)
    opens = [opening(p, n, 12, logprobs=2, **sampling) for n, p in enumerate(prompts)]
    answers, drafted = [[] for _ in prompts], []
    while sum(map(len, answers)) < 12 * len(prompts):
        updates, opens = driver.turn(*opens), []
        for update in updates:
            answers[update.sequence_id] += zip(update.token_ids, update.logprobs, strict=True)
            drafted += update.drafted_sources
    return answers, drafted


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_trains_on_the_models_own_answers_and_changes_no_bit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_BATCH_TOKENS", 100)
    model, prompts = write_checkpoint(tmp_path / "model", **MODELS[name]), tmp_path / "p.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": CORPUS[n::3]}) for n in range(3)))
    flags = ["--steps=2", "--max-tokens=12", f"--answers={tmp_path / 'answers'}"]
    for kind in ("mtp", "eagle3", "dflash"):
        head = train_head(model, prompts, tmp_path / kind, f"--kind={kind}", *flags)
        answers = read_answers(tmp_path / "answers").values()
        texts = [answer.tokens[: answer.start].tolist() for answer in answers]
        verifier = Verifier(model, tmp_path / f"{kind}.pool", drafter=f"{kind}:{head}", rows=24)
        speculated, drafted = served(verifier, texts, draft_tokens=4)
        assert speculated == served(verifier, texts, draft_tokens=0)[0] and kind in drafted
        for answer, its in zip(answers, speculated, strict=True):
            learned = answer.tokens[answer.start :].tolist()
            assert learned == [token for token, _ in its][: len(learned)]
