"""From a picture's file to the RGB pixels that a viewer would show."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from workbench.types.errors import InputError, WorkbenchError, innermost
from workbench.types.media import MAX_ASPECT, MAX_PIXELS

# Some of Pillow's other readers start programs, or are little tried against hostile files.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_SENT_BYTES = 8_000_000
_MIME_TYPES = {"MPO": "image/jpeg"}  # a phone's JPEG, with a preview or a depth map behind it


def open_picture(file: bytes, label: str) -> Image.Image | None:
    """Reads only the header. None if it is in no format of ours."""
    with decoding(label):
        try:
            picture = Image.open(io.BytesIO(file), formats=_FORMATS)
        except UnidentifiedImageError:
            return None
        except Image.DecompressionBombError:
            raise _too_large(label, "far more", MAX_PIXELS) from None
    check_size(picture.size, label)
    return picture


def open_still(file: bytes, label: str) -> Image.Image:
    if (picture := open_picture(file, label)) is None:
        raise InputError(
            f"{label} is no picture in a known format, or its header is damaged.",
            f"Convert it to one of: {', '.join(_FORMATS)}.",
        )
    if is_animated(picture, label):
        raise InputError(f"{label} has several frames.", "Give it as a video, or give one of its frames.")
    return picture


def is_animated(picture: Image.Image, label: str) -> bool:
    with decoding(label):
        return picture.format != "MPO" and getattr(picture, "is_animated", False)


def decode(file: bytes, label: str) -> Image.Image:
    return to_rgb(open_still(file, label), label)


def mime_of(picture: Image.Image) -> str:
    return _MIME_TYPES.get(str(picture.format), f"image/{picture.format}".lower())


def check_size(size: tuple[int, int], label: str, limit: int = MAX_PIXELS) -> None:
    if size[0] * size[1] > limit:
        raise _too_large(label, f"{size[0]:,} by {size[1]:,}", limit)
    if not min(size):
        raise InputError(f"{label} has no pixels.")
    if max(size) > MAX_ASPECT * min(size):
        raise InputError(
            f"{label} is {size[0]:,} by {size[1]:,}, and a side may be at most {MAX_ASPECT} times the other.",
            "Cut it into pieces.",
        )


def _is_plain(picture: Image.Image) -> bool:
    """Whether any program would read the same pixels from it as we do."""
    is_upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    is_common = picture.format in ("JPEG", "PNG") and picture.mode == "RGB"
    return is_common and is_upright and not picture.has_transparency_data


def to_rgb(picture: Image.Image, label: str) -> Image.Image:
    """Upright, and on white where it is transparent."""
    with decoding(label):
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith(("I", "F")):  # `convert` would clip all but the darkest to white
            values = picture.convert("F")
            top = 65535 if ";16" in picture.mode else cast(float, values.getextrema()[1])
            white = next((white for white in (1, 255) if top <= white), 65535)
            picture = values.point(lambda value: value * (255 / white) + 0.5).convert("L")
        elif picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
            with suppress(ImageCms.PyCMSError):  # a viewer would do without a damaged profile too
                screen = ImageCms.createProfile("sRGB")
                picture = (
                    ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
                    or picture
                )
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB")
    picture.info.clear()  # or a profile of the old colours would be saved with it
    return picture


def encode(picture: Image.Image, kind: str = "PNG") -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, compress_level=1, quality=92)
    return file.getvalue()


def for_others(file: bytes, label: str) -> tuple[str, bytes]:
    """A type and a file. Programs differ in what they make of rotation, transparency and rarer formats, so it
    has none of those. It stays lossless unless it was not, or would be too large for a request."""
    upright, given = decode(file, label), open_still(file, label)
    if not _is_plain(given):
        file = encode(upright, "JPEG" if mime_of(given) == "image/jpeg" else "PNG")
    if len(file) > _MAX_SENT_BYTES:
        file = encode(upright, "JPEG")
    return mime_of(open_still(file, label)), file


@contextmanager
def decoding(label: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # decoders raise all kinds
        raise InputError(
            f"{label} is damaged or cut short.", "Check that a viewer opens it.", detail=innermost(error)
        ) from None


def _too_large(label: str, size: str, limit: int) -> InputError:
    return InputError(f"{label} has {size} pixels, and the limit is {limit:,}.", "Scale it down.")
