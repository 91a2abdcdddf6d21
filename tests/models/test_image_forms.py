"""Every form of an image is read, a torch tensor among them."""

import io

import numpy as np
import torch

from tests.support.drawing import file_of, url_of
from tests.support.media import IMAGE, PIXELS, PNG, seen


def test_every_form_of_an_image_gives_its_pixels(tmp_path):
    (path := tmp_path / "a phöto.png").write_bytes(PNG)
    forms = [
        *(IMAGE, path, str(path), PNG, io.BytesIO(PNG), url_of(PNG), {"bytes": PNG, "path": None}),
        *(PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.astype(np.uint16) * 257),
        torch.tensor(PIXELS).permute(2, 0, 1) / 255,
        *(file_of(IMAGE, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")),
        url_of(PNG).rstrip("=").replace("+", "-").replace("A", "A\n"),
    ]
    for form in forms:
        assert (seen(form) == PIXELS).all(), type(form)
