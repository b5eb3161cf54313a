"""LoRA adapters in PEFT's format, checked against their base model. Needs no torch."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

from draftmesh.config.options import LoraModule
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.files import ADAPTER_CONFIG, Files, damaged
from draftmesh.model.checkpoint.tensors import TensorInfo, tensors_in
from draftmesh.model.families.multimodal import is_encoders, text_name
from draftmesh.model.families.unused import changes_computation
from draftmesh.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelConfig,
    NormSpec,
)
from draftmesh.model.spec_parts import EMBEDDINGS, OUTPUT

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TENSOR = re.compile(re.escape(_PREFIX) + r"(.+)\.lora_([AB]\.weight|embedding_[AB])")
# A module's whole weight. PEFT also saves it for embeddings or an output layer that it adapts.
_SAVED = re.compile(re.escape(_PREFIX) + r"(.+?)(\.base_layer|\.modules_to_save)?\.weight")
_FLOATS = ("BF16", "F16", "F32")
_MERGE = "merge it into its base with PEFT's merge_and_unload"
# Settings that change what a layer computes. PEFT names its variants use_* or *_config, so those
# that it adds later are refused too.
_VARIANT = re.compile(
    r"use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias"
    r"|target_parameters|trainable_token_indices"
)
_PLAIN = re.compile(r"use_rslora|(astra|corda|eva|loftq|lora_ga|megatron|runtime|velora)_config")
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, None, "eva", "gaussian", "orthogonal")


@dataclass(frozen=True)
class LoraSpec:
    """A module's output gains `scale * B @ A @ x`."""

    rank: int
    scale: float
    outputs: int
    inputs: int


@dataclass(frozen=True)
class AdapterCheckpoint:
    name: str
    weights: Path
    modules: Mapping[str, LoraSpec]  # by the base model's names
    ends: Mapping[str, LoraSpec]  # the same for EMBEDDINGS and OUTPUT
    saved: Mapping[str, TensorInfo]  # weights that take the place of those modules' own


def tensor_names(module: str) -> tuple[str, str]:
    """Of A and of B."""
    if text_name(module) == EMBEDDINGS:
        return f"{_PREFIX}{module}.lora_embedding_A", f"{_PREFIX}{module}.lora_embedding_B"
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def text_tensor_name(tensor: str) -> str:
    """As it would be in an adapter for the text model alone."""
    return _PREFIX + text_name(tensor.removeprefix(_PREFIX))


def open_adapters(given: Sequence[LoraModule], base: Checkpoint) -> list[AdapterCheckpoint]:
    """Downloads them, if they are on the Hub."""
    for name, count in Counter(each.name for each in given).items():
        if count > 1:
            raise DraftmeshError(f"--lora-modules has {name} twice; give each adapter its own name")
    return [_Reader(each, base).read() for each in given]


def held_modules(adapters: Sequence[AdapterCheckpoint]) -> dict[str, LoraSpec]:
    """For each module, the adapter of greatest rank. The others are padded to it in memory."""
    by_rank = sorted(
        (m for each in adapters for m in each.modules.items()), key=lambda m: m[1].rank
    )
    return dict(by_rank)


def held_weights(adapters: Sequence[AdapterCheckpoint]) -> int:
    modules = held_modules(adapters).values()
    specs = [*modules] * len(adapters) + [spec for a in adapters for spec in a.ends.values()]
    saved = sum(math.prod(tensor.shape) for each in adapters for tensor in each.saved.values())
    return saved + sum(spec.rank * (spec.outputs + spec.inputs) for spec in specs)


def _projections(layer: LayerSpec) -> Iterator[LinearSpec]:
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, AttentionSpec):
        yield from (attention.query, attention.key, attention.value, attention.output)
    elif attention:
        yield from attention.matrices
    dense = mlp.shared if isinstance(mlp, ExpertsSpec) else mlp
    if isinstance(dense, MlpSpec):
        yield from (*dense.first, dense.down)
    if isinstance(mlp, ExpertsSpec):
        yield from mlp.latent or ()
    if layer.embedding:
        yield from (layer.embedding.gate, layer.embedding.up)


