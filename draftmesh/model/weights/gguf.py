"""Reads GGUF tensors under their Hugging Face names, and undoes its converter's changes."""

import logging
import mmap
from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.gguf.header import Stored
from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh.model.weights.reader import ALL, Weights
from draftmesh_kernels import Quantized, Weight, elementary
from draftmesh_kernels.formats import Floats, Grouped, as_floats

log = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IDS = {"I32": torch.int32, "I64": torch.int64, "F32": torch.float32}


class GgufWeights(Weights):
    original = False

    def __init__(self, files: GgufFiles) -> None:
        files.download()
        self.model, self._digests = files.model, {}
        self._index = self._sources = files.sources
        if any(tensor.type == "TQ1_0" for tensor in files.header.tensors.values()):
            log.warning("%s: its TQ1_0 tensors are widened from 1.7 bits to 2.1", self.model)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._sources[name].shape if name in self else ()

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """For vectors."""
        self._require(name, shape)
        source = self._sources[name]
        values = self._rows(source.pieces[0], ALL).float().view(shape)
        if source.interleaved_heads:
            values = values[_stored_order(len(values), source.interleaved_heads)]
        if source.rows:
            values = values[list(source.rows)]
        if source.negated_exp:
            values = elementary.log(-values).float()
        return (values - 1 if source.plus_one else values)[part]

    def matrix(
        self, layer: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        self._require(f"{layer}.weight", shape)
        source = self._sources[f"{layer}.weight"]
        if source.split_by_head:
            keys, values = (as_floats(self._rows(p, ALL)).view(p.shape) for p in source.pieces)
            return torch.cat([keys.mT, values], 1).flatten(0, 1)[rows, columns]
        height = source.pieces[0].rows  # no matrix that is asked for spans two pieces
        wanted = range(height * len(source.pieces))[rows]
        number, first = divmod(wanted.start, height)
        own: slice | Tensor = slice(first, first + len(wanted))
        if source.interleaved_heads:
            own = _stored_order(height, source.interleaved_heads)[own]
        if source.rows:
            own = torch.tensor(source.rows)[own]
        weight = self._rows(source.pieces[number], own)
        if source.columns:
            weight = _with_columns(weight, torch.tensor(source.columns))
        return weight.columns(columns) if isinstance(weight, Quantized) else weight[:, columns]

    def integers(self, name: str, size: int) -> Tensor:
        """A head's `d2t`. The converter has made ids of its differences."""
        self._require(name, (size,))
        [stored] = self._sources[name].pieces
        ids = _mapped(stored).view(_IDS[stored.type]).flatten()
        return ids.long() - torch.arange(size)

    def _rows(self, stored: Stored, rows: slice | Tensor) -> Weight:
        data, inputs = _mapped(stored), stored.shape[-1]
        data = data[rows] if isinstance(rows, slice) else data.index_select(0, rows)
        if stored.type in _FLOATS:
            values = data.view(_FLOATS[stored.type])
            plain = stored.type == "BF16"
            return values if plain else Quantized(Floats(), inputs, {"values": values})
        layout, split = BLOCKS[stored.type]
        tensors = split(data.view(len(data), -1, stored.block_bytes))
        codes = {field.name: tensors.pop(field.name) for field in layout.fields}  # not copied yet
        weight = Quantized(layout, inputs, codes | {n: t.flatten(1) for n, t in tensors.items()})
        if stored.scales:
            return weight.times(_mapped(stored.scales[0]).view(torch.float32)[0].expand(len(data)))
        return weight

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self.shape(name)) != shape:
            problem = f"is {list(found)}, not {list(shape)}" if found else "is missing"
            raise self._mismatch(f"{name} {problem}")
        pieces = self._sources[name].pieces
        self._hash(name, (_mapped(each) for piece in pieces for each in (piece, *piece.scales)))

    def stored(self, name: str) -> Tensor:
        return _mapped(self._sources[name].pieces[0])


def _mapped(stored: Stored) -> Tensor:
    """Bytes `[rows, n]`. A mapping for each tensor keeps the whole file from being resident."""
    before = stored.offset % mmap.ALLOCATIONGRANULARITY
    size, start = before + stored.rows * stored.row_bytes, stored.offset - before
    with stored.path.open("rb", buffering=0) as file:  # np.memmap is slow, for 20,000 experts
        pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=before).view(stored.rows, -1)


def _with_columns(weight: Weight, places: Tensor) -> Weight:
    """Quantised columns stay in their blocks, and the kernel reorders the inputs instead."""
    if isinstance(weight, Tensor):
        return weight[:, places]
    if isinstance(weight.format, Grouped):
        order = tuple(places.argsort().tolist())
        return replace(weight, format=replace(weight.format, order=order))
    return replace(weight, tensors={"values": weight.tensors["values"][:, places]})


def _stored_order(rows: int, heads: int) -> Tensor:
    """Where each row lies, once the two halves of each head have been interleaved."""
    return torch.arange(rows).view(heads, -1, 2).mT.flatten()
