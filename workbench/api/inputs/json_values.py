"""Serialize users' schemas and settings as JSON, within limits of depth and size."""

import json

from workbench.types.errors import InputError

MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_CHARS = 2**18


def is_deeper(value: object, limit: int) -> bool:
    """Return whether containers are nested more than `limit` deep. It is safe on cyclic values."""
    level = [value]
    for _ in range(limit + 1):
        if not (level := [item for item in level if isinstance(item, dict | list | tuple)]):
            return False
        level = list(
            {id(i): i for item in level for i in (item.values() if isinstance(item, dict) else item)}.values()
        )
    return True


def object_text(value: object, option: str) -> str:
    """Return a dict as JSON text, or raise an InputError that names `option`."""
    if not isinstance(value, dict):
        raise InputError(f"{option} must be a JSON object, not {type(value).__name__}.", option=option)
    if is_deeper(value, MAX_SCHEMA_DEPTH):
        raise InputError(f"{option} is nested more than {MAX_SCHEMA_DEPTH} deep.", "Use $ref.", option=option)
    try:
        (text := json.dumps(value, ensure_ascii=False, allow_nan=False)).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"{option} is no valid JSON ({error}).", option=option) from None
    if len(text) > MAX_SCHEMA_CHARS:
        raise InputError(
            f"{option} has {len(text)} characters; the most is {MAX_SCHEMA_CHARS}.", option=option
        )
    return text
