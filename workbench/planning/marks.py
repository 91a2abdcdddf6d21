"""Windows editors start a file with a byte-order mark.

transformers then refuses the file, passes it over, or puts the mark into every prompt. So the engines get a
folder of links, with plain copies of such files, and the user's own stay as they are.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from msgspec.structs import replace

from workbench.types.plan import Checkpoint

_TEXT = (".json", ".txt", ".jinja")


def without_marks(checkpoint: Checkpoint) -> Checkpoint:
    files = [Path(file) for file in checkpoint.files]
    folder = files[0].parent
    marked = {file for file in files if file.parent == folder and _encoding(file) != "utf-8"}
    if not marked:
        return checkpoint
    key = hashlib.sha256(os.fsencode(f"{folder}{checkpoint.fingerprint}")).hexdigest()[:24]
    view = platformdirs.user_cache_path("jupyter-llm-workbench") / "unmarked" / key
    view.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=view.parent) as scratch:
        (draft := Path(scratch, key)).mkdir()
        for entry in folder.iterdir():
            if entry in marked:
                (draft / entry.name).write_bytes(_as_utf8(entry))
            else:
                (draft / entry.name).symlink_to(entry)
        with suppress(OSError):  # an earlier launch has made the same, and may be running on it
            draft.rename(view)
    return replace(checkpoint, path=str(view))


def _encoding(file: Path) -> str:
    if file.suffix not in _TEXT:
        return "utf-8"
    with file.open("rb") as opened:
        return json.detect_encoding(opened.read(4))


def _as_utf8(file: Path) -> bytes:
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content  # a note beside the model, or else a fault that the engine will name
