"""A running estimate of what a pass costs, by its number of rows."""

_KNEE = 4  # how sharply the cost turns from one limit to the other
_LEARNING_RATE = 0.1


class CostModel:
    """The greater of two limits, smoothed: reading the weights, and arithmetic for each row."""

    def __init__(self, weights_ns: float, row_ns: float) -> None:
        self._weights_ns = weights_ns
        self._row_ns = row_ns

    def ns(self, rows: int) -> float:
        return float((self._weights_ns**_KNEE + (rows * self._row_ns) ** _KNEE) ** (1 / _KNEE))

    def record(self, rows: int, measured_ns: int) -> None:
        """Moves each limit toward the measurement, by its share in the estimate."""
        expected = self.ns(rows)
        share = (self._weights_ns / expected) ** _KNEE
        error = min(2, max(0.5, measured_ns / expected))  # one stall must not count for much
        self._weights_ns *= error ** (_LEARNING_RATE * share)
        self._row_ns *= error ** (_LEARNING_RATE * (1 - share))
