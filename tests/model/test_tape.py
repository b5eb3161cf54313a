from itertools import pairwise

import pytest
import torch
import transformers

from draftmesh.model.families import FAMILIES
from draftmesh_kernels import Span, cpu
from draftmesh_kernels.tape import Tape
from support.checkpoints import V3, write_checkpoint
from support.families import VARIANTS
from support.models import cache_for, features_of, load

TOKENS, ENDS = list(range(3, 63)), [40, 41, 50]  # the first chunk is too long for a tape
OF_EACH_FAMILY = list({each.get("family", "Llama"): each for each in VARIANTS.values()}.values())


def test_every_family_has_a_variant():
    configs = [getattr(transformers, f"{v.get('family', 'Llama')}Config") for v in OF_EACH_FAMILY]
    assert {config.model_type for config in configs} == FAMILIES.keys()


def test_an_operation_that_no_tape_takes_is_an_error():
    with pytest.raises(TypeError):
        Tape(torch.relu, [torch.ones(1, 4)], rows=2)


@pytest.mark.parametrize(
    ("variant", "settings", "taped_rows"),
    [
        ({}, {}, [1, 9, 10]),
        ({}, {"dtype": "bfloat16", "quantization": "int8"}, [1, 9, 10]),
        ({"attention_bias": True, "mlp_bias": True}, {}, [1, 9, 10]),
        ({"family": "Mistral", "sliding_window": 20}, {"cache_dtype": "fp8"}, [1, 9, 10]),
        ({"family": "Qwen3", "head_dim": 32}, {}, [1, 9, 10]),
        (V3, {}, [1, 9, 10]),
        *((variant, {}, [1, 9, 10]) for variant in OF_EACH_FAMILY),
    ],
)
def test_a_tape_gives_the_bits_of_the_layers_that_it_traced(
    variant, settings, taped_rows, tmp_path, monkeypatch
):
    model, play, played = (
        load(write_checkpoint(tmp_path, **variant), **settings).model,
        Tape.play,
        [],
    )

    def noted(tape, attention, inputs):
        played.append(len(inputs[0]))
        return play(tape, attention, inputs)

    monkeypatch.setattr(Tape, "play", noted)
    taped = features_of(model, TOKENS, ENDS)
    monkeypatch.setattr(cpu, "_MAX_TAPED_ROWS", 0)
    assert torch.equal(features_of(model, TOKENS, ENDS), taped)
    assert played == taped_rows
    assert torch.equal(features_of(model, TOKENS), taped)


@pytest.mark.parametrize("variant", OF_EACH_FAMILY)
def test_logits_from_the_layers_tape_have_the_same_bits_and_outlast_the_next_pass(
    variant, tmp_path
):
    model = load(write_checkpoint(tmp_path, **variant)).model
    cache, spans = (
        cache_for(model, 60),
        [Span(range(4), *each) for each in pairwise([0, *ENDS, 60])],
    )
    logits = [model.forward(TOKENS[s.start : s.end], [s], cache, to_logits=True) for s in spans]
    assert torch.equal(torch.cat(logits), model.logits(features_of(model, TOKENS, ENDS)))
