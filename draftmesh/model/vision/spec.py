"""An image encoder as plain data. Needs no torch.

An image is cut into patches. They pass through `embedding`, get their positions, and pass through
the layers. `projector` then turns each square of `merge` by `merge` patches into one token.
"""

from dataclasses import dataclass
from typing import Literal

from draftmesh.model.encoder_spec import EncoderLayerSpec
from draftmesh.model.spec import LayerNormSpec, LinearSpec, MlpSpec, NormSpec
from draftmesh.v1.common_pb2 import ImageInput, Tile


@dataclass(frozen=True)
class StoredMatrix:
    """A linear layer whose tensor has another shape, such as a convolution's."""

    name: str  # the tensor's whole name
    shape: tuple[int, ...]
    bias: str = ""
    transposed: bool = False


@dataclass(frozen=True)
class Merge:
    """Puts a token's patches side by side or, with a weight, adds them up."""

    weight: float | None = None


@dataclass(frozen=True)
class Standardize:
    """`(x - bias) * scale`, by those tensors' names."""

    bias: str
    scale: str
    size: int


@dataclass(frozen=True)
class UnweightedNorm:
    """An RMS norm."""

    size: int
    eps: float


Step = (
    LayerNormSpec
    | NormSpec
    | UnweightedNorm
    | LinearSpec
    | StoredMatrix
    | MlpSpec
    | Merge
    | Standardize
)


@dataclass(frozen=True)
class PositionsSpec:
    """Learnt embeddings: a square grid that is stretched over the image, or a table an axis."""

    name: str
    shape: tuple[int, ...]
    axes_dimension: int | None = None  # of the two tables: that of columns, then that of rows


@dataclass(frozen=True)
class AxialRope:
    """Half of a head's pairs turn with a patch's row, and half with its column."""

    theta: float
    columns_first: bool = False


# The text model's layers in which an image's tokens attend to the image's later tokens too.
Bidirectional = Literal["none", "windowed", "all"]


@dataclass(frozen=True)
class PixelsSpec:
    """A patch's inputs are `(value * scale - mean) / std`, by channel."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool = False
    frames: int = 1  # an encoder that also takes video sees an image this many times


@dataclass(frozen=True)
class VisionSpec:
    input: ImageInput
    patch: int  # a patch's side, in pixels
    merge: int
    pixels: PixelsSpec
    embedding: tuple[Step, ...]
    positions: PositionsSpec
    layers_name: str
    layers: tuple[EncoderLayerSpec, ...]
    projector: tuple[Step, ...]
    rope: AxialRope | None = None
    # DeepStack: projectors of earlier layers, by number. The text model adds their results to the
    # outputs of its first layers.
    deepstack: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    bidirectional: Bidirectional = "none"
    stand_in_token: int = 0  # what the text model looks up for an image's tokens

    @property
    def weights(self) -> int:
        """Those of the layers, which are nearly all."""
        return sum(layer.weights for layer in self.layers)

    @property
    def max_tile_tokens(self) -> int:
        return (self.input.side**2 or self.input.max_pixels) // self.input.token_side**2

    @property
    def indivisible_tokens(self) -> int:
        """The most tokens that the text model must compute in one pass."""
        return 1 if self.bidirectional == "none" else self.max_tile_tokens

    def takes(self, tile: Tile) -> bool:
        tokens = tile.rows * tile.columns
        fits = tile.rows > 0 and 0 < tokens <= self.max_tile_tokens
        return fits and len(tile.pixels) == 3 * tokens * self.input.token_side**2
