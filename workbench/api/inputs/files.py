"""Use the files that a user names, and turn OS errors into Workbench's own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from workbench.types.errors import InputError, LaunchError, innermost


@contextmanager
def users_file(given: object) -> Iterator[Path]:
    """Yield the path with `~` expanded, and turn an OSError in the block into an InputError."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A file's path is needed, not a {type(given).__name__}.")
    try:
        yield Path(given).expanduser()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{given} cannot be used ({innermost(error)}).", "Check its path and its permissions."
        ) from None


def write_whole(path: Path, text: str) -> None:
    """Replace a file atomically, so that a full disk does not destroy the old one."""
    target = path.resolve()
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        draft.touch(mode=target.stat().st_mode & 0o777 if target.exists() else 0o666)
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn an OSError in the block into a LaunchError."""
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"A file cannot be used ({innermost(error)}).", "Check its path and its permissions."
        ) from None
