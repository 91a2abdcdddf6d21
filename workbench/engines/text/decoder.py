"""Decode a reply's bytes incrementally, into text that is safe to send."""

import codecs


class ReplyDecoder:
    """A ReplyDecoder holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, stop_strings: list[str], *, drop_leading_space: bool = False) -> None:
        self.stopped_by: str | None = None
        self._stop_strings = stop_strings
        self._drop_space = drop_leading_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._hidden: set[int] = set()  # the positions in the held text that spell control tokens

    def push(self, data: bytes) -> str:
        """Add bytes, and return the text that is now safe. A stop string ends it, and sets `stopped_by`."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data)
        # The stop string that ends first wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at, stop) for stop in self._stop_strings if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            return self._release(text[:start], start)
        safe = min((start_of_partial(text, stop) for stop in self._stop_strings), default=len(text))
        return self._release(text, safe)

    def push_control(self, spelling: str) -> str:
        """Add a control token. It counts for a stop string that spells it, and is never returned."""
        if not any(spelling in stop for stop in self._stop_strings):
            return ""
        self._hidden.update(range(len(self._held), len(self._held) + len(spelling)))
        return self.push(spelling.encode())

    def flush(self) -> str:
        held = self._release(self._held, len(self._held))
        return "" if self.stopped_by else held + self._utf8.decode(b"", final=True)

    def _release(self, text: str, count: int) -> str:
        """Return the text's first `count` characters without the hidden ones, and hold the rest."""
        released, self._held = text[:count], text[count:]
        if self._hidden:
            released = "".join(character for at, character in enumerate(released) if at not in self._hidden)
            self._hidden = {at - count for at in self._hidden if at >= count}
        return released


def start_of_partial(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`, or else `len(text)`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
