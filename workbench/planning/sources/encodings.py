"""Hide from the engines the byte-order mark with which Windows editors start a file.

transformers would refuse such a file, skip it, or put the mark into every prompt. So the engines get a folder
of links, with plain copies of such files, and the user's own stay as they are.
"""

import codecs
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from msgspec.structs import replace

from workbench.engines.identity import is_part_of_a_model
from workbench.types.plan import Checkpoint

_TEXT = (".json", ".txt", ".jinja")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def files_with_a_bom(checkpoint: Checkpoint) -> list[Path]:
    files = (file for file in map(Path, checkpoint.files) if file.parent == Path(checkpoint.path))
    return [file for file in files if file.suffix in _TEXT and is_part_of_a_model(file) and _has_bom(file)]


def in_utf8(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint, with its path pointing to such a folder if any file has a byte-order mark."""
    if not (marked := files_with_a_bom(checkpoint)):
        return checkpoint
    key = hashlib.sha256(os.fsencode(checkpoint.path + repr(sorted(checkpoint.stamps.items())))).hexdigest()[
        :24
    ]
    view = platformdirs.user_cache_path("jupyter-llm-workbench") / "utf-8" / key
    view.mkdir(parents=True, exist_ok=True)
    # Entry by entry: a cleaner may have removed some, and another launch may be reading the rest.
    with TemporaryDirectory(dir=view.parent) as scratch:
        for entry in Path(checkpoint.path).iterdir():
            draft = Path(scratch, entry.name)
            if entry in marked:
                draft.write_bytes(_as_utf8(entry))
            else:
                draft.symlink_to(entry)
            draft.replace(view / entry.name)
    return replace(checkpoint, path=str(view))


def _has_bom(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:  # the engine names a file that it cannot read
        return opened.read(3).startswith(_BOMS)
    return False


def _as_utf8(file: Path) -> bytes:
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError:
        return content  # a fault that the engine will name
