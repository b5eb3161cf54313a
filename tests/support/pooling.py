"""Small embedding models and rerankers, their results by transformers, and ours in this process."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import draftmesh_kernels
from draftmesh.config.compute import ModelFlags
from draftmesh.model.checkpoint.pooling import open_checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.pooling import PoolingModel
from draftmesh.model.weights.loader import Settings
from draftmesh.v1.gateway_pb2 import EmbedRequest, RerankRequest
from gateway.pooled import Pooled
from gateway.request.pooling import PoolingJobs
from support.checkpoints import CORPUS, SIZES, write_tokenizer

WORDS = CORPUS.replace(",", "").split()
TEXTS = [
    "The verifier checks",
    "tokens",
    "  Never which tökens come, and 猫.\n",
    " ".join(WORDS * 6),  # longer than any of these models takes
    " ".join(WORDS[::-1]),
]
QUERY = "how fast tokens come"
MAX_TOKENS = 48
_LETTERS = "abcdefghijklmnopqrstuvwxyzT,."
_ENCODER = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 70,
    "initializer_range": 0.15,
}


def _word_piece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = _LETTERS.replace("T", "")
    tokens = dict.fromkeys([*special, *WORDS, *letters, *(f"##{each}" for each in letters)])
    made = Tokenizer(models.WordPiece({t: n for n, t in enumerate(tokens)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    made.add_special_tokens(special)
    return made, {"pad_token": "[PAD]", "sep_token": "[SEP]"}


def _unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokens = dict.fromkeys([*special, *(f"▁{word}" for word in WORDS), "▁", *_LETTERS])
    made = Tokenizer(models.Unigram([(token, -1 - n / 64) for n, token in enumerate(tokens)], 3))
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    made.pre_tokenizer = pre_tokenizers.Sequence(words)
    made.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    made.add_special_tokens(special)
    return made, {"pad_token": "<pad>"}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, **modules):
    """Each is a class of sentence-transformers', with its config."""
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    for n, (kind, config) in enumerate(modules.items(), 1):
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        path, name = f"{n}_{kind}", f"sentence_transformers.{package}.{kind}"
        listed.append({"idx": n, "name": str(n), "path": path, "type": name})
        if config is not None:
            write_json(folder / path / "config.json", config)
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})


def _write(folder, architecture, config):
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which hides faults
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def write_encoder(folder, family="Bert", head="Model", pooling="mean", **settings):
    """A reranker with the head `ForSequenceClassification`, and else an embedding model."""
    settings = _ENCODER | {"num_labels": 1, "type_vocab_size": 1 + (family == "Bert")} | settings
    _write(folder, family + head, getattr(transformers, f"{family}Config")(**settings))
    tokenizer, config = _word_piece() if family == "Bert" else _unigram()
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    config |= {"tokenizer_class": "TokenizersBackend", "model_input_names": names}
    write_json(folder / "tokenizer_config.json", config | {"model_max_length": MAX_TOKENS + 8})
    if head == "Model" and pooling:
        own = {"word_embedding_dimension": 64, "pooling_mode": pooling}
        write_modules(folder, Pooling=own, Normalize=None)
    return folder


def write_decoder(folder, head="Model", **settings):
    """As Qwen3-Embedding with the head `Model`, and as Qwen3-Reranker with `ForCausalLM`."""
    settings = SIZES | {"head_dim": 16, "num_labels": 1, "pad_token_id": 0} | settings
    _write(folder, f"Qwen3{head}", transformers.Qwen3Config(**settings))
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if head == "Model":
        tokenizer.post_processor = processors.TemplateProcessing(
            "$A <|end|>", "$A $B <|end|>", [("<|end|>", 2)]
        )
        own = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True}
        write_modules(folder, Pooling=own | {"pooling_mode_mean_tokens": False}, Normalize=None)
        prompts = {"prompts": {"query": "Query: ", "document": ""}}
        write_json(folder / "config_sentence_transformers.json", prompts)
    elif head == "ForCausalLM":
        tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "TokenizersBackend", "pad_token": "<|pad|>"}
    write_json(folder / "tokenizer_config.json", config)
    return folder


@torch.no_grad()
def oracle(folder, auto, *texts, max_length=MAX_TOKENS):
    """transformers' output for one text or pair."""
    model = getattr(transformers, f"AutoModel{auto}").from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        model(**tokenizer(*each, truncation=True, max_length=max_length, return_tensors="pt"))
        for each in ([each] if isinstance(each, str) else each for each in texts)
    ]


class Local:
    """The gateway's text handling and the verifier's model, with no services."""

    def __init__(self, path, convert="auto", kernels="auto", chat_template=None, context=None):
        self.checkpoint = own = open_checkpoint(ModelFlags(model=str(path), convert=convert))
        self.jobs = PoolingJobs(own, Vocabulary(own), chat_template)
        self.context, dtype = own.context(context), own.config.resolve_dtype("auto")
        if isinstance(kernels, str):
            kernels = draftmesh_kernels.load(kernels, threads=2)
        self.model = PoolingModel(own, Settings(kernels, dtype, dtype))

    def pooled(self, request, rows=256):
        job = self.jobs.pool(request, self.context, "")
        results = [each.cpu().numpy().tobytes() for each in self.model.results(job.openings, rows)]
        return Pooled(job, results, None, self.model.fingerprint)

    def embed(self, texts=TEXTS, rows=256, **fields):
        return torch.tensor(self.pooled(EmbedRequest(texts=texts, **fields), rows).vectors())

    def score(self, documents=TEXTS, query=QUERY, **fields):
        request = RerankRequest(queries=[query], documents=documents, **fields)
        return torch.tensor(self.pooled(request).scores())
