from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from draftmesh.errors import DraftmeshError


@dataclass(frozen=True)
class Fields:
    """Typed access to a JSON object. null counts as absent."""

    values: dict[str, Any]
    model: str
    stored_keys: Mapping[str, str] = field(default_factory=dict)  # a GGUF file's, for messages
    read: set[str] = field(default_factory=set)  # shared with all Fields that come from this one

    def invalid(self, problem: str) -> DraftmeshError:
        return DraftmeshError(
            f"{self.model} has a config that cannot be run ({problem}); "
            "correct it if it was edited, or use another model"
        )

    def unsupported(self, key: str, value: object) -> DraftmeshError:
        return DraftmeshError(
            f"{self.model} sets {self.stored_keys.get(key, key)} to {value!r:.40}, which is not "
            "supported for its architecture; use another model, or drop a key that is a leftover "
            "by setting it to null with --hf-overrides"
        )

    def require(self, **values: object) -> None:
        """For settings of which only one value is implemented."""
        for key, value in values.items():
            if (given := self.get(key, object, value)) != value:
                raise self.unsupported(key, given)

    def architecture(self) -> object:
        """`architectures` decides if it is there: a classifier has its base's `model_type`."""
        return (self.get("architectures", list) or [self.get("model_type", str)])[0]

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        self.read.add(key)
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise self.invalid(f"{key} is {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, int | float, default)
        if value is None:
            raise self.invalid(f"{key} is missing")
        if not 0 < value < float("inf"):
            raise self.invalid(f"{key} is {value!r}")
        return float(value)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer():
            raise self.invalid(f"{key} is {value!r}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def count(self, key: str, default: int = 0) -> int:
        return 0 if self.values.get(key, default) in (0, None) else self.size(key, default)

    def integers(self, key: str) -> tuple[int, ...]:
        values = self.get(key, list, [])
        if not all(isinstance(value, int) for value in values):
            raise self.invalid(f"{key} is {values!r}")
        return tuple(values)

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(Fields({key: v}, self.model).number(key) for v in self.get(key, list, []))

    def of_layer(self, key: str, number: int, default: object) -> object:
        """From a list with an entry for each layer. An MTP layer takes the last."""
        if not (values := self.get(key, list)):
            return default
        if len(values) != (layers := self.size("num_hidden_layers")):
            raise self.invalid(f"{key} has {len(values)} entries for {layers} layers")
        return values[min(number, layers - 1)]

    def within(self, key: str) -> "Fields":
        return replace(self, values=self.get(key, dict, {}))

    def with_defaults(self, /, **defaults: object) -> "Fields":
        """For the keys that config.json leaves out. A null there stays."""
        return replace(self, values=defaults | self.values)

    def overriding(self, /, **values: object) -> "Fields":
        return replace(self, values=self.values | values)
