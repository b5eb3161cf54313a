"""Draft heads: small decoders that draft from the target's features. A file for each kind."""

from collections.abc import Callable

from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.heads.assistant import Assistant
from draftmesh.model.heads.dflash import DFlash
from draftmesh.model.heads.eagle3 import Eagle3
from draftmesh.model.heads.head import Head
from draftmesh.model.heads.mtp import Mtp
from draftmesh.model.weights.loader import Loader

__all__ = ["HEADS", "AnyHead", "Assistant", "DFlash", "Head", "Mtp"]

AnyHead = Head | DFlash | Assistant
HEADS: dict[str, Callable[[HeadConfig, Loader, Decoder], AnyHead]] = {
    "assistant": Assistant,
    "dflash": DFlash,
    "dspark": DFlash,
    "eagle3": Eagle3,
    "mtp": Mtp,
}
