"""Finds a draft head and reads its config: a checkpoint's own MTP layer, or a folder's head."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftmesh.config.drafters import Drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint, with_storage
from draftmesh.model.checkpoint.assistant import AssistantSpec, is_assistant, parse_assistant
from draftmesh.model.checkpoint.dflash import (
    MASK_FILE,
    DFlashSpec,
    MarkovSpec,
    gemma4_layers,
    is_dflash,
    layer_fields,
    parse_dflash,
    unsupported_variant,
)
from draftmesh.model.checkpoint.files import Files, split_revision
from draftmesh.model.checkpoint.gguf import GgufFiles, names_gguf
from draftmesh.model.checkpoint.gguf.heads import GgufHeadFiles
from draftmesh.model.checkpoint.gguf.locate import head_in
from draftmesh.model.checkpoint.tensors import index_tensors
from draftmesh.model.families import common, parse_config, read_family
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.unused import require_all_read
from draftmesh.model.spec import (
    AttentionSpec,
    LatentAttentionSpec,
    LinearSpec,
    ModelConfig,
)
from draftmesh.model.spec_parts import parts

RECORD = "draftmesh_head"  # the entry of config.json that `train-head` adds
# A head records the first version that has its kind, so that earlier releases go on reading it.
FORMAT_VERSIONS = {"mtp": 1, "eagle3": 1, "dflash": 2}
_MOST_PADDING = 1024  # ids by which two sizes of one vocabulary may differ


@dataclass(frozen=True)
class MtpNames:
    """Of an MTP head's tensors."""

    layer: str
    token_norm: str
    state_norm: str
    join: str
    last_norm: str

    @classmethod
    def in_layer(cls, number: int) -> "MtpNames":
        """DeepSeek's, which GGUF files and trained heads have too."""
        layer, own = f"model.layers.{number}", ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return cls(layer, *(f"{layer}.{name}" for name in own))


