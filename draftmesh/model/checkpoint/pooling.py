"""Embedding models and rerankers: an encoder or a decoder, with a pooling in place of sampling."""

import re
from dataclasses import replace
from typing import Any

from draftmesh.config.compute import ModelFlags, StepFlags
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import BaseCheckpoint, Checkpoint, files_for
from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.gguf.pooling import POOLING_KEY
from draftmesh.model.checkpoint.sentence_transformers import MODULES, Modules
from draftmesh.model.checkpoint.unused import layer_names, model_names
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.families import FAMILIES, bert, parse_config
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.unused import require_all_read
from draftmesh.model.pooling_spec import DenseSpec, EncoderConfig, InputSpec, PoolingSpec
from draftmesh.model.spec import LinearSpec, ModelConfig
from draftmesh.model.spec_parts import EMBEDDINGS, OUTPUT, tensor_names

_CLASSIFIER = "ForSequenceClassification"
_DECODER_CONTEXT = 8192  # by default, since a text's whole KV cache is in memory
_SIGMOID_KEY = "sbert_ce_default_activation_function"  # it is no part of the transformer


def open_checkpoint(
    options: ModelFlags, files: Files | None = None
) -> "Checkpoint | PoolingCheckpoint":
    files = files_for(options, files)
    fields = Fields(files.json("config.json"), options.model)
    if options.convert in ("embed", "classify") or (
        options.convert == "auto"
        and (
            bert.encoder_type(fields)
            or str(fields.architecture()).endswith(_CLASSIFIER)
            or POOLING_KEY in fields.values
            or files.find(MODULES)
        )
    ):
        return PoolingCheckpoint(options.model, files, options.convert)
    return Checkpoint(options.model, options.revision, files)


def _decoder_tensor_name(stored: str) -> str:
    """A decoder that was saved with no output layer has no `model.` before its names."""
    return re.sub(r"^(?=(embed_tokens|layers|norm)\.)", "model.", stored)


