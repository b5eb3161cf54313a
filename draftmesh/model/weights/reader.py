"""Reads a checkpoint's tensors one at a time, checking and hashing each."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.tensors import index_tensors
from draftmesh.model.ranks import RankGroup
from draftmesh_kernels import Weight

ALL = slice(None)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_IDENTIFYING_VALUES = 256  # of each tensor
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")


class Weights:
    """Of safetensors files that hold floats."""

    # False for a converted copy, whose `identity` is not that of the model that it stands for.
    original = True
    method = ""  # as in `Storage`, for safetensors files with narrow matrices

    def __init__(self, files: Files) -> None:
        self.model, self._digests = files.model, dict[str, str]()
        self._infos = index_tensors(files)
        self._index: Mapping[str, object] = self._infos
        self._held: dict[str, Tensor] = {}

    def include(self, name: str, tensor: Tensor) -> None:
        """Adds one that came from another kind of file."""
        self._held[name] = tensor
        self._index = {**self._index, name: tensor}

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.stored(name).shape) if name in self else ()

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """Only the part is read. It may map its file until it is dropped: copy what is kept."""
        tensor = self._checked(name, shape)
        if tensor.dtype not in _FLOATS:
            raise DraftmeshError(
                f"{self.model} holds {str(tensor.dtype).removeprefix('torch.')} weights, "
                "which its config.json does not explain; use the unquantized checkpoint"
            )
        return tensor[part].contiguous()

    def matrix(
        self, layer: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        """A linear layer's weights, as narrow as they are stored. A stack's rows count through."""
        if (expert := EXPERT.fullmatch(layer)) and f"{expert[1]}.down_proj" in self:
            return self._stacked_expert(*expert.groups(), shape=shape)[rows, columns]
        if len(shape) == 2:
            return self.read(f"{layer}.weight", shape, rows, columns)
        number, first = divmod(rows.start, shape[1])
        own = slice(first, first + rows.stop - rows.start)
        return self.read(f"{layer}.weight", shape, slice(number, number + 1), own, columns)[0]

    def _stacked_expert(self, *names: str, shape: tuple[int, ...]) -> Tensor:
        """From transformers' two stacks. No config tells these from a tensor for each expert."""
        stack, number, part = names
        parts = ["down"] if part == "down" else ["gate", "up"]
        name, (outputs, inputs) = f"{stack}.{'_'.join(parts)}_proj", shape
        count, first = max((*self.shape(name)[:1], int(number) + 1)), parts.index(part) * outputs
        own = slice(int(number), int(number) + 1), slice(first, first + outputs)
        gate_up, down = (self.shape(f"{stack}.{each}_proj") for each in ("gate_up", "down"))
        if gate_up[2:] == tuple(2 * size for size in down[1:2]):  # Qwen3-VL's lie transposed
            return self.read(name, (count, inputs, len(parts) * outputs), own[0], ALL, own[1])[0].T
        return self.read(name, (count, len(parts) * outputs, inputs), *own)[0]

    def integers(self, name: str, size: int) -> Tensor:
        return self._checked(name, (size,)).to(torch.long, copy=True)

    def note(self, treatment: str) -> None:
        """Adds to the digest how tensors are held."""
        if treatment:
            self._digests[f"held as {treatment}"] = ""

    def digest(self, group: RankGroup | None = None) -> str:
        """Of the whole of each tensor that a rank has read from, so the same for any group."""
        digests: dict[str, str] = {}
        for text in (group or RankGroup()).texts(json.dumps(self._digests)):
            for name, digest in json.loads(text).items():
                if digests.setdefault(name, digest) != digest:
                    raise DraftmeshError(
                        f"the ranks' copies of {self.model} differ in {name}; "
                        "give all nodes the same files"
                    )
        return xxhash.xxh3_128_hexdigest(json.dumps(digests, sort_keys=True).encode())

    def identity(self) -> str:
        """Tells the model from others and from its fine-tunes, however it is sharded or loaded."""
        identity = xxhash.xxh3_128()
        for name in sorted(self._index):
            start = self.stored(name).flatten()[:_IDENTIFYING_VALUES].bfloat16()
            identity.update(name.encode() + start.view(torch.uint8).numpy().tobytes())
        return identity.hexdigest()

    def stored(self, name: str) -> Tensor:
        """As it lies in its file, neither checked nor hashed."""
        if name in self._held:
            return self._held[name].detach()
        info = self._infos[name]
        with safe_open(info.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(info.name)
        return tensor

    def _checked(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of the shapes."""
        if name not in self:
            raise self._mismatch(f"{name} is missing")
        if (tensor := self.stored(name)).shape not in shapes:
            raise self._mismatch(f"{name} is {list(tensor.shape)}, not {list(shapes[0])}")
        self._hash(name, [tensor])
        return tensor

    def _mismatch(self, problem: str) -> DraftmeshError:
        return DraftmeshError(
            f"the weights of {self.model} do not match its config ({problem}); "
            "correct the config if it was edited, or use another model"
        )

    def _hash(self, name: str, pieces: Iterable[Tensor]) -> None:
        if name not in self._digests:
            digest = xxhash.xxh3_128()
            for piece in pieces:
                digest.update(piece.contiguous().flatten().view(torch.uint8).numpy().data)
            self._digests[name] = digest.hexdigest()


class HeldWeights(Weights):
    """Of tensors that are in memory."""

    def __init__(self, model: str, tensors: dict[str, Tensor]) -> None:
        self.model, self._digests = model, {}
        self._index = self._held = tensors
