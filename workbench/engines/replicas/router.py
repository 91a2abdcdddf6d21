"""Route a request to the replica that has its prefix cached, unless that one is overloaded."""

from collections import OrderedDict
from itertools import count, takewhile

from workbench.types.requests import AnyRequest

_PIECE_CHARS = 64  # about a block of the KV cache
_CHARS_PER_TOKEN = 4
_MAX_PIECES = 2048


class Router:
    """A Router remembers which prefixes it sent where. That takes no tokenizer, and so suits every engine."""

    def __init__(self, num_replicas: int, max_batch: int) -> None:
        self._max_batch = max_batch  # of each
        self._seen = [OrderedDict[int, None]() for _ in range(num_replicas)]  # least recently used first
        self._room = [_MAX_PIECES] * num_replicas
        self._chosen_at, self._clock = [0] * num_replicas, count(1)

    def reset(self, replica: int, kv_tokens: int | None) -> None:
        """Record that a replica has started, with an empty cache of `kv_tokens`."""
        self._seen[replica].clear()
        self._room[replica] = (kv_tokens or 2**17) * _CHARS_PER_TOKEN // _PIECE_CHARS

    def choose(self, request: AnyRequest, loads: dict[int, int]) -> int:
        """Return the replica for a request. `loads` maps each eligible replica to its open requests."""
        pieces, least = _pieces(request), min(loads.values())

        def rank(replica: int) -> tuple[int, int, int]:
            load = loads[replica]
            is_overloaded = load > 2 * least + 2 or least < self._max_batch <= load
            known = 0 if is_overloaded else len(list(takewhile(self._seen[replica].__contains__, pieces)))
            return -known, load, self._chosen_at[replica]

        chosen = min(loads, key=rank)
        self._chosen_at[chosen], seen = next(self._clock), self._seen[chosen]
        for piece in reversed(pieces):  # as in the cache, a tail goes before the prefix that it needs
            seen[piece] = None
            seen.move_to_end(piece)
        while len(seen) > self._room[chosen]:
            seen.popitem(last=False)
        return chosen


def _pieces(request: AnyRequest) -> list[int]:
    """Return a chained hash for each successively longer prefix of the prompt."""
    prompt = request.cacheable_prompt if request.reuse_prefix else ""
    if isinstance(prompt, str):
        text = prompt
    else:
        token_ids = prompt[: _MAX_PIECES * _PIECE_CHARS // _CHARS_PER_TOKEN]
        text = "".join(f"{token_id & 0xFFFF:04x}" for token_id in token_ids)
    hashes = [hash(request.cache_salt or 0)]
    for end in range(_PIECE_CHARS, min(len(text), _MAX_PIECES * _PIECE_CHARS) + 1, _PIECE_CHARS):
        hashes.append(hash((hashes[-1], text[end - _PIECE_CHARS : end])))
    return hashes[1:]
