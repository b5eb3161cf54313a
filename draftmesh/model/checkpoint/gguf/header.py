"""A GGUF file's metadata, and where its tensors lie."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import damaged, refuse_lfs_pointer
from draftmesh.model.checkpoint.remote import Remote
from draftmesh.runtime.textfile import unreadable

# The bits that a weight takes in memory, for the types that gain some when they are repacked.
_HELD_BITS = {
    **{"IQ1_S": 1.875, "IQ1_M": 2.125, "IQ2_XXS": 2.375, "IQ2_XS": 2.875, "IQ2_S": 2.875},
    **{"IQ3_XXS": 3.375, "IQ3_S": 3.5625, "TQ1_0": 2.0625, "TQ2_0": 2.0625, "NVFP4": 4.625},
}
TYPES = (
    *("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *_HELD_BITS,
)
_IDS, _ID_TYPES = ("d2t", "masked_embd_ordering"), ("I32", "I64", "F32")  # a head's lists of tokens
_LENGTH = struct.Struct("<Q")
_REQUIRED = object()
_FIRST_BYTES, _MOST_HEADER_BYTES = 4 << 20, 128 << 20  # a vocabulary takes a few megabytes
# What the package's reader raises.
_CUT_SHORT, _WRONG = (
    (IndexError, OverflowError, struct.error),
    (ValueError, KeyError, RecursionError),
)


@dataclass(frozen=True)
class Stored:
    """A tensor, or some of its rows. A row is the last dimension, and is whole blocks."""

    path: Path
    offset: int  # in bytes
    type: str
    shape: tuple[int, ...]
    block_bytes: int
    row_bytes: int
    converted: bool = True  # false if its values are the original's, with no 1 added to a norm
    scales: tuple["Stored", ...] = ()  # NVFP4's: a float for each equal share of the rows

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def held_bytes(self) -> int:
        bits = _HELD_BITS.get(self.type)
        return round(prod(self.shape) * bits / 8) if bits else self.rows * self.row_bytes

    def split(self, count: int) -> list["Stored"]:
        """Into matrices of one height."""
        rows = self.rows // count
        piece = replace(self, shape=(rows, self.shape[-1]))
        return [
            replace(
                piece,
                offset=self.offset + n * rows * self.row_bytes,
                scales=self.scales[n * len(self.scales) // count :][:1],
            )
            for n in range(count)
        ]

    def cut(self, rows: int) -> tuple["Stored", "Stored"]:
        """Into its first rows and the rest."""
        rows, width = min(rows, self.rows), self.shape[-1]
        first, offset = replace(self, shape=(rows, width)), self.offset + rows * self.row_bytes
        return first, replace(self, offset=offset, shape=(self.rows - rows, width))


class _Reader(gguf.GGUFReader):
    """Takes an array in one piece. The package's own way takes ten seconds over a vocabulary."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, start = self.data.data, int(orig_offs) + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            end, length_at = start, _LENGTH.unpack_from
            ends = [end := end + 8 + length_at(data, end)[0] for _ in range(count)]
            array = np.frombuffer(data, np.uint8, end - start, start)
            parts: list[NDArray[Any]] = [array, np.array(ends, np.int64) - start]
        else:
            parts = [array := np.frombuffer(data, self.gguf_scalar_to_np[kind], count, start)]
        return 12 + array.nbytes, parts, [0], [GGUFValueType.ARRAY, GGUFValueType(kind)]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The package would stop at a type that it lacks, without naming the tensor."""
        self.tensor_fields = fields


@dataclass(frozen=True)
class _Given:
    """A value that is not the file's own."""

    value: object


