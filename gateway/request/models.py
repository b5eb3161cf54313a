from collections.abc import Mapping
from dataclasses import dataclass, field

from draftmesh.v1.common_pb2 import ImageInput
from gateway.errors import UnknownModel, no_verifier


@dataclass(frozen=True)
class Models:
    """The names that a request's `model` may have: what a preparer is told of the model table."""

    base: tuple[str, ...]  # of all models, with their aliases. The first is the default.
    adapters: tuple[str, ...]
    owners: Mapping[str, str] = field(default_factory=dict)  # of each alias and adapter
    contexts: Mapping[str, int] = field(default_factory=dict)  # of models with a ready verifier
    image_inputs: Mapping[str, ImageInput] = field(default_factory=dict)  # of those that see

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.base + self.adapters))

    def model_of(self, name: str) -> str:
        """The model that answers for a name, an alias or an adapter."""
        if name and name not in self.names:
            names = ", ".join(map(repr, self.names))
            raise UnknownModel(f"model: this server has only {names}", "model")
        return self.owners.get(name, name or self.base[0])

    def adapter_of(self, name: str) -> str:
        """Empty for a base model."""
        self.model_of(name)
        return "" if name in self.base else name

    def max_model_len(self, name: str) -> int:
        if (length := self.contexts.get(self.model_of(name))) is None:
            raise no_verifier()
        return length
