"""GGUF's types whose blocks hold indices into a grid of points: IQ1, IQ2, IQ3 and ternary ones."""

from typing import Any

import torch
from gguf import quants
from torch import Tensor

from draftmesh.model.weights.block_fields import Split, bits_of, fields_of
from draftmesh_kernels.formats import RUN, BitField, Codebook, Grouped, Tensors

_SIGNS = BitField("signs", 1, 1)
# Seven signs of eight are stored, and the last makes the number of negative weights even.
_EIGHT_SIGNS = torch.tensor([n | n.bit_count() % 2 << 7 for n in range(128)], dtype=torch.uint8)


def _grid(kind: Any) -> Tensor:
    kind.init_grid()
    return torch.from_numpy(kind.grid).view(kind.grid_shape).long()


def _format(points: Tensor, high_bits: int, signed: bool = True) -> Grouped:
    """The codebook names each element's value, and a sign is the top bit of a table's index."""
    values, entries = torch.unique(points, return_inverse=True)
    eight = (values.tolist() * 8)[:8]
    table = [*eight, *(-value if signed else value for value in eight)]
    zero, book = -min(table), Codebook.of(entries, high_bits)
    return Grouped(4, (_SIGNS,) * signed, zero, tuple(n + zero for n in table), codebook=book)


def _by_run(data: Tensor) -> Tensor:
    """`[outputs, blocks, runs, bytes]`."""
    return torch.unflatten(data, 2, (256 // RUN, -1))


def _numbers(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype).int()


def _shifted(words: Tensor, *shifts: int) -> Tensor:
    return (words[..., None] >> torch.tensor(shifts, dtype=torch.int32)).flatten(2)


def _packed(high: Tensor, width: int) -> Tensor:
    """Numbers of that width as bytes, from their low bits up."""
    shifts = torch.arange(0, 8, width, dtype=torch.int32)
    return (torch.unflatten(high, 2, (-1, len(shifts))) << shifts).sum(3, dtype=torch.uint8)


def _tensors(scales: Tensor, steps: Tensor, *indices: Tensor, **signs: Tensor) -> Tensors:
    """A group's factor is the odd number that its step counts to."""
    return signs | {
        "indices": torch.cat([_by_run(each.to(torch.uint8)) for each in indices], 3).flatten(2),
        "scales": scales,
        "scale_factors": (2 * steps + 1).to(torch.int8),
    }


def _with_words(scales: Tensor, indices: Tensor, words: Tensor) -> Tensors:
    """A run's word has four times seven signs, and then its step."""
    words = _numbers(words, torch.int32)
    signs = _EIGHT_SIGNS[_shifted(words, 0, 7, 14, 21) & 127]
    return _tensors(scales, words >> 28 & 15, indices, signs=signs)


def _iq2_xxs(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, runs=64)
    indices, words = (each.flatten(2) for each in torch.split(_by_run(parts["runs"]), 4, 3))
    return _with_words(parts["scales"].float() / 8, indices, words)


def _iq2_xs(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, pairs=64, steps=8)
    low, high = parts["pairs"][..., ::2], parts["pairs"][..., 1::2].int()
    scales, steps = parts["scales"].float() / 8, bits_of(parts["steps"], 4, 1)
    return _tensors(scales, steps, low, _packed(high & 1, 2), signs=_EIGHT_SIGNS[high >> 1])


def _iq2_s(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, low=32, signs=32, high=8, steps=8)
    scales, steps = parts["scales"].float() / 8, bits_of(parts["steps"], 4, 1)
    return _tensors(scales, steps, parts["low"], parts["high"], signs=parts["signs"])


def _iq3_xxs(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, indices=64, words=32)
    return _with_words(parts["scales"].float() / 4, parts["indices"], parts["words"])


def _iq3_s(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, low=64, high=8, signs=32, steps=4)
    steps = bits_of(parts["steps"], 4, 1)
    return _tensors(parts["scales"], steps, parts["low"], parts["high"], signs=parts["signs"])


def _iq1_s(blocks: Tensor) -> Tensors:
    """A run's word has three more bits of each index, its step, and its shift's sign."""
    parts = fields_of(blocks, scales=2, low=32, words=16)
    words = _numbers(parts["words"], torch.int16)
    high = _shifted(words, 0, 3, 6, 9) & 7 | _shifted(words, 12, 12, 12, 12) & 8
    return _tensors(parts["scales"].float() / 8, words >> 12 & 7, parts["low"], _packed(high, 4))


def _iq1_m(blocks: Tensor) -> Tensors:
    """Each of four words has four steps, and a nibble of the float16 scale."""
    parts = fields_of(blocks, low=32, high=16, words=8)
    words = _numbers(parts["words"], torch.int16)
    scales = _packed(words >> 12 & 15, 4).view(torch.float16).float() / 8
    return _tensors(scales, _shifted(words, 0, 3, 6, 9) & 7, parts["low"], parts["high"])


def _tq2_0(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, codes=64, scales=2)
    return {"indices": _packed(bits_of(parts["codes"], 2, 32), 2), "scales": parts["scales"]}


def _tq1_0(blocks: Tensor) -> Tensors:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    parts = fields_of(blocks, first=32, second=16, last=4, scales=2)
    powers = torch.tensor([[1], [3], [9], [27], [81]], dtype=torch.uint8)
    digits = {"first": 5, "second": 5, "last": 4}
    fractions = [(parts[n][:, :, None] * powers[:count]).flatten(2) for n, count in digits.items()]
    codes = torch.cat(fractions, 2).int() * 3 >> 8
    return {"indices": _packed(codes, 2), "scales": parts["scales"]}


# IQ1's points are shifted by an eighth, up or down as an index's top bit says.
_IQ1 = _format(torch.cat([8 * _grid(quants.IQ1_S) + shift for shift in (1, -1)]), 4, signed=False)
_TERNARY = _format((torch.arange(256)[:, None] >> torch.arange(0, 8, 2) & 3) - 1, 0, signed=False)

CODEBOOK_BLOCKS: dict[str, tuple[Grouped, Split]] = {
    "IQ1_S": (_IQ1, _iq1_s),
    "IQ1_M": (_IQ1, _iq1_m),
    "IQ2_XXS": (_format(_grid(quants.IQ2_XXS), 0), _iq2_xxs),
    "IQ2_XS": (_format(_grid(quants.IQ2_XS), 2), _iq2_xs),
    "IQ2_S": (_format(_grid(quants.IQ2_S), 2), _iq2_s),
    "IQ3_XXS": (_format(_grid(quants.IQ3_XXS), 0), _iq3_xxs),
    "IQ3_S": (_format(_grid(quants.IQ3_S), 1), _iq3_s),
    "TQ1_0": (_TERNARY, _tq1_0),
    "TQ2_0": (_TERNARY, _tq2_0),
}
