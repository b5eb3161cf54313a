"""DFlash's configs, masks and cache. test_speculators.py checks its logits against an oracle."""

from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.config.drafters import Drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh_kernels import Span
from support.checkpoints import VOCAB_SIZE
from support.dflash import BLOCK, DFLASH2, DSPARK, block_logits, write_head
from support.models import cache_for, features_of, load

TOKENS = torch.randint(3, VOCAB_SIZE, (50,), generator=torch.Generator().manual_seed(0)).tolist()
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}


def loaded_with(target, folder, *arguments, **settings):
    return load(target, *arguments, drafter=f"dflash:{write_head(folder, **settings)}")


def test_every_back_end_gives_the_same_logits(target, tmp_path):
    expected = block_logits(loaded_with(target, tmp_path, "reference", **MIXED), TOKENS)
    assert expected.shape == (BLOCK - 1, VOCAB_SIZE)
    for kernels in draftmesh_kernels.available():
        logits = block_logits(loaded_with(target, tmp_path, kernels, **MIXED), TOKENS)
        assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("cache_dtype", "kind"), [("float32", {}), ("fp8", {}), ("fp8", DFLASH2)])
def test_chunks_earlier_blocks_and_neighbours_change_no_bit(target, tmp_path, cache_dtype, kind):
    drafter = f"dflash:{write_head(tmp_path, **MIXED, **kind)}"
    loaded = load(target, cache_dtype=cache_dtype, drafter=drafter)
    head, texts = loaded.head, [TOKENS, TOKENS[::-1]]
    features = [features_of(loaded.model, text) for text in texts]
    cache, tables = cache_for(head, 128), [[5, 0, 7, 2], [1, 6, 3, 4]]
    for start, end in pairwise([0, 1, 2, 15, 16, 17, 49]):
        spans = [Span(blocks, start, end) for blocks in tables]
        head.store(torch.cat([each[start:end] for each in features]), spans, cache)
        spans = [Span(tables[0], end, end + BLOCK), Span(tables[1], end, end + 3)]
        together = head.logits(head.forward([text[end] for text in texts], spans, cache))
        alone = [
            block_logits(loaded, text[: end + 1], rows)
            for text, rows in zip(texts, [BLOCK, 3], strict=True)
        ]
        assert torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize(
    ("settings", "causal"),
    [
        ({}, False),
        (MIXED, False),
        (SLIDING, True),
        (SLIDING | {"is_causal": False}, False),
        ({"own": {"causal": True}}, True),
    ],
)
def test_a_row_sees_later_ones_unless_its_layers_are_causal(target, tmp_path, settings, causal):
    loaded = loaded_with(target, tmp_path, **settings)
    short, whole = (block_logits(loaded, TOKENS[:4], rows)[0] for rows in (2, BLOCK))
    assert torch.equal(short, whole) == causal


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({}, 49),
        (SLIDING, 7),  # and the anchor
        (SLIDING | {"is_causal": False}, 8),
        ({"own": {"use_swa": True, "swa_window_size": 5, "causal": False}}, 5),
    ],
)
def test_a_window_hides_the_older_context(target, tmp_path, settings, seen):
    loaded = loaded_with(target, tmp_path, **settings)
    features, expected = features_of(loaded.model, TOKENS[:-1]), block_logits(loaded, TOKENS)
    features[:-seen] = 1
    assert torch.equal(block_logits(loaded, TOKENS, features=features), expected)
    features[-seen] = 1
    assert not torch.equal(block_logits(loaded, TOKENS, features=features), expected)


@pytest.mark.parametrize(("kind", "finite"), [(DFLASH2, 12), (DSPARK, VOCAB_SIZE)])
def test_a_correction_follows_the_token_before_on_every_back_end(target, tmp_path, kind, finite):
    guesses = [5, 6, 7, 8, 9]
    loaded = loaded_with(target, tmp_path, "reference", **kind)
    expected = block_logits(loaded, TOKENS, guesses=guesses)
    assert expected.isfinite().sum(1).tolist() == [finite] * len(expected)
    changed = block_logits(loaded, TOKENS, guesses=[5, 60, 7, 8, 9]) != expected
    assert changed.any(1).nonzero().tolist() == [[2]]
    for kernels in draftmesh_kernels.available():
        loaded = loaded_with(target, tmp_path, kernels, **kind)
        assert_close(block_logits(loaded, TOKENS, guesses=guesses), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [DFLASH2, DSPARK])
@pytest.mark.parametrize("padding", [-8, 8])
def test_a_correction_may_have_another_padding_than_the_target(target, tmp_path, kind, padding):
    loaded = loaded_with(target, tmp_path, vocab_size=VOCAB_SIZE + padding, **kind)
    logits = block_logits(loaded, TOKENS, guesses=[VOCAB_SIZE - 1] * BLOCK)
    assert logits.shape[1] == VOCAB_SIZE and logits.amax(1).isfinite().all()


def test_newer_configs_have_the_block_size_in_dflash_config(target, tmp_path):
    loaded = loaded_with(target, tmp_path, block_size=None, own={"block_size": 4})
    assert len(block_logits(loaded, TOKENS)) == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["DominoDraftModel"]}, r"variant of DFlash \(DominoDraftModel\)"),
        ({"own": {"projector_type": "domino"}}, r"variant of DFlash \(domino\)"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size is missing"),
        ({"own": DFLASH2["own"] | {"conv_group_size": 5}}, "5 does not divide 64"),
        ({"own": DFLASH2["own"] | {"selector_top_k": 999}}, "selector_top_k is 999"),
        ({"own": DFLASH2["own"] | DSPARK["own"]}, r"variant of DFlash 2 \(markov_rank\)"),
        ({"own": DSPARK["own"] | {"markov_head_type": "rnn"}}, r"DSpark \(markov_head_type rnn\)"),
        ({"own": {"attention_sink_bias": True}}, r"variant of DFlash \(attention_sink_bias\)"),
        ({"own": {"mask_token_id": None}}, "mask_token_id is None"),
        ({"own": {"mask_token_id": VOCAB_SIZE}}, f"mask_token_id is {VOCAB_SIZE}"),
        ({"block_size": None}, "block_size is missing"),
        ({"block_size": 1}, "leaves no token to guess"),
        ({"taps": [0, 2]}, "trained for another model"),
        ({"hidden_size": 32, "target_hidden_size": 64}, "trained for another model"),
        ({"vocab_size": 400, "own": {"mask_token_id": 399}}, "trained for another model"),
    ],
)
def test_a_head_that_cannot_work_is_refused(target, tmp_path, settings, cause):
    with pytest.raises(DraftmeshError, match=cause):
        find_head(Drafters([f"dflash:{write_head(tmp_path, **settings)}"]), Checkpoint(str(target)))


def test_the_kind_must_be_the_heads(target, tmp_path):
    with pytest.raises(DraftmeshError, match="give --drafter dflash:DIR"):
        find_head(Drafters([f"eagle3:{write_head(tmp_path)}"]), Checkpoint(str(target)))
    with pytest.raises(DraftmeshError, match="is no draft head"):
        find_head(Drafters([f"dflash:{target}"]), Checkpoint(str(target)))
