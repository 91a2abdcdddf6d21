"""Find a cause and a remedy for an exception or a log, using the table in known_failures.toml."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import msgspec

from workbench.types.errors import WorkbenchError, innermost

SEE_THE_LOG = "%llm logs has the details."
_ERROR = re.compile(r"\b(?:\w+(?:Error|Exception)|(?<!\w )error|Fatal Python error): .+")
_NOISE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x1f\x7f-\x9f]|^\d\d:\d\d:\d\d ")
_NO_CAUSE = re.compile(r"WARNING|Warning|\bINFO\b")
_MAX_DETAIL_CHARS = 300


class Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """This is one entry of known_failures.toml, whose header describes the fields."""

    pattern: str
    example: str
    cause: str
    remedy: str
    fatal: bool = False
    out_of_memory: bool = False


@cache
def known_failures() -> list[Known]:
    table = files("workbench.engines").joinpath("known_failures.toml").read_text("utf-8")
    return msgspec.convert(tomllib.loads(table)["failure"], list[Known])


def recognize(line: str) -> Known | None:
    """Return the first known failure whose pattern matches the line."""
    return next((known for known in known_failures() if re.search(known.pattern, line, re.IGNORECASE)), None)


def diagnose(
    kind: type[WorkbenchError],
    event: str,
    evidence: Exception | Sequence[str],
    engine: str,
    remedy: str = SEE_THE_LOG,
) -> WorkbenchError:
    """Build an error of class `kind` from `evidence`, which is an exception or the lines of a log.

    `event` says what happened. `remedy` is used unless the cause is a known one.
    """
    if isinstance(evidence, Exception):
        detail = innermost(evidence)
        candidates = [(detail, detail), *((line, detail) for line in _texts(evidence))]
    else:
        lines = [_NOISE.sub("", line).strip() for line in evidence if not _NO_CAUSE.search(line)]
        # The first error is the cause: later ones come from processes that gave up because of it.
        errors = [error[0] for error in map(_ERROR.search, lines) if error]
        detail = errors[0] if errors else ""
        candidates = [(line, line) for line in (*errors, *lines)]
    for line, quote in candidates:
        if known := recognize(line):
            event = f"{event}: {known.cause}"
            remedy = known.remedy.replace("{engine}", engine)
            detail = quote
            break
    detail = _NOISE.sub("", detail).rstrip(". ")
    if len(detail) > _MAX_DETAIL_CHARS:
        detail = detail[:_MAX_DETAIL_CHARS] + "…"
    return kind(f"{event}.", remedy, detail=detail)


def is_fatal(error: Exception) -> bool:
    """Return whether the error leaves the process unusable, so that it must be restarted."""
    return any(known.fatal for known in map(recognize, _texts(error)) if known)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a device's memory ran out. Only CUDA has an exception class for that."""
    return any(known.out_of_memory for known in map(recognize, _texts(error)) if known)


def _texts(error: BaseException) -> list[str]:
    """Return the message lines of an exception chain, innermost first."""
    inner = _texts(error.__cause__) if error.__cause__ else []
    return [*inner, *f"{type(error).__name__}: {error}".splitlines()]
