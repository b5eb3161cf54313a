"""A published model that sees, by name and with no flag: `make test-images`."""

import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

from support.meshes import start_mesh
from support.pictures import picture

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def server():
    with start_mesh(MODEL) as mesh:
        yield mesh


def their_inputs(*parts):
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=text, images=[images], return_tensors="pt")


def test_prompt_tokens_are_the_processors(server):
    for parts in [
        (picture(640, 480), "What is this?"),
        ("Look: ", picture(1, 1)),
        ("A", picture(3000, 40), "\nand\n", picture(333, 1331), picture(1025, 513)),
    ]:
        ours = server.client.tokenize([{"role": "user", "content": parts}])
        assert ours == their_inputs(*parts).input_ids[0].tolist()


def test_greedy_tokens_are_transformers_best(server):
    parts = Image.open(get_sample_data("grace_hopper.jpg")), "Describe this image in detail."
    answer = server.ask([{"role": "user", "content": parts}], temperature=0, max_tokens=200)
    inputs, tokens = their_inputs(*parts), torch.tensor([answer.token_ids])
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.cat([inputs.input_ids, tokens[:, :-1]], 1)
        logits = model(ids, pixel_values=inputs.pixel_values, logits_to_keep=tokens.shape[1]).logits
    same = logits.argmax(2) == tokens
    print(f"{same.sum()} of {same.numel()} tokens are transformers' best: {answer.text}")
    assert same.numel() >= 40
    assert same.float().mean() >= 0.95
    assert "flag" in answer.text
