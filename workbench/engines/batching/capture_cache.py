"""Keep what was captured of recent prompts, so that a capture too can skip a cached prefix.

Cached KV gives no hidden states. They are kept here for each block, under the block's hash.
"""

from collections import OrderedDict

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.sequence import Sequence
from workbench.types.events import Captured
from workbench.types.internals import STREAM_KINDS, split_point

_MAX_BYTES = 2**25


class CaptureCache:
    """A CaptureCache holds only values that are known, and drops the least recently used."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._blocks: OrderedDict[tuple[bytes, str], Captured] = OrderedDict()
        self._num_bytes = 0

    def recall(self, sequence: Sequence) -> None:
        """Move a new sequence's capture past the leading blocks whose values are all here."""
        if not (sequence.capture and _can_share(sequence)):
            return
        capture, size = sequence.capture, self._block_tokens
        for index in range((sequence.num_tokens - 1) // size):
            keys = [(sequence.block_hash(index, size), point) for point in capture.asked.points]
            if not all(key in self._blocks for key in keys):
                break
            for key in keys:
                self._blocks.move_to_end(key)
                capture.recalled.append(self._blocks[key])
            capture.next_position += size

    def remember(self, chunk: Chunk) -> None:
        """Keep the prompt's whole blocks among what a chunk has captured."""
        sequence, size = chunk.sequence, self._block_tokens
        if chunk.start >= sequence.num_prompt_tokens or not _can_share(sequence):
            return
        for event in chunk.captured:
            num_rows, width = event.shape
            end = min(event.start + num_rows, sequence.num_prompt_tokens)
            for index in range(-(-event.start // size), end // size):
                at = 4 * width * (index * size - event.start)
                values = event.values[at : at + 4 * width * size]
                self._add(
                    sequence.block_hash(index, size),
                    Captured(event.point, index * size, (size, width), values),
                )

    def _add(self, digest: bytes, block: Captured) -> None:
        if (digest, block.point) not in self._blocks:
            self._blocks[digest, block.point] = block
            self._num_bytes += len(block.values)
        while self._num_bytes > _MAX_BYTES:
            self._num_bytes -= len(self._blocks.popitem(last=False)[1].values)


def _can_share(sequence: Sequence) -> bool:
    """Return whether it captures hidden states alone, from its first token on."""
    if not (sequence.reuse_prefix and (capture := sequence.capture)) or capture.start:
        return False
    return all(split_point(point)[0] in STREAM_KINDS for point in capture.asked.points)
