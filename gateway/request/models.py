from dataclasses import dataclass

from gateway.errors import UnknownModel


@dataclass(frozen=True)
class Models:
    """The names that a request's `model` may have."""

    base: tuple[str, ...]
    adapters: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.base + self.adapters))

    def adapter_of(self, name: str) -> str:
        """Empty for the base model, which is also the default."""
        if name and name not in self.names:
            names = ", ".join(map(repr, self.names))
            raise UnknownModel(f"model: this server has only {names}", "model")
        return "" if name in self.base else name