class PoolingCheckpoint(BaseCheckpoint[EncoderConfig | ModelConfig]):
    def __init__(self, model: str, files: Files, convert: str = "auto") -> None:
        """`convert` is as in --convert."""
        super().__init__(model, files=files)
        self._fields = fields = Fields(self.text_config, model)
        self._modules, self._of_gguf = Modules(files), fields.within(POOLING_KEY)
        is_encoder = isinstance(self.config, EncoderConfig)
        files.rename = bert.tensor_name if is_encoder else _decoder_tensor_name
        self.inputs: InputSpec = replace(
            self._modules.inputs(self.config.max_length),
            end_token=self._of_gguf.get("end_token", int),
        )
        self.pooling = self._pooling(convert)
        if convert == ("embed" if self.pooling.scores else "classify"):
            raise DraftmeshError(f"{model} is {self.kind}; drop --convert {convert}")

    @property
    def kind(self) -> str:
        return "a reranker" if self.pooling.scores else "an embedding model"

    def context(self, max_model_len: int | None) -> int:
        """The longest text that a verifier takes, in tokens."""
        self.require_context(max_model_len)
        if isinstance(self.config, EncoderConfig):
            return max_model_len or self.inputs.max_tokens
        return max_model_len or min(self.inputs.max_tokens, _DECODER_CONTEXT)

    def require_plain(self, options: StepFlags) -> None:
        """Drafters and ranks change no result, so it does without them. These it cannot ignore."""
        given = {"--lora-modules": options.lora_modules, "--nnodes": options.nnodes > 1}
        for name in filter(given.get, given):
            raise DraftmeshError(f"{self.name} is {self.kind}, which takes no {name}; drop it")

    def _parse(self) -> EncoderConfig | ModelConfig:
        raw: dict[str, Any] = {
            key: value for key, value in self.text_config.items() if key != _SIGMOID_KEY
        }
        fields = Fields(raw, self.name, self.files.stored_keys or {})
        if bert.encoder_type(fields):
            config = bert.encoder(fields)
            require_all_read(fields)
            return config
        causal = re.sub(f"(Model|{_CLASSIFIER})$", "ForCausalLM", str(fields.architecture()))
        if any(causal == architecture for architecture, _ in FAMILIES.values()):
            raw["architectures"] = [causal]
        return parse_config(raw, self.name, self.files.stored_keys)

    def _used_tensors(self) -> set[str]:
        config, stored = self.config, self.tensor_names
        used = {*tensor_names(tuple(each.matrix for each in self.pooling.dense))}
        if isinstance(config, ModelConfig):
            return used | model_names(config, stored)
        used |= {*tensor_names((config.tokens, config.positions, config.segments))}
        used |= {*tensor_names(config.first_norm), *filter(bert.UNUSED.fullmatch, stored)}
        return used | layer_names(config, bert.LAYERS)

    def _pooling(self, convert: str) -> PoolingSpec:
        modules, config = self._modules, self.config
        is_decoder = isinstance(config, ModelConfig)
        if "Pooling" in modules:
            return modules.pooling(config.hidden_size)
        modules.require_only("LogitScore")
        if dense := self._score_layers(convert):
            sigmoid = modules.has_sigmoid(self._fields)
            return PoolingSpec(("lasttoken" if is_decoder else "cls",), 1, dense, True, sigmoid)
        # With no such settings, as sentence-transformers, vLLM and llama.cpp each have it.
        mode = self._of_gguf.get("mode", str, "lasttoken" if is_decoder else "mean")
        normalizes = is_decoder or POOLING_KEY in self._fields.values
        return PoolingSpec((mode,), config.hidden_size, activation=normalizes)

    def _score_layers(self, convert: str) -> tuple[DenseSpec, ...]:
        """Empty unless it is a reranker."""
        fields, config = self._fields, self.config
        if isinstance(config, ModelConfig) and (rows := self._answer_tokens(config, convert)):
            if config.logit_cap or config.logit_scale != 1:
                raise DraftmeshError(f"{self.name} scales its logits; use another reranker")
            name = EMBEDDINGS if config.tied_embeddings else OUTPUT
            return (DenseSpec(LinearSpec(name, config.vocab_size, config.hidden_size), rows=rows),)
        labels = self._of_gguf.get("labels", list)
        if not (labels or str(fields.architecture()).endswith(_CLASSIFIER)):
            return ()
        count = len(labels or fields.get("id2label", dict, {})) or fields.count("num_labels", 2)
        if labels == ["yes", "no"]:
            return (DenseSpec(LinearSpec("score", 2, config.hidden_size), rows=(0, 1)),)
        if count != 1:
            raise DraftmeshError(
                f"{self.name} is a classifier with {count} labels; use a reranker, which has one"
            )
        if isinstance(config, EncoderConfig):
            return bert.classifier(fields)
        return (DenseSpec(LinearSpec("score", 1, config.hidden_size)),)

    def _answer_tokens(self, config: ModelConfig, convert: str) -> tuple[int, ...]:
        """Where a score is the logit of "yes" less that of "no", those tokens."""
        fields = self._fields
        if "LogitScore" in self._modules:
            own = self._modules.config("LogitScore")
            tokens = own.get("true_token_id", int, -1), own.get("false_token_id", int)
            if not all(token is None or 0 <= token < config.vocab_size for token in tokens):
                raise own.invalid("it names a token that the model lacks")
            return tuple(token for token in tokens if token is not None)
        has_own = str(fields.architecture()).endswith(_CLASSIFIER) or self._of_gguf.values
        usual = ["no", "yes"] if convert == "classify" and not has_own else []
        if not (words := fields.get("classifier_from_token", list, usual)):
            return ()
        found = map(Vocabulary(self).tokenizer.token_to_id, map(str, reversed(words)))
        ids = tuple(token for token in found if token is not None)
        if len(ids) > 2 or len(ids) < len(words):
            raise DraftmeshError(f"{self.name} has no tokens {words} to score by; use a reranker")
        return ids
