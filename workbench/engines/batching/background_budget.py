"""Limit the size of steps that do background work, so that a new request does not wait long."""

from math import inf

_LEAST_S = 0.05
_SHORTEST_STEPS = 4  # a step of one token still reads every weight: much shorter ones would waste the machine
_LEAST_TOKENS = 16


class BackgroundBudget:
    """A BackgroundBudget adapts `num_tokens`, the token budget of such steps, to their measured duration."""

    def __init__(self, max_step_tokens: int) -> None:
        self._most = max_step_tokens
        self._shortest_s = inf
        self.num_tokens = min(self._most, 4 * _LEAST_TOKENS)

    def learn(self, num_tokens: int, seconds: float) -> None:
        """Move the budget toward the target duration, given the size and duration of a finished step."""
        self._shortest_s = min(self._shortest_s, seconds)
        target_s = max(_LEAST_S, _SHORTEST_STEPS * self._shortest_s)
        if seconds > target_s or num_tokens >= self.num_tokens:  # a short, half-empty step shows nothing
            fitting = num_tokens * target_s / max(seconds, target_s / 4)
            self.num_tokens = min(self._most, max(_LEAST_TOKENS, round((self.num_tokens + fitting) / 2)))
