"""MTP layers that transformers does not run, against its layers, joined as vLLM joins them."""

import json

import pytest
import torch
from torch.testing import assert_close

from support.checkpoints import read_oracle, write_checkpoint
from support.models import head_logits, load
from support.mtp import WITH_MTP, last_layers_as_mtp

TOKENS = list(range(3, 48))


@pytest.mark.parametrize("name", WITH_MTP)
@torch.no_grad()
def test_its_logits_are_those_of_transformers_layers(name, tmp_path):
    whole = read_oracle(write_checkpoint(tmp_path, **WITH_MTP[name]))
    own, ids = last_layers_as_mtp(tmp_path), torch.tensor([TOKENS])
    model, config = whole.model, json.loads((tmp_path / "config.json").read_text())
    norm = model.norm_f if name == "nemotron3" else model.norm
    layers, count = model.layers, config["num_hidden_layers"]

    def normed(x, weight):
        norm.weight.copy_(weight)
        return norm(x)

    model.layers = layers[:count]
    hidden = model(ids[:, :-1], use_cache=False).last_hidden_state
    embedded = whole.get_input_embeddings()(ids[:, 1:])
    both = torch.cat([normed(embedded, own["enorm"]), normed(hidden, own["hnorm"])], -1)
    model.layers = layers[count:]
    norm.weight.copy_(own["norm"])
    expected = whole(inputs_embeds=both @ own["eh_proj"].float().T, use_cache=False).logits[0]
    assert_close(head_logits(load(tmp_path, drafter="mtp"), TOKENS), expected, atol=1e-4, rtol=0)
