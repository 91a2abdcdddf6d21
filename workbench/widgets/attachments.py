"""Hold the chat panel's images and videos, and receive their uploads from the page."""

import base64
from dataclasses import dataclass, field
from html import escape
from pathlib import PurePath
from typing import Any
from uuid import uuid4

from workbench.api.inputs import media
from workbench.types.errors import InputError
from workbench.types.media import MAX_BYTES, MAX_MEDIA, Media
from workbench.types.units import format_bytes

_THUMBNAIL_PIXELS = 240


@dataclass(frozen=True)
class Attachment:
    """An Attachment is an image or a video in the chat, with its name and its thumbnail."""

    item: Media
    name: str
    thumbnail: str | None
    id: str = field(default_factory=lambda: uuid4().hex[:8])

    @classmethod
    def of(cls, item: Media) -> "Attachment":
        is_file = "." in item.label and "[" not in item.label
        name = PurePath(item.label).name if is_file else item.kind
        return cls(item, name, media.thumbnail(item, _THUMBNAIL_PIXELS))

    @property
    def part(self) -> dict[str, Any]:
        """Return this attachment as a content part of a message."""
        return {"type": (key := f"{self.item.kind}_url"), key: {"url": media.data_url(self.item)}}

    @property
    def view(self) -> dict[str, Any]:
        return {"id": self.id, "name": self.name, "kind": self.item.kind, "thumbnail": self.thumbnail}

    @property
    def html(self) -> str:
        if self.thumbnail is None:
            return f'<span class="wb-label">▶ {escape(self.name)}</span> '
        return f'<img src="{self.thumbnail}" alt="{escape(self.name)}" style="max-height:96px"> '


class PendingAttachments:
    """PendingAttachments holds the media for the next message.

    A file arrives in pieces, since Jupyter limits the size of a message.
    """

    def __init__(self, items: list[Media]) -> None:
        self.items = list(map(Attachment.of, items))
        self._upload, self._file = "", bytearray()

    def receive(self, upload: str, name: str, size: int, offset: int, piece: str) -> None:
        """Append a base64 piece to an upload, and attach the file once all `size` bytes are in."""
        if len(self.items) >= MAX_MEDIA:
            raise InputError(f"A conversation may have {MAX_MEDIA} images and videos.")
        if size > (limit := max(MAX_BYTES.values())):
            raise InputError(f"{name} has more than {format_bytes(limit)}.", "Scale it down, or cut it.")
        if not offset:
            self._upload, self._file = upload, bytearray()
        if (upload, offset) != (self._upload, len(self._file)):
            raise InputError(f"A part of {name} was lost on its way.", "Attach it again.")
        self._file += base64.b64decode(piece)
        if len(self._file) >= size:
            file, self._file = bytes(self._file), bytearray()
            self.items.append(Attachment.of(media.from_file(file, media.kind_of(file, name), name)))

    def remove(self, attachment_id: str) -> None:
        self.items = [other for other in self.items if other.id != attachment_id]
