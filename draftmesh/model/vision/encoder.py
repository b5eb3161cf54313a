"""Builds an image encoder from its spec, and runs it in pieces."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from draftmesh.model.layers.encoder import EncoderLayer, EncoderMlp, Pieces, finish, load_norm
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec, RopeSpec
from draftmesh.model.vision.spec import (
    Merge,
    PositionsSpec,
    Standardize,
    Step,
    StoredMatrix,
    UnweightedNorm,
    VisionSpec,
)
from draftmesh.model.weights.loader import Loader, Norm, Projection
from draftmesh.v1.common_pb2 import Tile

_Function = Callable[[Tensor], Tensor]
_CPU_ROWS = (512, 256, 128, 64, 32)  # of a piece. Fewer would spend their time on reading weights.
_GPU_ROWS = 4096


class _Positions:
    def __init__(self, spec: PositionsSpec, load: Loader) -> None:
        table = load.vector(spec.name, *spec.shape)
        self._by_axis = spec.axes_dimension is not None
        self._table = table.movedim(spec.axes_dimension or 0, 0).flatten(0, -2)
        self._kernels = load.kernels

    def add(self, x: Tensor, places: Tensor, size: tuple[int, int]) -> Tensor:
        """`places` is `[patches, (row, column)]`, and `size` is the image's, in patches."""
        if self._by_axis:
            ids = places.flip(1) + torch.tensor([0, len(self._table) // 2])
            weights = torch.ones(len(x), 2)
        else:
            side = math.isqrt(len(self._table))
            (rows, down), (columns, across) = (
                _neighbours(places[:, axis], size[axis], side) for axis in (0, 1)
            )
            ids = (rows[:, :, None] * side + columns[:, None]).flatten(1)
            weights = (down[:, :, None] * across[:, None]).flatten(1)
        return self._kernels.weighted_sum(self._table[ids.to(x.device)], weights.to(x.device), x)


def _neighbours(places: Tensor, size: int, side: int) -> tuple[Tensor, Tensor]:
    """For linear interpolation with aligned corners: two entries for each place, and weights."""
    steps = max(1, size - 1)
    scaled = places * (side - 1)
    first, past = scaled // steps, (scaled % steps).float() / steps
    return torch.stack([first, (first + 1).clamp(max=side - 1)], 1), torch.stack(
        [1 - past, past], 1
    )


def _step(spec: Step, load: Loader, patches_a_token: int) -> _Function:
    kernels = load.kernels
    match spec:
        case LayerNormSpec() | NormSpec():
            return load_norm(load, spec)
        case UnweightedNorm(size, eps):
            return Norm(kernels, torch.ones(size, device=kernels.device), eps)
        case LinearSpec():
            return load.linear(load.projection(spec))
        case StoredMatrix(name, shape, bias_name, transposed):
            stored = load.weights.read(name, shape)
            weight = load.unrounded((stored.T if transposed else stored.flatten(1)).contiguous())
            bias = load.weights.read(bias_name, shape[:1]).float() if bias_name else None
            return load.linear(Projection(weight, bias))
        case MlpSpec():
            return EncoderMlp(spec, load)
        case Merge(weight) if weight is not None:
            return partial(_pooled, load, patches_a_token, weight)
        case Merge():
            return lambda x: x.view(-1, patches_a_token * x.shape[1])
        case Standardize(bias_name, scale_name, size):
            centre, scale = load.vector(bias_name, size), load.vector(scale_name, size)
            return lambda x: (x - centre) * scale


def _pooled(load: Loader, count: int, weight: float, x: Tensor) -> Tensor:
    groups = x.view(-1, count, x.shape[1])
    return load.kernels.weighted_sum(groups, x.new_full(groups.shape[:2], weight), None)


class ImageEncoder:
    """Patches are in the order of their tokens throughout, so a piece can be any run of tokens."""

    def __init__(self, spec: VisionSpec, load: Loader) -> None:
        self.spec, self._kernels, self.device = spec, load.kernels, load.kernels.device
        self.progress = 0  # grows with each piece, so that a large image can be told from a hang

        def chain(specs: Sequence[Step]) -> _Function:
            steps = [_step(each, load, spec.merge**2) for each in specs]
            return lambda x: reduce(lambda y, step: step(y), steps, x)

        self._embed, self._positions = chain(spec.embedding), _Positions(spec.positions, load)
        self._layers = [
            EncoderLayer(layer, load.within(f"{spec.layers_name}.{number}"))
            for number, layer in enumerate(spec.layers)
        ]
        self._project = chain(spec.projector)
        self._deepstack = {number: chain(steps) for number, steps in spec.deepstack}
        self._rotations = None
        if spec.rope:
            half = spec.layers[0].attention.head_dim // 2
            rope = RopeSpec(half, half, theta=spec.rope.theta)
            self._rotations = Rotations(rope, load.kernels.device, 0)

    def pieces(self, tile: Tile, multiplications: float = math.inf) -> Pieces[Tensor]:
        """Returns a row for each token: its embedding, and then what DeepStack adds.

        A piece has about that many multiplications. Their number changes no bit of the result.
        """
        spec, tokens = self.spec, tile.rows * tile.columns
        patches = tokens * spec.merge**2
        rows = self._piece_rows(patches, multiplications)
        runs = torch.split(torch.arange(tokens), max(1, rows // spec.merge**2))
        pixels = torch.frombuffer(bytearray(tile.pixels), dtype=torch.uint8)
        size, embedded, turns = (tile.rows * spec.merge, tile.columns * spec.merge), [], []
        for run in runs:
            places = self._places(run, tile.columns)
            x = self._embed(self._patches(pixels, places, size[1]))
            embedded.append(self._positions.add(x, places, size))
            turns += self._turns(places)
            yield
        x, rotations = torch.cat(embedded), torch.cat(turns) if turns else None
        del pixels, embedded
        run_rows, stacked = [len(run) * spec.merge**2 for run in runs], []
        for number, layer in enumerate(self._layers):
            x = yield from layer.pieces(x, [patches], rotations, rows)
            if project := self._deepstack.get(number):
                stacked.append((yield from _in_pieces(project, x, run_rows)))
        return torch.cat([(yield from _in_pieces(self._project, x, run_rows)), *stacked], 1)

    def probe(self) -> Tensor:
        """The features of one grey token, which costs little and meets nearly every weight."""
        pixels = bytes([128]) * 3 * self.spec.input.token_side**2
        return finish(self.pieces(Tile(rows=1, columns=1, pixels=pixels)))

    def end_piece(self) -> None:
        """Waits for the device, so that the piece can be timed."""
        self.progress += 1
        if self._kernels.asynchronous:
            torch.zeros(1, device=self._kernels.device).cpu()

    def _piece_rows(self, patches: int, multiplications: float) -> int:
        if self._kernels.asynchronous:
            return _GPU_ROWS
        if not self.spec.layers:
            return _CPU_ROWS[-1]
        layer = self.spec.layers[0]
        each = layer.weights + 2 * patches * layer.attention.heads * layer.attention.head_dim
        return next((rows for rows in _CPU_ROWS if rows * each <= multiplications), _CPU_ROWS[-1])

    def _places(self, tokens: Tensor, columns: int) -> Tensor:
        """The row and the column of each of these tokens' patches."""
        merge = self.spec.merge
        corners = torch.stack([tokens // columns, tokens % columns], 1) * merge
        within = torch.tensor([divmod(number, merge) for number in range(merge**2)])
        return (corners[:, None] + within).flatten(0, 1)

    def _patches(self, pixels: Tensor, places: Tensor, columns: int) -> Tensor:
        side, spec = self.spec.patch, self.spec.pixels
        values = pixels.view(-1, side, columns, side, 3)[places[:, 0], :, places[:, 1]].float()
        values = (values * spec.scale - torch.tensor(spec.mean)) / torch.tensor(spec.std)
        if not spec.channels_last:
            values = values.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, spec.frames, -1, -1)
        return values.flatten(1).contiguous().to(self._kernels.device)

    def _turns(self, places: Tensor) -> list[Tensor]:
        """Rope's cosines and sines for those patches, if the layers have rope."""
        if not (self._rotations and self.spec.rope):
            return []
        axes = places.T.tolist()[:: -1 if self.spec.rope.columns_first else 1]
        by_axis = [self._rotations.at(axis).view(len(places), 2, -1) for axis in axes]
        return [torch.cat(by_axis, 2).flatten(1)]


def _in_pieces(function: _Function, x: Tensor, rows: list[int]) -> Pieces[Tensor]:
    results = []
    for part in torch.split(x, rows):
        results.append(function(part))
        yield
    return torch.cat(results)
