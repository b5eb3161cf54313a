"""Loads a drafting model while the target already serves."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

Model = TypeVar("Model")
_GRACE_SECONDS = 1.5  # loading holds the GIL, so a prompt that is waiting at the start goes first


class Background(Generic[Model]):
    """If it fails to load, the target goes on without it."""

    def __init__(self, name: str, load: Callable[[], Model], wait: bool) -> None:
        """With `wait`, it loads now, and a failure is the caller's."""
        self._model: Model | None = load() if wait else None
        self._wanted = threading.Event()
        if not wait:
            threading.Thread(target=self._load, args=(name, load), name=name).start()

    def result(self) -> Model | None:
        """None until it has loaded."""
        if self._model is None:
            self._wanted.set()
        return self._model

    def _load(self, name: str, load: Callable[[], Model]) -> None:
        self._wanted.wait(_GRACE_SECONDS)
        try:
            self._model = load()
        except Exception as error:
            log.warning("no drafts from %s: %s", name, error)
