"""Small models that see, and transformers' own way to ask them."""

import json
from types import SimpleNamespace

import gguf
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

from draftmesh.config.images import ImageFlags
from draftmesh.config.options import GatewayOptions
from draftmesh.model.layers.encoder import finish
from draftmesh.model.layers.images import ImageRows
from draftmesh.v1.gateway_pb2 import GenerateRequest
from draftmesh_kernels import Span
from gateway.model_table import ServedModel
from support import checkpoints, models
from support.checkpoints import edit_json, edit_weights, write_checkpoint
from support.families import GEMMA4, GEMMA4_LARGE, GEMMA4_SMALL, VARIANTS
from support.pictures import saved

FIRST = checkpoints.VOCAB_SIZE  # the tokens for images follow the others
TEXT = {"vocab_size": FIRST + 16, "max_position_embeddings": 512}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.15}
LAYERS = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
MMPROJ = {"image_size": 24, "patch_size": 4, "embedding_length": 32, "feed_forward_length": 64}
MMPROJ |= {"block_count": 2, "attention.head_count": 2, "projector.scale_factor": 2}
MMPROJ |= {"projection_dim": 64, "preproc_image_size": 48}
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text | trim if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}"
    "{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)


def _qwen(text, family, **tower):
    sizes = {"depth": 2, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
    ids = {"image_token_id": FIRST, "vision_start_token_id": FIRST + 1}
    return SimpleNamespace(
        text=text,
        wrapper={"family": family, **ids}
        | {"vision_config": TOWER | sizes | {"out_hidden_size": 64} | tower},
        tokens=["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        placeholder="<|vision_start|><|image_pad|><|vision_end|>",
        processor=(
            "Qwen2VL",
            NORMALIZED | {"patch_size": 4, "merge_size": 2},
            {"size": {"shortest_edge": 256, "longest_edge": 3000}},
        ),
    )


def _gemma4(text, family="Gemma4", **tower):
    if "vocab_size_per_layer_input" in text:
        text = text | {"vocab_size_per_layer_input": TEXT["vocab_size"]}
    sizes = LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256}
    return SimpleNamespace(
        text=text,
        wrapper={"family": family, "image_token_id": FIRST}
        | {"vision_config": tower if family != "Gemma4" else sizes | tower},
        tokens=["<|image|>", "<|image>", "<image|>"],
        placeholder="<|image|>",
        processor=("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),
    )


FAMILIES = {
    "smolvlm": SimpleNamespace(
        text={"pad_token_id": 0},
        wrapper={"family": "Idefics3", "image_token_id": FIRST, "pad_token_id": 0}
        | {"vision_config": LAYERS | {"image_size": 24}},
        tokens=["<image>", "<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        placeholder="<image>",
        processor=(
            "Idefics3",
            NORMALIZED | {"max_image_size": {"longest_edge": 24}},
            {"size": {"longest_edge": 48}},
        ),
    ),
    "qwen3-vl": _qwen(VARIANTS["qwen3-vl"], "Qwen3VL", deepstack_visual_indexes=[0, 1]),
    "qwen3.5": _qwen(
        VARIANTS["qwen3.5"] | {"tie_word_embeddings": False},
        "Qwen3_5",
    ),
    "gemma3": SimpleNamespace(
        text=VARIANTS["gemma3-multimodal"],
        wrapper={"family": "Gemma3", "image_token_index": FIRST, "mm_tokens_per_image": 25}
        | {"vision_config": LAYERS | {"image_size": 40, "vision_use_head": False}},
        tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        placeholder="<start_of_image>",
        processor=("Gemma3", NORMALIZED, {"size": {"height": 40, "width": 40}}),
    ),
    "gemma4": _gemma4(GEMMA4 | {"use_bidirectional_attention": "vision"}, standardize=True),
    "gemma4-small": _gemma4(GEMMA4_SMALL, use_clipped_linears=True),
    "gemma4-unified": _gemma4(
        GEMMA4_LARGE | {"family": "Gemma4UnifiedText"},
        "Gemma4Unified",
        patch_size=4,
        mm_embed_dim=32,
        output_proj_dims=32,
        mm_posemb_size=80,
    ),
}
FAMILIES["gemma4-unified"].wrapper["audio_config"] = {"audio_embed_dim": 8}  # as published


def write_seeing(folder, name, write=write_checkpoint, **settings):
    family = FAMILIES[name]
    write(folder, **family.text | TEXT | {"wrapper": family.wrapper} | settings)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(family.tokens)
    assert tokenizer.token_to_id(family.tokens[0]) == FIRST
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("PLACEHOLDER", family.placeholder)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor(name).to_dict()))
    generator = torch.Generator().manual_seed(0)

    def vary(tensors):
        """These start as constants, which would hide faults."""
        for key, tensor in tensors.items():
            if key.endswith(("embedding_table", "pos_embedding", "projection_weight")):
                tensor.normal_(std=0.3, generator=generator)
            if key.endswith(("put_min", "put_max")):
                tensor.uniform_(1, 2, generator=generator).mul_(-1 if key.endswith("min") else 1)

    edit_weights(folder, vary)
    return checkpoints.soften_attention(folder) if name.startswith("gemma4") else folder


def image_processor(name):
    kind, *settings = FAMILIES[name].processor
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings[0] | settings[1])


def message(*parts, role="user"):
    """Of texts and pictures, for the gRPC API."""
    content, images = "", []
    for part in parts:
        if isinstance(part, str):
            content += part
        else:
            images.append({"data": saved(part), "text_offset": len(content)})
    return {"role": role, "content": content, "images": images}


def load(folder, *arguments, mmproj=None, **settings):
    return models.load(folder, *arguments, images=ImageFlags(mmproj=mmproj), **settings)


def opening_of(folder, rule, messages, **fields):
    """As the gateway would send it to a verifier with that ImageInput."""
    jobs = ServedModel(GatewayOptions(model=str(folder))).jobs.taking(rule)
    return jobs.prepare([GenerateRequest(messages=messages, **fields)], 8192)[0].opening


def logits_of(loaded, opening, answer=(), multiplications=float("inf"), in_parts=False):
    """In one pass, or a layer at a time."""
    encoder, tokens = loaded.image_encoder, [*opening.prompt_token_ids, *answer]
    places = [(tile.start, tile.rows, tile.columns) for tile in opening.tiles]
    rows = [row for start, high, wide in places for row in range(start, start + high * wide)]
    features = torch.cat([finish(encoder.pieces(tile, multiplications)) for tile in opening.tiles])
    for row in rows:
        tokens[row] = encoder.spec.stand_in_token
    span = Span(range(len(tokens) // 16 + 1), 0, len(tokens), images=places)
    images = ImageRows(rows, features, encoder.spec.bidirectional)
    cache = models.cache_for(loaded.model, len(tokens))
    states, count = None, len(loaded.model.layers)
    for layers in [range(n, n + 1) for n in range(count)] if in_parts else [None]:
        part = images._replace(layers=layers, earlier=states)
        states = loaded.model.forward(tokens, [span], cache, part)
    return loaded.model.logits(states)


def write_mmproj(folder, path, kind="idefics3", rename=lambda name: name, **sizes):
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, 2)
    writer.add_type("mmproj")
    writer.add_clip_projector_type(kind)
    for key, size in (MMPROJ | sizes).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    for key, values in NORMALIZED.items():
        writer.add_array(f"clip.vision.{key}", values)
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "vision_model" in name or "connector" in name:
            stored = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(rename(stored), tensor.float().numpy())
    for step in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, step)()
    return path