_TRAINED_MTP = MtpNames.in_layer(0)
_NEMOTRON_MTP = MtpNames(
    "mtp.layers",
    *(f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
)
_QWEN_MTP = MtpNames(
    "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
)


@dataclass(frozen=True)
class HeadConfig:
    kind: str  # one of HEAD_KINDS
    block: ModelConfig  # of its decoder layers
    names: MtpNames = _TRAINED_MTP
    # EAGLE-3's and DFlash's:
    taps: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    draft_vocab_size: int = 0  # 0: as many as EAGLE-3's output layer has; DFlash has the target's
    # EAGLE-3's:
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    dflash: DFlashSpec | None = None  # DSpark has one too
    assistant: AssistantSpec | None = None

    @property
    def tap_norms(self) -> list[str]:
        """EAGLE-3's norms before `fc`: one for each tapped state, one for all, or none."""
        if self.fc_norm:
            return [f"fc_norm.{number}" for number in range(len(self.taps))]
        return ["input_norm"] if self.norm_before_fc else []

    @property
    def attention(self) -> AttentionSpec | LatentAttentionSpec:
        """Its first layer's. A head has no recurrent layer."""
        spec = self.block.layers[0].attention
        assert isinstance(spec, AttentionSpec | LatentAttentionSpec)
        return spec

    def weights(self, target: ModelConfig) -> int:
        """About how many it adds to the target's."""
        layers, dflash = self.block.layers, self.dflash
        others = (
            (dflash.convolutions * len(layers), dflash.correction) if dflash else self.assistant
        )
        count = round(sum(layer.weights_read() for layer in layers))
        count += sum(part.weights for part, _ in parts(others) if isinstance(part, LinearSpec))
        count += len(self.taps) * target.hidden_size * self.block.hidden_size
        if self.kind == "eagle3" or self.draft_vocab_size:
            count += (self.draft_vocab_size or target.vocab_size) * target.hidden_size
        return count


@dataclass(frozen=True)
class HeadCheckpoint:
    files: Files
    config: HeadConfig
    # If it records them: its target's name, and `Weights.identity()`.
    model: str = ""
    identity: str = ""

    def pickled(self) -> Path | None:
        """EAGLE's authors publish their heads so."""
        files = self.files
        safe = files.find("model.safetensors") or files.find("model.safetensors.index.json")
        return None if safe else files.find("pytorch_model.bin")

    def mask_file(self) -> Path | None:
        return self.files.find(MASK_FILE) if self.config.dflash else None

    def download(self) -> None:
        self.mask_file()
        if isinstance(self.files, GgufFiles):
            self.files.download()
        elif self.config.names == _TRAINED_MTP and not self.pickled():  # a model has its own
            index_tensors(self.files)


def find_head(drafters: Drafters, target: Checkpoint) -> HeadCheckpoint | None:
    """The one that `--drafter` names. With no drafter named, the target's own, if it has one."""
    spec = drafters.head
    if spec and spec.argument:
        return _open(spec.method, _files_of(spec.method, spec.argument), target)
    if drafters and not spec:
        return None
    config = target.config
    for names in (MtpNames.in_layer(len(config.layers)), _QWEN_MTP, _NEMOTRON_MTP):
        if config.mtp_layer and target.has_tensor(f"{names.token_norm}.weight"):
            return HeadCheckpoint(target.files, _mtp_of(config, names))
    if spec:
        raise DraftmeshError(
            f"{target.name} has no MTP layer; train one with `draftmesh train-head`, "
            "and give --drafter mtp:DIR, or give mtp:FILE if one is published as a GGUF file"
        )
    return None


def _mtp_of(model: ModelConfig, names: MtpNames) -> HeadConfig:
    assert model.mtp_layer
    return HeadConfig("mtp", replace(model, layers=(model.mtp_layer,)), names)


def _files_of(kind: str, argument: str) -> Files:
    model, revision = split_revision(argument, None)
    if not names_gguf(model):
        return Files(model, revision)
    prefix = "mtp" if kind == "assistant" else kind  # as llama.cpp names them
    return GgufHeadFiles(head_in(model, revision, prefix), revision)


def default_taps(target: ModelConfig) -> tuple[int, ...]:
    """Low, middle and high, as EAGLE-3 takes them."""
    layers = len(target.layers)
    return (2, layers // 2, layers - 3) if layers > 6 else (0, layers // 2, layers)


def _is_eagle3(raw: dict[str, Any]) -> bool:
    """The authors' own configs may say no more than that there is one layer."""
    return (
        "draft_vocab_size" in raw
        or raw.get("speculators_model_type") == "eagle3"
        or "eagle3" in str(raw.get("architectures")).lower()
        or (raw.get("num_hidden_layers") == 1 and RECORD not in raw)
    )


def _eagle3_block(fields: Fields) -> ModelConfig:
    # speculators nests the layers' config. The authors' is flat, under many architectures' names.
    nested, fields = fields.get("transformer_layer_config", dict), layer_fields(fields)
    deepspecs = fields.architecture() == "Qwen3Eagle3Model"
    family = "qwen3" if deepspecs or (nested and nested.get("model_type") == "qwen3") else "llama"
    block = gemma4_layers(fields) or read_family(fields.overriding(architectures=[family]))
    # speculators goes by layer_types alone.
    sliding = not nested and fields.flag("use_sliding_window", True)
    layers = []
    for number, layer in enumerate(block.layers):
        attention = layer.attention
        assert isinstance(attention, AttentionSpec)
        window = common.window_of(fields, common.layer_type(fields, number, sliding))
        attention = replace(attention, cache=replace(attention.cache, window=window))
        if number == 0:  # it reads the token's embedding beside the state, each with its own norm
            query, key, value = (
                replace(each, inputs=2 * block.hidden_size)
                for each in (attention.query, attention.key, attention.value)
            )
            attention = replace(attention, query=query, key=key, value=value)
            layer = replace(layer, before_attention=None)
        layers.append(replace(layer, attention=attention))
    return replace(block, layers=tuple(layers))


def parse_head(raw: dict[str, Any], name: str, target: ModelConfig) -> HeadConfig:
    kinds = (is_assistant, _assistant), (is_dflash, _dflash), (_is_eagle3, _eagle3)
    for recognises, read in kinds:
        if recognises(raw):
            config = read(fields := Fields(raw, name), target)
            require_all_read(fields)
            return config
    return HeadConfig("mtp", parse_config(raw, name))


def _assistant(fields: Fields, target: ModelConfig) -> HeadConfig:
    block, assistant = parse_assistant(fields, target)
    return HeadConfig("assistant", block, assistant=assistant)


def _dflash(fields: Fields, target: ModelConfig) -> HeadConfig:
    block, taps, dflash = parse_dflash(fields, target)
    own = fields.count("draft_vocab_size")
    own = 0 if own == block.vocab_size else own
    kind = "dspark" if isinstance(dflash.correction, MarkovSpec) else "dflash"
    return HeadConfig(kind, block, taps=taps, draft_vocab_size=own, dflash=dflash)


def _eagle3(fields: Fields, target: ModelConfig) -> HeadConfig:
    key, nested = "eagle_aux_hidden_state_layer_ids", fields.within("eagle_config")
    if "peagle" in f"{fields.architecture()} {fields.get('speculators_model_type', str)}".lower():
        raise unsupported_variant(fields, "EAGLE-3", "P-EAGLE")
    # SpecForge's and NVIDIA's numbers, and DeepSpec's, are of the layers whose outputs it reads.
    outputs = nested.integers(key) or fields.integers("target_layer_ids")
    taps = fields.integers(key) or tuple(layer + 1 for layer in outputs)
    switches = nested.with_defaults(**fields.values)
    switches.require(
        use_aux_hidden_state=True, use_input_layernorm_in_first_layer=True, use_last_layernorm=True
    )
    return HeadConfig(
        "eagle3",
        _eagle3_block(fields),
        taps=taps or default_taps(target),
        draft_vocab_size=fields.count("draft_vocab_size"),
        norm_before_residual=switches.flag("norm_before_residual"),
        norm_before_fc=switches.flag("norm_before_fc"),
        fc_norm=switches.flag("fc_norm"),
        norm_output=switches.flag("norm_output") | switches.flag("return_hidden_post_norm"),
    )


def _open(kind: str, files: Files, target: Checkpoint) -> HeadCheckpoint:
    name, raw = files.model, with_storage(files.json("config.json"), files)
    record = Fields(raw, name).within(RECORD)
    if record.size("version", 1) > max(FORMAT_VERSIONS.values()):
        raise DraftmeshError(f"the head {name} was written by a later release; upgrade draftmesh")
    if isinstance(files, GgufFiles) and raw.get("num_nextn_predict_layers"):
        model = parse_config(raw, name, files.stored_keys)
        config = _mtp_of(model, MtpNames.in_layer(len(model.layers)))
    elif (config := parse_head(raw, name, target.config)).kind == "mtp" and not record.values:
        raise DraftmeshError(
            f"{name} is no draft head; give a folder that `draftmesh train-head` wrote, "
            "an EAGLE-3, DFlash or DSpark head, a Gemma 4 assistant, "
            "or --drafter model:MODEL for a whole model"
        )
    # DeepSpec's DFlash heads are DSpark's without a Markov head, and go by either name.
    if config.kind != kind and {config.kind, kind} != {"dflash", "dspark"}:
        raise DraftmeshError(
            f"the head {name} is of another kind; give --drafter {config.kind}:DIR"
        )
    head = HeadCheckpoint(
        files, config, record.get("model", str, ""), record.get("identity", str, "")
    )
    if not _fits(config, Fields(raw, name), target.config):
        raise another_model(head, target)
    return head


def _fits(config: HeadConfig, fields: Fields, ours: ModelConfig) -> bool:
    theirs = config.block
    padding = abs(theirs.vocab_size - ours.vocab_size)
    if assistant := config.assistant:
        reads = assistant.post.outputs
        return reads == ours.hidden_size and not padding and None not in assistant.sources
    # DFlash embeds with the target's table.
    embeds = not config.dflash or (
        theirs.hidden_size == ours.hidden_size and config.dflash.mask_token < ours.vocab_size
    )
    return (
        fields.size("target_hidden_size", theirs.hidden_size) == ours.hidden_size
        and embeds
        and padding <= _MOST_PADDING
        and all(0 <= tap <= len(ours.layers) for tap in config.taps)
    )


def another_model(head: HeadCheckpoint, target: Checkpoint) -> DraftmeshError:
    its = f" ({head.model})" if head.model else ""
    return DraftmeshError(
        f"the head {head.files.model} was trained for another model{its} than {target.name}; "
        "serve that one, or train a head for this one with `draftmesh train-head`"
    )