def adaptable_modules(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that can be adapted."""
    outer = [config.per_layer.projection] if config.per_layer else []
    return {spec.name: (spec.outputs, spec.inputs) for spec in outer} | {
        f"model.layers.{number}.{spec.name}": (spec.fused_outputs or spec.outputs, spec.inputs)
        for number, layer in enumerate(config.layers)
        for spec in _projections(layer)
    }


def _ends(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each. To an adapter, an embedding's input is the token."""
    tokens, size = config.vocab_size, config.hidden_size
    return {EMBEDDINGS: (size, tokens), OUTPUT: (tokens, size)}


def _replaceable_modules(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each weight that an adapter can have its own copy of."""
    tokens = dict.fromkeys((EMBEDDINGS, OUTPUT), (config.vocab_size, config.hidden_size))
    norms = {
        f"model.layers.{number}.{norm.name}": (norm.size,)
        for number, layer in enumerate(config.layers)
        for norm in vars(layer).values()
        if isinstance(norm, NormSpec)
    }
    return {**tokens, config.last_norm.name: (config.last_norm.size,), **norms}


class _AdapterFiles(Files):
    config_name = ADAPTER_CONFIG

    def __init__(self, path: str) -> None:
        if path.endswith((".safetensors", ".json", ".gguf", ".bin")):
            raise DraftmeshError(
                f"{path} is a file; give the folder of an adapter in PEFT's format"
            )
        super().__init__(path, None)

    def wrong_format(self, missing: str) -> DraftmeshError:
        return DraftmeshError(
            f"{self.model} has no {missing}; give an adapter as PEFT's save_pretrained writes it"
        )


class _Reader:
    def __init__(self, given: LoraModule, base: Checkpoint) -> None:
        self._name, self._base, self._files = given.name, base, _AdapterFiles(given.path)
        self._config = self._files.json(ADAPTER_CONFIG)

    def read(self) -> AdapterCheckpoint:
        self._require_plain_lora()
        if (path := self._files.find(_WEIGHTS)) is None:
            raise self._files.wrong_format(_WEIGHTS)
        # prime-rl leaves PEFT's prefix out.
        tensors = {_PREFIX + n.removeprefix(_PREFIX): t for n, t in tensors_in(path).items()}
        saved = self._take_saved(tensors)
        shapes = adaptable_modules(self._base.config) | _ends(self._base.config)
        names = sorted({self._module_of(tensor, shapes) for tensor in tensors})
        if not names:
            raise damaged(path, "it has no tensors")
        self._check_targets(names)
        ranks = self._by_module("r", "rank_pattern", names, int)
        alphas = self._by_module("lora_alpha", "alpha_pattern", names, int, float)
        modules = {}
        for name in filterfalse(is_encoders, names):
            rank, (outputs, inputs) = int(ranks[name]), shapes[text_name(name)]
            wanted = [(rank, inputs), (outputs, rank)]
            for tensor, shape in zip(tensor_names(name), wanted, strict=True):
                if tensor not in tensors or tensors[tensor].dtype not in _FLOATS:
                    raise damaged(path, f"{tensor} is missing, or does not hold floats")
                if rank < 1 or tensors[tensor].shape != shape:
                    raise self._wrong_shape(tensors[tensor], shape)
            scale = alphas[name] / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
            modules[text_name(name)] = LoraSpec(rank, scale, outputs, inputs)
        if not (modules or saved):
            raise self._refusal("changes only image or audio encoders, which are not run; drop it")
        ends = {name: modules.pop(name) for name in (EMBEDDINGS, OUTPUT) if name in modules}
        return AdapterCheckpoint(self._name, path, modules, ends, saved)

    def _take_saved(self, tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Takes the whole weights out of the tensors."""
        config, saved, names = self._base.config, dict[str, TensorInfo](), []
        shapes = _replaceable_modules(config)
        for whole in [_SAVED.fullmatch(name) for name in tensors if not _TENSOR.fullmatch(name)]:
            if whole is None:
                continue
            tensor, module = tensors.pop(whole[0]), text_name(whole[1])
            names.append(whole[1])
            if is_encoders(module):
                continue
            if module not in shapes:
                raise self._refusal(
                    f"replaces {whole[1]}, which is not the embeddings, the output layer or a "
                    f"norm of the hidden state; {_MERGE}"
                )
            if tensor.shape != shapes[module]:
                raise self._wrong_shape(tensor, shapes[module])
            saved[module] = tensor
            if config.tied_embeddings and whole[2] == ".base_layer":  # the two are one tensor
                saved = dict.fromkeys((EMBEDDINGS, OUTPUT), tensor) | saved
        wanted = self._config.get("modules_to_save") or []
        for each in wanted if isinstance(wanted, list) else [wanted]:
            self._matching("modules_to_save", each, f".*{re.escape(str(each))}(\\..*)?", names)
        return saved

    def _wrong_shape(self, tensor: TensorInfo, shape: tuple[int, ...]) -> DraftmeshError:
        advice = "serve it with its own base model"
        if self._base.config.vocab_size in shape:
            advice += f", or if it adds tokens, {_MERGE}"
        return self._refusal(
            f"has {tensor.name} as {list(tensor.shape)}, where its config and {self._base.name} "
            f"need {list(shape)}; {advice}"
        )

    def _require_plain_lora(self) -> None:
        config = self._config
        if (kind := config.get("peft_type")) != "LORA":
            raise self._refusal(f"has the peft_type {kind}, and only LORA is supported; {_MERGE}")
        for key, value in config.items():
            variant = value and _VARIANT.fullmatch(key) and not _PLAIN.fullmatch(key)
            if variant or changes_computation(key, value):
                raise self._refusal(f"sets {key}, which is not supported; {_MERGE}")
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            raise self._refusal(
                f"has init_lora_weights {start}, which may change the base's weights; save it "
                f"with path_initial_model_for_weight_conversion, or {_MERGE}"
            )

    def _module_of(self, tensor: str, shapes: Mapping[str, object]) -> str:
        if not (match := _TENSOR.fullmatch(tensor)):
            raise self._refusal(f"has {tensor}, which is not a linear layer's A or B; {_MERGE}")
        if text_name(match[1]) not in shapes and not is_encoders(match[1]):
            raise self._refusal(
                f"is for {match[1]}, which matches no projection of attention or of a dense MLP "
                f"in {self._base.name}; serve it with its own base model, or {_MERGE}"
            )
        return match[1]

    def _check_targets(self, names: list[str]) -> None:
        """The config and the tensors must agree: PEFT would skip what either of them lacks."""
        excluded = self._patterns("exclude_modules")
        for given, regex in excluded.items():
            if found := self._matching("exclude_modules", given, regex, names, required=False):
                raise self._bad_config(f"exclude_modules has {found[0]}, which has weights")
        if self._config.get("target_modules") in (None, "all-linear"):
            return
        # All that a target matches may be excluded.
        targets = [
            self._matching("target_modules", *each, names, required=not excluded)
            for each in self._patterns("target_modules").items()
        ]
        if self._config.get("ensure_weight_tying"):  # the embeddings' adapter is then its too
            targets.append([name for name in names if text_name(name) == OUTPUT])
        if others := set(names).difference(*targets):
            raise self._bad_config(f"target_modules lacks {min(others)}, which has weights")

    def _patterns(self, key: str) -> dict[str, str]:
        """A regex for each entry. A list has the ends of modules' names."""
        if isinstance(given := self._config.get(key) or [], str):
            return {given: given}
        if not isinstance(given, list):
            raise self._bad_config(f"{key} must be a list or a regex")
        return {str(each): rf"(.*\.)?{re.escape(str(each))}" for each in given}

    def _by_module(
        self, key: str, pattern_key: str, names: list[str], *kinds: type
    ) -> dict[str, float]:
        """A module has the value of the first pattern that matches its name's end."""
        patterns = self._config.get(pattern_key) or {}
        if not isinstance(patterns, dict):
            raise self._bad_config(f"{pattern_key} must be an object")

        def number(where: str, value: Any) -> float:
            if type(value) not in kinds or not abs(value) < 2**31:
                raise self._bad_config(f"{where} has {value!r}, which is no fitting number")
            return float(value)

        values = dict.fromkeys(names, number(key, self._config.get(key, 8)))
        for pattern, value in reversed(patterns.items()):
            matched = self._matching(pattern_key, pattern, rf"(.*\.)?({pattern})", names)
            values |= dict.fromkeys(matched, number(pattern_key, value))
        return values

    def _matching(
        self, key: str, given: str, regex: str, names: list[str], required: bool = True
    ) -> list[str]:
        try:
            matched = [name for name in names if re.fullmatch(regex, name)]
        except re.error as error:
            raise self._bad_config(f"{key} has {given}, which is no regex: {error}") from None
        if required and not matched:
            raise self._bad_config(f"{key} has {given}, which matches none of its modules")
        return matched

    def _bad_config(self, problem: str) -> DraftmeshError:
        return self._refusal(f"cannot be applied: {problem}; mend its {ADAPTER_CONFIG}")

    def _refusal(self, problem: str) -> DraftmeshError:
        return DraftmeshError(f"the adapter {self._name} {problem}")
