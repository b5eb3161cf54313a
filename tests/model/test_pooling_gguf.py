"""Embedding models and rerankers as GGUF files. In the slow test llama.cpp writes one."""

import json
import os
import subprocess
import sys

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.testing import assert_close

from draftmesh.errors import DraftmeshError
from support.gguf_files import write_gguf
from support.pooling import MAX_TOKENS, TEXTS, Local, write_decoder, write_encoder

CUT = {"truncate_prompt_tokens": MAX_TOKENS}  # a file does not have sentence-transformers' limit
CLASSIFIER = "ForSequenceClassification"


def _add_tokenizer(writer, folder):
    own = json.loads((folder / "tokenizer.json").read_text())
    special, vocab = {each["content"] for each in own["added_tokens"]}, own["model"]["vocab"]
    if isinstance(vocab, dict):
        writer.add_tokenizer_model("bert")
        tokens = [t if t in special else t[2:] if t[:2] == "##" else f"▁{t}" for t in vocab]
    else:
        writer.add_tokenizer_model("t5")
        tokens, scores = zip(*vocab, strict=True)
        writer.add_token_scores(scores)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])


def write_bert(folder, pooling=None, kind=gguf.GGMLQuantizationType.F32):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "bert")
    offset = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
    writer.add_context_length(config["max_position_embeddings"] - offset)
    writer.add_block_count(layers := config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(pooling)
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.replace("classifier.w", "classifier.out_proj.w")
        name = name.replace("classifier.b", "classifier.out_proj.b")
        if not name.startswith("pooler"):
            own = kind if "layer." in name and tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
            data = gguf.quantize(tensor[offset * ("position" in name) :].numpy(), own)
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=own)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("family", "mode"), [("Bert", "mean"), ("XLMRoberta", "cls")])
def test_an_encoders_file_gives_its_checkpoints_vectors(tmp_path, family, mode):
    expected = Local(write_encoder(tmp_path, family, pooling=mode)).embed()
    pooling = gguf.PoolingType[mode.upper()]
    assert torch.equal(Local(write_bert(tmp_path, pooling)).embed(**CUT), expected)
    narrow = Local(write_bert(tmp_path, pooling, gguf.GGMLQuantizationType.Q8_0))
    assert 0.995 < (narrow.embed(**CUT) * expected).sum(1).min() < 1


def test_an_xlm_roberta_reranker_gives_its_checkpoints_scores(tmp_path):
    expected = Local(write_encoder(tmp_path, "XLMRoberta", CLASSIFIER)).score(**CUT)
    assert torch.equal(Local(write_bert(tmp_path)).score(**CUT), expected)


def test_a_bert_reranker_that_lost_a_layer_in_conversion_is_refused(tmp_path):
    with pytest.raises(DraftmeshError, match=r"lacks its reranker's pooler\.dense"):
        Local(write_bert(write_encoder(tmp_path, head=CLASSIFIER)))


def test_qwen3_embeds_with_its_end_token_and_reranks_with_its_template(tmp_path):
    folder = write_decoder(tmp_path, "ForCausalLM", vocab_size=336, max_position_embeddings=400)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def embeds(writer):
        writer.add_pooling_type(gguf.PoolingType.LAST), writer.add_add_eos_token(True)

    def reranks(writer):
        answers = [tokenizer.token_to_id(word) for word in ("yes", "no")]
        rows = load_file(folder / "model.safetensors")["lm_head.weight"][answers]
        writer.add_tensor("cls.output.weight", rows.numpy())
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_string("tokenizer.chat_template.rerank", '{query} "{{ \\\n{document}?')

    vectors = Local(write_gguf(folder, tmp_path / "embed.gguf", edit=embeds)).embed(TEXTS[:2])
    assert torch.equal(vectors, Local(folder, "embed").embed([f"{t}<|end|>" for t in TEXTS[:2]]))
    scores = Local(write_gguf(folder, tmp_path / "rerank.gguf", edit=reranks)).score(TEXTS[:2])
    same = "{{ messages[0].content }} \"{{ '{{' }} \\\n{{ messages[1].content }}?"
    assert torch.equal(scores, Local(folder, "classify", chat_template=same).score(TEXTS[:2]))


@pytest.mark.slow
def test_llama_cpps_file_of_a_published_model(tmp_path):
    model, path = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "model.gguf"
    folder = snapshot_download(model, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    convert = [sys.executable, "convert_hf_to_gguf.py", folder, "--outtype=f16", "--outfile", path]
    subprocess.run(convert, cwd=os.environ["LLAMA_CPP"], check=True, capture_output=True)
    texts = [*TEXTS, "Ünïcödé 🙂 [SEP] [unused5] ## ▁a"]
    assert_close(Local(path).embed(texts), Local(folder).embed(texts), atol=5e-4, rtol=0)
