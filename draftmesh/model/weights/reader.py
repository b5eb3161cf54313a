from collections.abc import Mapping

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.checkpoint.heads import HeadCheckpoint
from draftmesh.model.checkpoint.tensors import index_tensors

ALL = slice(None)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_IDENTIFYING_VALUES = 256  # of each tensor


class Weights:
    """Reads a checkpoint's tensors one at a time, checking and hashing each."""

    def __init__(self, files: Files, fp8_block: tuple[int, ...] = ()) -> None:
        self._model = files.model
        self._fp8_block = fp8_block
        self._hash = xxhash.xxh3_128()
        self._paths = {name: info.path for name, info in index_tensors(files).items()}
        self._index: Mapping[str, object] = self._paths

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._get(name).shape) if name in self else ()

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """Only the part is read. It may map its file until it is dropped: copy what is kept."""
        tensor = self._checked(name, shape)
        scaled = tensor.dtype == torch.float8_e4m3fn and self._fp8_block and len(shape) == 2
        if not scaled and tensor.dtype not in _FLOATS:
            raise DraftmeshError(
                f"{self._model} holds {str(tensor.dtype).removeprefix('torch.')} weights, "
                "which are not supported; "
                "use the unquantized checkpoint"
            )
        tensor = self._hashed(tensor[part])
        return tensor.float() * self._scales(name, shape, part) if scaled else tensor

    def integers(self, name: str, size: int) -> Tensor:
        return self._hashed(self._checked(name, (size,))).to(torch.long, copy=True)

    def digest(self) -> str:
        """Of all that has been read."""
        return self._hash.hexdigest()

    def identity(self) -> str:
        """Tells the model from others and from its fine-tunes, however it is sharded or loaded."""
        identity = xxhash.xxh3_128()
        for name in sorted(self._index):
            start = self._get(name).flatten()[:_IDENTIFYING_VALUES].bfloat16()
            identity.update(name.encode() + start.view(torch.uint8).numpy().tobytes())
        return identity.hexdigest()

    def _get(self, name: str) -> Tensor:
        with safe_open(self._paths[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _checked(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._get(name) if name in self else None
        if tensor is None or tensor.shape != shape:
            found = (
                "is missing" if tensor is None else f"is {list(tensor.shape)}, not {list(shape)}"
            )
            raise DraftmeshError(
                f"the weights of {self._model} do not match its config.json ({name} {found}); "
                "download or copy the checkpoint again"
            )
        return tensor

    def _hashed(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def _scales(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        blocks = [torch.arange(n) // size for n, size in zip(shape, self._fp8_block, strict=True)]
        scales = self.read(f"{name}_scale_inv", tuple(int(block[-1]) + 1 for block in blocks))
        rows, columns = (*part, ALL, ALL)[:2]
        return scales.float()[blocks[0][rows]][:, blocks[1][columns]]


class HeldWeights(Weights):
    """Of tensors that are in memory."""

    def __init__(self, model: str, tensors: dict[str, Tensor]) -> None:
        self._model, self._fp8_block, self._hash = model, (), xxhash.xxh3_128()
        self._index = self._tensors = tensors

    def _get(self, name: str) -> Tensor:
        return self._tensors[name].detach()


def head_weights(head: HeadCheckpoint) -> Weights:
    if not (path := head.pickled()):
        return Weights(head.files, head.config.block.fp8_block)
    try:  # torch's restricted unpickler builds nothing but tensors and plain data
        loaded = torch.load(path, "cpu", weights_only=True).items()
    except Exception:  # of many kinds, some with advice to lift the restriction
        raise damaged(path, "it is not a file of named tensors alone") from None
    return HeldWeights(head.files.model, {name: t for name, t in loaded if torch.is_tensor(t)})
