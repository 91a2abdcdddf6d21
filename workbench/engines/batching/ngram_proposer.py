"""Prompt-lookup speculation: guess that a sequence goes on as it did after the same tokens before.

A guess costs a row in the forward pass. Each row is sampled as plain decoding would sample it, with the same
noise, and a guess counts only if that draw equals it. So the text is the same, greedy or not.
"""

_KEY_TOKENS = 3
_FEWEST, _MOST = 3, 11  # on a CPU, four rows cost little more than one


class NgramProposer:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # where the token after each key last stood
        self._num_indexed = _KEY_TOKENS
        self._length = _FEWEST

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        for end in range(self._num_indexed, len(token_ids)):
            self._follower[tuple(token_ids[end - _KEY_TOKENS : end])] = end
        self._num_indexed = max(self._num_indexed, len(token_ids))
        start = self._follower.get(tuple(token_ids[-_KEY_TOKENS:]))
        return [] if start is None else token_ids[start : start + max(0, min(self._length, limit))]

    def learn(self, num_drafted: int, num_accepted: int) -> None:
        self._length = min(_MOST, self._length + 4) if num_accepted == num_drafted else _FEWEST
