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

    def push(self, data: bytes) -> str:
        """Add bytes, and return the text that is now safe. A stop string ends it, and sets `stopped_by`."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data)
        # The stop string that ends first wins, so the result does not depend on where tokens end.
        found = [(at + len(stop), at, stop) for stop in self._stop_strings if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            self._held = ""
            return text[:start]
        safe = min((start_of_partial(text, stop) for stop in self._stop_strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self.stopped_by else held + self._utf8.decode(b"", final=True)


def start_of_partial(text: str, stop: str) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of `stop`, or else `len(text)`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
