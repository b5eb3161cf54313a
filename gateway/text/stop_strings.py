from collections.abc import Sequence
from functools import partial


def partial_match(text: str, marker: str, earliest: int = 0) -> int:
    """Where the longest end of `text` that could grow into `marker` starts; `len(text)` if none."""
    start = max(earliest, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)


class StopStrings:
    """Cuts a text before its first stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.found = ""  # the stop string that ended the text
        self._keep_stop = keep_stop
        self._stops = stops
        self._held = ""
        self._starts = [0] * len(stops)  # in the held text; a match never starts earlier again

    @property
    def stopped(self) -> bool:
        return bool(self.found)

    def add(self, piece: str, may_stop: bool) -> str:
        """Only a stop string that ends within `piece` counts."""
        if not self._stops:
            return piece
        text, seen = self._held + piece, len(self._held)
        found = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops]
        if may_stop and (first := min((each for each in found if each[0] >= 0), default=None)):
            (start, self.found), self._held = first, ""
            return text[:start] + self.found * self._keep_stop
        starts = [*map(partial(partial_match, text), self._stops, self._starts)]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def finish(self) -> str:
        """Gives up what was held back. No stop string spans this point."""
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held
