"""Gemma 4's assistants against transformers'."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.config.drafters import Drafters
from draftmesh.drafting.proposer import Ask
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.v1.common_pb2 import Budget
from support.assistants import CLUSTERS, assistant_logits, their_logits, write_assistant
from support.checkpoints import VOCAB_SIZE, edit_weights, write_checkpoint
from support.fakes import opening
from support.families import GEMMA4, VARIANTS
from support.models import load
from support.verifiers import Verifier
from verifier_svc.sequence import Sequence

TOKENS = torch.randint(3, VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
WINDOW = GEMMA4["sliding_window"]


def read(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gemma"), **GEMMA4, dtype=torch.float32)


@pytest.mark.parametrize("settings", [{}, CLUSTERS, {"tie_word_embeddings": False}])
def test_its_logits_are_those_of_transformers(gemma, tmp_path, settings):
    folder = write_assistant(tmp_path, GEMMA4, **settings)
    main, assistant = read(gemma), read(folder)
    for kernels in draftmesh_kernels.available():
        loaded = load(gemma, kernels, drafter=f"assistant:{folder}")
        for length in (2, len(TOKENS)):
            expected = their_logits(main, assistant, TOKENS[:length], 3, WINDOW)
            if settings == CLUSTERS:  # transformers gives the other tokens a low logit
                expected[expected == expected.amin(1, keepdim=True)] = -torch.inf
            logits = assistant_logits(loaded, TOKENS[:length], expected.argmax(1)[:-1].tolist())
            assert_close(logits, expected, atol=2e-4, rtol=0)


def test_the_unified_sizes_have_one_too(tmp_path):
    settings = VARIANTS["gemma4-unified"]
    target = write_checkpoint(tmp_path / "model", **settings, dtype=torch.float32)
    folder = write_assistant(tmp_path / "assistant", settings)
    expected = their_logits(read(target), read(folder), TOKENS, 1, settings["sliding_window"])
    logits = assistant_logits(load(target, drafter=f"assistant:{folder}"), TOKENS)
    assert_close(logits, expected, atol=2e-4, rtol=0)


def test_it_drafts_transformers_guesses_from_a_pool_that_has_dropped_old_blocks(gemma, tmp_path):
    folder = write_assistant(tmp_path / "assistant", GEMMA4)
    verifier = Verifier(gemma, tmp_path / "pool", drafter=f"assistant:{folder}", rows=16)
    scheduler, runner, proposer = verifier.scheduler, verifier.runner, verifier.proposers[-1]
    main, assistant = read(gemma), read(folder)
    sequence = Sequence(opening(TOKENS[:44], temperature=0, max_tokens=99), stepped_ns=1)
    scheduler.add(sequence)
    proposer.open(sequence)
    while len(sequence.tokens) < 52:
        [output] = outputs = runner.execute(chunks := scheduler.plan())
        runner.advance(output)
        runner.keep_paths(outputs)
        asks = [Ask(sequence, Budget(tokens=3, chain=True), [proposer])] * bool(output.new_tokens)
        proposer.advance(sequence, output.new_tokens)
        proposer.observe(outputs, asks)
        scheduler.commit(chunks[0])
        if asks:
            proposer.prepare(asks, None)
            expected = their_logits(main, assistant, sequence.tokens, 3, WINDOW).argmax(1)
            assert asks[0].draft().tokens == expected.tolist()
    assert sequence.table.windows[0][0] > 0


def test_it_sees_the_window_that_the_target_keeps(gemma, tmp_path):
    both = []
    for window in (WINDOW, 2 * WINDOW):
        folder = write_assistant(tmp_path / str(window), GEMMA4 | {"sliding_window": window})
        both.append(assistant_logits(load(gemma, drafter=f"assistant:{folder}"), TOKENS))
    assert torch.equal(*both)


def test_it_changes_no_block(gemma, tmp_path):
    """So a prefill node needs none, and what the disk tier has stays of use."""
    drafter = f"assistant:{write_assistant(tmp_path, GEMMA4)}"
    assert load(gemma, drafter=drafter).block_fingerprint == load(gemma).block_fingerprint


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone_hidden_size": 48}, "trained for another model"),
        ({"layers": {"head_dim": 32}}, "trained for another model"),
        ({"layers": {"vocab_size": VOCAB_SIZE + 20}}, "trained for another model"),
        (CLUSTERS | {"num_centroids": 7}, "cannot form 7 clusters"),
    ],
)
def test_one_that_cannot_work_is_refused(gemma, tmp_path, settings, cause):
    drafter = f"assistant:{write_assistant(tmp_path, GEMMA4, **settings)}"
    with pytest.raises(DraftmeshError, match=cause):
        find_head(Drafters([drafter]), Checkpoint(str(gemma)))


def test_another_family_method_or_order_of_tokens_is_refused(gemma, target, tmp_path):
    folder = write_assistant(tmp_path, GEMMA4, **CLUSTERS)
    with pytest.raises(DraftmeshError, match="trained for another model"):
        load(target, drafter=f"assistant:{folder}")
    with pytest.raises(DraftmeshError, match="give --drafter assistant:"):
        load(gemma, drafter=f"mtp:{folder}")
    edit_weights(folder, lambda tensors: tensors["masked_embedding.token_ordering"].fill_(3))
    with pytest.raises(DraftmeshError, match="does not name each token once"):
        load(gemma, drafter=f"assistant:{folder}")
