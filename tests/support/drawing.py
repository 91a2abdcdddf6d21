"""These helpers draw the tests' images and videos."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw


def shape(kind, colour, size=320):
    image = Image.new("RGB", (size, size), "white")
    draw, low, high = ImageDraw.Draw(image), size // 5, size - size // 5
    if kind == "triangle":
        draw.polygon([(low, high), (high, high), (size // 2, low)], fill=colour)
    else:
        (draw.ellipse if kind == "circle" else draw.rectangle)((low, low, high, high), fill=colour)
    return image


def noise(seed, size=(64, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize(size)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(file, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(file).decode()}"


def part_of(image):
    return {"type": "image_url", "image_url": {"url": url_of(file_of(image))}}


def film(frames, container="mp4", codec="libx264", rate=10, rotation=0):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, options={"g": "12"})
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            output.mux(stream.encode(frame))
    return file.getvalue()
