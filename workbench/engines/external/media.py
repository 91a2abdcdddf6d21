"""Encode images and videos as the content parts of an OpenAI chat message."""

import base64
from typing import Any

from workbench.engines.media import images, videos
from workbench.types.media import MAX_FRAMES, Media


def part_of(piece: str | Media) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    mime, files = _image(piece) if piece.kind == "image" else _video(piece)
    url = f"data:{mime};base64," + ",".join(base64.b64encode(file).decode() for file in files)
    return {"type": f"{piece.kind}_url", f"{piece.kind}_url": {"url": url}}


def _image(item: Media) -> tuple[str, list[bytes]]:
    mime, file = images.portable_file(item.files[0], item.label)
    return mime, [file]


def _video(item: Media) -> tuple[str, list[bytes]]:
    if item.mime.startswith("video/"):
        return item.mime, list(item.files)
    return "video/jpeg", [images.encode(frame, "JPEG") for frame in videos.sample(item, MAX_FRAMES).frames]
