"""One error tree, and its form on the wire."""

from collections.abc import Iterable
from difflib import get_close_matches

from msgspec import Struct


class WorkbenchError(Exception):
    """Root of all Workbench errors. Its text gives the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "", *, option: str | None = None) -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.option = option

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback.
        return [f"\x1b[31mWorkbench:\x1b[0m {self}"]


class InputError(WorkbenchError, ValueError):
    """An option, a prompt or a magic line is wrong."""


class ContextLengthError(InputError):
    """A prompt leaves no room for a reply."""


class UnknownModelError(WorkbenchError, LookupError):
    """No launched model goes by that name."""


class UnavailableError(WorkbenchError):
    """The model is loading, stopped or dead."""


class QueueFullError(WorkbenchError):
    """Too many requests are waiting."""


class LaunchError(WorkbenchError):
    """A model cannot be found, planned or loaded."""


class EngineError(WorkbenchError):
    """The engine failed on a valid request."""


_KINDS: dict[str, type[WorkbenchError]] = {
    kind.__name__: kind for kind in [*WorkbenchError.__subclasses__(), ContextLengthError]
}


class Failure(Struct, frozen=True):
    """An error as data: it crosses processes, and keeps no traceback (and so no tensor) alive."""

    kind: str
    message: str
    option: str | None = None

    @classmethod
    def of(cls, error: WorkbenchError) -> "Failure":
        return cls(type(error).__name__, str(error), error.option)

    def error(self) -> WorkbenchError:
        return _KINDS.get(self.kind, WorkbenchError)(self.message, option=self.option)


def innermost(error: BaseException) -> str:
    """The error at the start of a chain, on one line: libraries bury the real cause there."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for a word that is not among the known ones."""
    names = list(known)
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if names else ""
