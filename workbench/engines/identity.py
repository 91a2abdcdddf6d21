"""Identify a model by the content of its files, wherever they lie and whenever they were written.

Each file gets a stamp at launch. That is its SHA-256 where this costs little: for a small file, and for one
that the Hub's cache names by its hash. A large local file is stamped by its path, size and times instead. It
is hashed only when its content must be known, and the hash is remembered under that stamp.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import platformdirs

from workbench.types.plan import Checkpoint

SMALL_FILE_BYTES = 4_000_000
_BY_CONTENT, _BY_STAT = "sha256:", "stat:"
_SHA256 = re.compile("[0-9a-f]{64}")
# The libraries read these. A trainer's results and the user's own notes often lie beside them.
_PART_OF_A_MODEL = re.compile(
    r"(?:adapter_|generation_|(?:video_)?(?:pre)?processor_|sentence_[\w-]+_|(?:hf_)?quant[a-z]*_)?config"
    r"|config_sentence_transformers|modules|params|tekken|.*\.index|chat_template"
    r"|tokenizer(?:_config|\.[\d.]+)?|special_tokens_map|added_tokens|(?:\w+[_-])?vocab|merges"
)


def is_part_of_a_model(file: Path) -> bool:
    """Return whether a file affects the model, unlike a trainer's logs and results."""
    if file.suffix not in (".json", ".txt", ".jinja") or file.parent.name == "additional_chat_templates":
        return True
    return bool(_PART_OF_A_MODEL.fullmatch(file.stem))


def stamps_of(files: Mapping[str, Path]) -> dict[str, str]:
    """Stamp a model's files, which are given by their names in its repository."""
    return {name: _stamp(path) for name, path in files.items() if is_part_of_a_model(Path(name))}


def stamp_of_hash(sha256: str) -> str:
    return _BY_CONTENT + sha256


def content_stamps(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the hash that each file had at launch, which may mean reading all the weights.

    A file that has changed before it was hashed keeps its stamp, which no other file will ever have.
    """
    folder = Path(checkpoint.folder)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(
            _by_content, [folder / name for name in checkpoint.stamps], checkpoint.stamps.values()
        )
        return dict(zip(checkpoint.stamps, found, strict=True))


def identity(checkpoint: Checkpoint) -> str:
    """Return a hash that two checkpoints share only if they hold the same model."""
    stamps = sorted(content_stamps(checkpoint).items())
    parts = [stamp for _, stamp in stamps] if checkpoint.is_gguf else stamps  # such a file may have any name
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def is_same(launched: Checkpoint, now: Checkpoint) -> bool:
    """Return whether `now` is known to hold what `launched` held."""
    return launched.stamps.keys() == now.stamps.keys() and all(
        _matches(launched.stamps[name], Path(now.folder, name), stamp) for name, stamp in now.stamps.items()
    )


def changed_file(checkpoint: Checkpoint) -> Path | None:
    """Return a file that has changed, gone or come since the checkpoint was stamped, if there is one."""
    folder = Path(checkpoint.folder)
    for name, stamp in checkpoint.stamps.items():
        with suppress(OSError):
            if _matches(stamp, folder / name, _stamp(folder / name)):
                continue
        return folder / name
    if checkpoint.is_gguf or not checkpoint.stamps:
        return None
    is_adapter = any(name.startswith("adapter_model.") for name in checkpoint.stamps)
    weights = "adapter_model.safetensors" if is_adapter else "model.safetensors"
    for file in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
        is_read = file.name == weights or (file.suffix in (".json", ".jinja") and is_part_of_a_model(file))
        if is_read and file.is_file() and str(file.relative_to(folder)) not in checkpoint.stamps:
            return file
    return None


def _matches(then: str, path: Path, now: str) -> bool:
    if then == now:
        return True
    known = _remembered(then)
    return known is not None and known == _by_content(path, now)


def _stamp(path: Path) -> str:
    if path.stat().st_size <= SMALL_FILE_BYTES:
        return _hash(path)
    blob = path.parent / path.readlink() if path.is_symlink() else path
    # The cache links to a blob once that is whole. If the blob is newer, somebody wrote through the link.
    is_as_downloaded = path.stat().st_ctime_ns <= path.lstat().st_ctime_ns
    if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name) and is_as_downloaded:
        return stamp_of_hash(blob.name)
    return _stat_stamp(path)


def _stat_stamp(path: Path) -> str:
    stat = path.stat()  # a copy may keep the size and the mtime, but nothing can set the ctime
    facts = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _BY_STAT + hashlib.sha256(repr(facts).encode()).hexdigest()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return stamp_of_hash(hashlib.file_digest(file, "sha256").hexdigest())


def _by_content(path: Path, stamp: str) -> str:
    """Return the hash of the file that had this stamp, or the stamp itself if that file is gone."""
    if known := _remembered(stamp):
        return known
    with suppress(OSError):
        if _stat_stamp(path) == stamp:
            found = _hash(path)
            if _stat_stamp(path) == stamp:
                _remember(stamp, found)
                return found
    return stamp


def _note_for(stamp: str) -> Path:
    return platformdirs.user_cache_path("jupyter-llm-workbench") / "hashes-1" / stamp.removeprefix(_BY_STAT)


def _remembered(stamp: str) -> str | None:
    if not stamp.startswith(_BY_STAT):
        return stamp
    with suppress(OSError):
        if _SHA256.fullmatch(text := _note_for(stamp).read_text(errors="replace")):
            return stamp_of_hash(text)
    return None


def _remember(stamp: str, found: str) -> None:
    with suppress(OSError):  # it is then hashed again
        _note_for(stamp).parent.mkdir(parents=True, exist_ok=True)
        _note_for(stamp).write_text(found.removeprefix(_BY_CONTENT))
