"""Loads a drafting model while the target already serves."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

Model = TypeVar("Model")


class Background(Generic[Model]):
    """`model` is None until it has loaded. If that fails, the target goes on without it."""

    def __init__(self, name: str, load: Callable[[], Model], wait: bool) -> None:
        """With `wait`, it loads now, and a failure is the caller's."""
        self.model: Model | None = load() if wait else None
        if not wait:
            threading.Thread(target=self._load, args=(name, load), name=name).start()

    def _load(self, name: str, load: Callable[[], Model]) -> None:
        try:
            self.model = load()
        except Exception as error:
            log.warning("no drafts from %s: %s", name, error)
