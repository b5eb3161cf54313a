"""What a proposer has saved and cost, in time."""

# Credit, in steps' time: at first, at most, and for a probe.
# A good proposer loses about every second round, and a debt would leave it out for many steps.
_OPENING, _CEILING, _PROBE = 8, 20, 0.5
_PROBING_SHARE = 0.01  # of all time: the most that a proposer that never pays can waste
PRIOR_SAVING = 0.3  # a proposer's `saving` until it is known
_LEARNING_RATE = 0.01


class Account:
    """The time that a proposer has saved, less what it has cost.

    A proposer in debt is not asked until its share of the passing time has paid for a probe.
    """

    def __init__(self, step_ns: float) -> None:
        self.resumes_ns = 0.0
        self.saving = PRIOR_SAVING  # the share of a token's time that it has lately saved
        self._credit_ns = _OPENING * step_ns

    def record_saving(self, saved_tokens: float, tokens: int) -> None:
        """Of a step that gave `tokens`, and saved the time of `saved_tokens` net."""
        self.saving += _LEARNING_RATE * (saved_tokens - tokens * self.saving)

    def book(self, net_ns: float, step_ns: float, now_ns: float) -> None:
        net_ns = max(net_ns, -2 * step_ns)  # one stall must not count for much
        self._credit_ns = min(_CEILING * step_ns, self._credit_ns + net_ns)
        if self._credit_ns < 0:
            self.resumes_ns = now_ns + (_PROBE * step_ns - self._credit_ns) / _PROBING_SHARE
            self._credit_ns, self.saving = _PROBE * step_ns, PRIOR_SAVING / 2
