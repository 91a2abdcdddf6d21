"""What a user names as a model, as files on this machine."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from workbench.planning import gguf_names, hub
from workbench.planning.facts import select_files
from workbench.types.errors import InputError
from workbench.types.plan import Checkpoint
from workbench.types.records import Progress

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:/tree/main|:([\w./-]+)|/(?:blob|resolve)/main/([^?]+\.gguf)(?:\?.*)?)?/?"
)


def normalise(source: object) -> str:
    """An absolute path or a Hub id. After a colon, a folder or an id may name one of its GGUF models."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A model's source is a Hub id, a folder or a GGUF file, not a {type(source).__name__}.",
            "Save a model object and its tokenizer with save_pretrained(), and launch that folder.",
        )
    text = str(os.fspath(source)).strip()
    expanded = os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    place, wanted = _split(expanded)
    if place and (Path(place).is_dir() or (Path(place).is_file() and gguf_names.is_gguf(place))):
        absolute = os.path.abspath(place)  # noqa: PTH100 (a link's own name is the model's name)
        return f"{absolute}:{wanted}" if wanted else absolute
    if Path(expanded).is_file():
        raise InputError(f"{text} is no .gguf file.", "Give the folder that holds the model's config.json.")
    match = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if match and not gguf_names.is_gguf(match[1]):
        return ":".join(map(unquote, filter(None, match.groups())))
    if gguf_names.is_gguf(text):
        raise InputError(f"There is no file {text}.", "For one on the Hub, write REPOSITORY:FILE.")
    raise InputError(
        f"{text!r} is neither a folder nor a Hub id.",
        "A Hub id looks like HuggingFaceTB/SmolLM2-360M-Instruct.",
    )


def default_name(source: str) -> str:
    place, wanted = _split(source)
    return gguf_names.stem(wanted or place) if gguf_names.is_gguf(source) else Path(source).name


def names_gguf(source: str) -> bool:
    return gguf_names.is_gguf(source) or _split(source)[1] is not None


def fetch(
    source: str,
    on_progress: Callable[[Progress], None],
    *,
    prefer_gguf: bool = False,
    with_code: bool = False,
) -> Checkpoint:
    place, wanted = _split(source)
    select = partial(select_files, wanted=wanted, where=place, prefer_gguf=prefer_gguf, with_code=with_code)
    if not Path(place).is_absolute():
        folder, names = hub.download(place, select, on_progress)
    elif Path(place).is_file():
        if wanted:
            raise InputError(f"{place} is one model already.", f"Leave out :{wanted}, or give the folder.")
        folder = Path(place).parent
        names = gguf_names.shards(Path(place).name, [path.name for path in folder.iterdir()])
    else:
        folder = Path(place)
        paths = (*folder.iterdir(), *folder.glob("*/*.gguf"))
        names = select([str(path.relative_to(folder)) for path in paths if path.is_file()])
    stats = [(folder / name).stat() for name in names]
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in zip(names, stats, strict=True)]
    is_gguf = any(map(gguf_names.is_gguf, names))
    path = folder / names[0] if is_gguf else folder
    return Checkpoint(source, str(path), hashlib.sha256(repr(stamps).encode()).hexdigest(), is_gguf)


def _split(source: str) -> tuple[str, str | None]:
    place, colon, wanted = source.rpartition(":")
    return (place, wanted) if colon and wanted and not Path(source).exists() else (source, None)
