"""What a user names as a model, as a folder on this machine."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from workbench.planning import hub
from workbench.planning.facts import model_files
from workbench.types.errors import InputError, LaunchError
from workbench.types.plan import Checkpoint
from workbench.types.records import Progress

_HUB_ID = re.compile(r"(?:https?://(?:huggingface\.co|hf\.co)/)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/tree/main)?/?")


def normalise(source: object) -> str:
    """An absolute path or a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A model's source is a Hub id or a folder, not a {type(source).__name__}.",
            "Save a model object and its tokenizer with save_pretrained(), and launch that folder.",
        )
    text = str(os.fspath(source)).strip()
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if text and path.is_dir():
        return os.path.abspath(path)  # noqa: PTH100 (a link's own name is the model's name)
    if re.search(r"\.gguf$|:I?Q\d\w*$", text, re.IGNORECASE):
        raise LaunchError("Workbench cannot run GGUF files.", "Launch the model's safetensors version.")
    if path.is_file():
        raise InputError(f"{text} is a file.", "Give the folder that holds the model's config.json.")
    if isinstance(source, str) and (match := _HUB_ID.fullmatch(text)):
        return match[1]
    raise InputError(
        f"{text!r} is neither a folder nor a Hub id.",
        "A Hub id looks like HuggingFaceTB/SmolLM2-360M-Instruct.",
    )


def fetch(source: str, on_progress: Callable[[Progress], None]) -> Checkpoint:
    folder = Path(source) if Path(source).is_absolute() else hub.download(source, on_progress)
    files = [
        folder / name for name in model_files([path.name for path in folder.iterdir() if path.is_file()])
    ]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return Checkpoint(source, str(folder), hashlib.sha256(repr(stamps).encode()).hexdigest())
