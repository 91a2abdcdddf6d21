"""N-gram speculative decoding proposes the tokens that followed the same n-gram earlier in the sequence.

A draft token costs a row in the forward pass. Each row is sampled as plain decoding would sample it, with the
same noise, and a draft token is accepted only if that sample equals it. So the text is the same, greedy or
not.
"""

_KEY_TOKENS = 3
_FEWEST, _MOST = 3, 11  # on a CPU, four rows cost little more than one


class NgramProposer:
    """An NgramProposer proposes draft tokens for one sequence."""

    def __init__(self) -> None:
        self._next_position: dict[tuple[int, ...], int] = {}  # where the token after each key last stood
        self._num_indexed = _KEY_TOKENS
        self._length = _FEWEST

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        """Return at most `limit` draft tokens."""
        for end in range(self._num_indexed, len(token_ids)):
            self._next_position[tuple(token_ids[end - _KEY_TOKENS : end])] = end
        self._num_indexed = max(self._num_indexed, len(token_ids))
        start = self._next_position.get(tuple(token_ids[-_KEY_TOKENS:]))
        return [] if start is None else token_ids[start : start + max(0, min(self._length, limit))]

    def learn(self, num_drafted: int, num_accepted: int) -> None:
        """Lengthen the next draft if this one was fully accepted. Otherwise go back to the shortest."""
        self._length = min(_MOST, self._length + 4) if num_accepted == num_drafted else _FEWEST
