"""Reads the files in which sentence-transformers says what comes before and after a model."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.families.fields import Fields
from draftmesh.model.pooling_spec import DenseSpec, InputSpec, PoolingSpec
from draftmesh.model.spec import LinearSpec

MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
# Early releases named the transformer's settings after its family.
_OWN_SETTINGS = [
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")
]
# Each mode, and the switch for it in older files.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Modules:
    """Those after the transformer. A checkpoint that has none has default settings."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._listed = [each for each in self._read() if each[0] not in ("Transformer", "Dropout")]

    def __contains__(self, kind: str) -> bool:
        return any(kind == listed for listed, _ in self._listed)

    def config(self, kind: str) -> Fields:
        folder = next(folder for listed, folder in self._listed if listed == kind)
        return self._fields(str(folder / "config.json"), required=True)

    def require_only(self, *kinds: str) -> None:
        for kind, _ in self._listed:
            if kind not in kinds:
                raise self._unsupported(kind)

    def pooling(self, hidden_size: int) -> PoolingSpec:
        """A Pooling, any Dense layers, and perhaps a Normalize."""
        modes = self._modes()
        spec = PoolingSpec(modes, len(modes) * hidden_size)
        for number, (kind, folder) in enumerate(self._listed):
            if kind == "Dense" and number and not spec.activation:
                dense = self._dense(folder, spec.size)
                spec = replace(spec, size=dense.matrix.outputs, dense=(*spec.dense, dense))
            elif kind == "Normalize" and number:
                spec = replace(spec, activation=True)
            elif kind != "Pooling" or number:
                raise self._unsupported(kind)
        return replace(spec, dimensions=self._fields(_SETTINGS).count("truncate_dim"))

    def has_sigmoid(self, config: Fields) -> bool:
        """Whether a reranker's score gets one. Three releases have each kept that elsewhere."""
        old = config.get("sbert_ce_default_activation_function", str, "Sigmoid")
        newer = config.within("sentence_transformers").get("activation_fn", str, old)
        return _is_activation(self._fields(_SETTINGS), "activation_fn", "Sigmoid", newer)

    def inputs(self, context: int) -> InputSpec:
        names = _OWN_SETTINGS if self._listed else _OWN_SETTINGS[:1]
        own = self._fields(next(filter(self._files.find, names), names[0]))
        settings = self._fields(_SETTINGS)
        usual = self._fields("tokenizer_config.json").count("model_max_length") or context
        named = settings.within("prompts")
        prompts = {name: named.get(name, str, "") for name in named.values}
        default = settings.get("default_prompt_name", str)
        if default not in (None, *prompts, "query", "document"):  # every model has those two
            raise settings.invalid(f"default_prompt_name is {default!r}, which names no prompt")
        return InputSpec(
            max_tokens=min(own.count("max_seq_length") or usual, context),
            lower_case=own.flag("do_lower_case"),
            prompts=prompts,
            default_prompt=prompts.get(default, ""),
            pools_prompt="Pooling" not in self
            or self.config("Pooling").flag("include_prompt", True),
            templated="message" in own.within("modality_config").values,
            template_variables=own.within("processing_kwargs").within("chat_template").values,
        )

    def _read(self) -> Iterator[tuple[str, PurePosixPath]]:
        """Each module's class and folder."""
        text = self._files.text(MODULES)
        try:
            for module in [] if text is None else json.loads(text):
                package, _, kind = module["type"].rpartition(".")
                folder = PurePosixPath(module["path"])
                if folder.is_absolute() or ".." in folder.parts:
                    raise ValueError(f"{folder} is not in its folder")
                yield (
                    kind if package.startswith("sentence_transformers") else module["type"],
                    folder,
                )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(self._files.path_of(MODULES), repr(error)) from None

    def _fields(self, name: str, required: bool = False) -> Fields:
        if required:
            self._require(name)
        return Fields(self._files.json(name), f"{self._files.model} ({name})")

    def _require(self, name: str) -> None:
        if not self._files.find(name):
            raise DraftmeshError(
                f"{self._files.model} lacks {name}, which its {MODULES} calls for; "
                "download or copy the whole checkpoint, or save it again with safetensors"
            )

    def _modes(self) -> tuple[str, ...]:
        fields = self.config("Pooling")
        switched_on = [mode for mode, switch in _MODES.items() if fields.flag(switch)]
        given = fields.get("pooling_mode", str | list) or switched_on or "mean"
        modes = (given,) if isinstance(given, str) else tuple(map(str, given))
        if not _MODES.keys() >= set(modes):
            raise fields.unsupported("pooling_mode", given)
        return modes

    def _dense(self, folder: PurePosixPath, inputs: int) -> DenseSpec:
        fields = self._fields(str(folder / "config.json"), required=True)
        fields.require(in_features=inputs, use_residual=False)
        fields.require(module_input_name="sentence_embedding")
        self._require(file := str(folder / "model.safetensors"))
        matrix = LinearSpec(
            "linear", fields.size("out_features"), inputs, fields.flag("bias", True)
        )
        return DenseSpec(matrix, _is_activation(fields, "activation_function", "Tanh"), file)

    def _unsupported(self, kind: str) -> DraftmeshError:
        return DraftmeshError(
            f"{self._files.model} has the module {kind} in its {MODULES}, which is not supported "
            "there; use a model with a Pooling, and after that only Dense and Normalize"
        )


def _is_activation(fields: Fields, key: str, kind: str, default: str | None = None) -> bool:
    """Whether the key names that class of torch's. The only other may be Identity."""
    name: str = fields.get(key, str, default or kind).rpartition(".")[2]
    if name not in (kind, "Identity"):
        raise fields.unsupported(key, name)
    return name == kind