class Header:
    def __init__(
        self,
        paths: Sequence[Path],
        remote: Mapping[Path, tuple[Remote, int]] | None = None,
        kinds: Sequence[str] = ("model",),
    ) -> None:
        """`remote` has the parts that are not downloaded yet, with their sizes."""
        self._remote = remote or {}
        self.path, self.tensors, self._asked = paths[0], dict[str, Stored](), set[str]()
        self._fields = [self._read(path) for path in paths][0]  # noqa: RUF015 - each adds tensors
        if (parts := self.get("split.count", 1) or 1) != len(paths):
            raise DraftmeshError(
                f"{self.path} is one of {parts} parts; put them in one folder, named as they "
                f"were: NAME-00001-of-{parts:05}.gguf and so on"
            )
        if (kind := self.get("general.type", kinds[0])) not in kinds:
            raise DraftmeshError(
                f"{self.path} holds no {kinds[0]}, but: {kind}; give the {kinds[0]}'s file"
            )
        self.architecture: str = self.get("general.architecture")
        self._attach_scales()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A key that starts with a dot is the architecture's own."""
        self._asked.add(key := self._whole(key))
        if (field := self._fields.get(key)) is None:
            if default is _REQUIRED:
                raise unusable(self.path, f"it has no {key}")
            return default
        if isinstance(field, _Given):
            return field.value
        try:
            if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
                return _strings(field.parts[-2].tobytes(), field.parts[-1].tolist())
            return field.contents()
        except UnicodeDecodeError:
            raise damaged(self.path, f"{key} is not UTF-8") from None

    def has(self, key: str) -> bool:
        return self._whole(key) in self._fields

    def put(self, key: str, value: object) -> None:
        self._fields[self._whole(key)] = _Given(value)

    def pop(self, key: str) -> Any:
        value = self.get(key, None)
        self._fields.pop(self._whole(key), None)
        return value

    def rename_architecture(self, name: str) -> None:
        for key in [key for key in self._fields if key.startswith(f"{self.architecture}.")]:
            self._fields[name + key.removeprefix(self.architecture)] = self._fields.pop(key)
        self.architecture = name

    def _attach_scales(self) -> None:
        """An NVFP4 matrix's scale is a tensor of its own. Those of inputs and caches go unused."""
        for name in list(self.tensors):
            stem, _, kind = name.rpartition(".")
            weight = self.tensors.get(f"{stem}.weight")
            if kind in ("input_scale", "k_scale", "v_scale"):
                del self.tensors[name]
            elif kind == "scale" and weight and weight.type == "NVFP4":
                if self.architecture == "gemma4" and stem.endswith("ffn_down_exps"):
                    continue  # the model scales each expert's result anyway, by this product
                scales = self.tensors.pop(name)
                if (scales.type, prod(scales.shape)) != ("F32", count := prod(weight.shape[:-2])):
                    raise unusable(self.path, f"{name} is not one F32 number for each matrix")
                each = replace(scales, shape=(count, 1), row_bytes=scales.block_bytes).split(count)
                self.tensors[f"{stem}.weight"] = replace(weight, scales=tuple(each))

    def _whole(self, key: str) -> str:
        return f"{self.architecture}{key}" if key.startswith(".") else key

    def unread(self) -> list[str]:
        return [key for key in self._fields if key not in self._asked]

    def floats(self, name: str) -> list[float]:
        """A small float32 tensor."""
        if (stored := self.tensors[name]).type != "F32":
            raise unusable(stored.path, f"{name} is {stored.type}, not F32")
        if stored.path in self._remote:
            data = self._remote[stored.path][0].read(stored.offset, stored.row_bytes)
            return list(np.frombuffer(data, "<f4").tolist())
        return list(
            np.fromfile(stored.path, "<f4", stored.shape[-1], offset=stored.offset).tolist()
        )

    def _read(self, path: Path) -> dict[str, gguf.ReaderField | _Given]:
        try:
            if path in self._remote:
                remote, size = self._remote[path]
                reader = _read_start(remote, size)
            else:
                refuse_lfs_pointer(path)
                reader, size = _Reader(path), path.stat().st_size
        except OSError as error:
            raise unreadable(path, error) from None
        except _CUT_SHORT:
            raise damaged(path, "it is cut short, within its header") from None
        except _WRONG as error:
            raise damaged(path, f"its GGUF header is cut short or wrong: {error}") from None
        for field in reader.tensor_fields:
            stored = self.tensors[field.name] = _stored(path, int(reader.data_offset), field)
            if stored.offset + stored.rows * stored.row_bytes > size:
                raise damaged(path, f"it is cut short: the tensor {field.name} is not all there")
        return dict(reader.fields)


def unusable(path: Path, problem: str) -> DraftmeshError:
    """For a file that is whole, so that another download would not help."""
    return DraftmeshError(f"{path} cannot be run ({problem}); use another file of the model")


def _read_start(remote: Remote, size: int) -> _Reader:
    """Fetches more and more of a file, until its whole header is there."""
    count = _FIRST_BYTES
    with NamedTemporaryFile(buffering=0) as start:
        while True:
            start.write(remote.read(start.tell(), count - start.tell()))
            if count >= min(size, _MOST_HEADER_BYTES):
                return _Reader(start.name)
            with suppress(*_CUT_SHORT, *_WRONG):
                if (reader := _Reader(start.name)).data_offset < count:
                    return reader
            count *= 2


def _stored(path: Path, start: int, field: gguf.ReaderField) -> Stored:
    shape, number, offset = (part.tolist() for part in field.parts[3:])
    if not (shape and all(shape) and number and offset):
        raise damaged(path, f"it is cut short, or the tensor {field.name} is empty")
    kind = next((each for each in gguf.GGMLQuantizationType if each == number[0]), None)
    if kind is None or kind.name not in (_ID_TYPES if field.name in _IDS else TYPES):
        raise DraftmeshError(
            f"{path} holds {field.name} as {kind.name if kind else f'type {number[0]}'}, which is "
            f"not supported; use a file whose tensors are all of {', '.join(TYPES)}"
        )
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if shape[0] % block:
        raise damaged(path, f"the rows of {field.name} are not whole {kind.name} blocks")
    row_bytes = shape[0] // block * size
    return Stored(path, start + offset[0], kind.name, tuple(shape[::-1]), size, row_bytes)


def _strings(data: bytes, ends: list[int]) -> list[str]:
    """Each follows its length."""
    return [data[start + 8 : end].decode("utf-8", "replace") for start, end in pairwise([0, *ends])]
