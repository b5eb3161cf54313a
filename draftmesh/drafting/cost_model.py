"""A running estimate of what a pass costs, by its number of rows."""

import copy
from bisect import bisect
from collections.abc import Callable
from functools import cache
from math import hypot

_LEARNING_RATE = 0.1
_FIRST_LEARNING_RATE = 0.6  # the first estimate is of a few cold passes
_MAX_ROWS = 1 << 16
_MANY_ROWS = 24  # enough for the arithmetic to be the limit


class CostModel:
    """The greater of two limits, smoothed: reading the weights, and arithmetic for each row.

    With experts, each further row has more weights read. `weights_read` gives their number for
    rows that choose at random. Rows of one text often choose alike, so their price is learnt.
    """

    def __init__(
        self, weights_ns: float, row_ns: float, weights_read: Callable[[int], float] = lambda _: 1
    ) -> None:
        self._weights_ns = self._experts_ns = weights_ns
        self._row_ns, self._rate = row_ns, _FIRST_LEARNING_RATE
        self._further = cache(lambda rows: weights_read(rows) / weights_read(1) - 1)

    @classmethod
    def measured(
        cls, pass_ns: Callable[[int], float], weights_read: Callable[[int], float]
    ) -> "CostModel":
        """`pass_ns` times a pass of that many rows."""
        return cls(pass_ns(1), pass_ns(_MANY_ROWS) / _MANY_ROWS, weights_read)

    def ns(self, rows: int) -> float:
        return hypot(self._read_ns(rows), rows * self._row_ns)

    def scaled(self, reading: float, arithmetic: float = 1) -> "CostModel":
        """For a model with these shares of this one's bytes and multiplications."""
        other = copy.copy(self)
        other._weights_ns *= reading
        other._experts_ns *= reading
        other._row_ns *= arithmetic
        return other

    def rows_within(self, ns: float) -> int:
        """The most rows that a pass of that length can have."""
        return bisect(range(1, _MAX_ROWS), ns, key=self.ns)

    def record(self, rows: int, measured_ns: int) -> None:
        """Moves each term toward the measurement, by its share in the estimate."""
        expected, read_ns = self.ns(rows), self._read_ns(rows)
        reading, first_row = (read_ns / expected) ** 2, self._weights_ns / read_ns
        error = min(2, max(0.5, measured_ns / expected))  # one stall must not count for much
        self._weights_ns *= error ** (self._rate * reading * first_row)
        self._experts_ns *= error ** (self._rate * reading * (1 - first_row))
        self._row_ns *= error ** (self._rate * (1 - reading))
        self._rate += 0.1 * (_LEARNING_RATE - self._rate)

    def _read_ns(self, rows: int) -> float:
        return self._weights_ns + self._experts_ns * self._further(rows)
