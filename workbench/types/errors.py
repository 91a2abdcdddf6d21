"""One error tree, and its form on the wire."""

from collections.abc import Iterable
from difflib import get_close_matches

from msgspec import Struct


class WorkbenchError(Exception):
    """Root of all Workbench errors. Its text gives the cause, then the remedy.

    They are also in `cause` and `remedy`. `detail` is a library's innermost error, if there was one.
    """

    def __init__(self, cause: str, remedy: str = "", *, detail: str = "", option: str | None = None) -> None:
        super().__init__(_sentences(cause, remedy, detail))
        self.cause, self.remedy, self.detail, self.option = cause, remedy, detail, option
        self._log = ""  # the end of the engine's log, which a notebook folds below the error

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback.
        if not self.detail:
            return [f"\x1b[31mWorkbench:\x1b[0m {self}"]
        parts = {"Workbench:": self.cause, "Remedy:": self.remedy, "Error:": self.detail}
        return [f"\x1b[31m{label:10}\x1b[0m {text}" for label, text in parts.items() if text]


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


class TooLargeError(LaunchError):
    """A model does not fit the memory."""


class EngineError(WorkbenchError):
    """The engine failed on a valid request."""


class NumericsError(EngineError):
    """The model's output is numerically broken."""


_KINDS: dict[str, type[WorkbenchError]] = {
    kind.__name__: kind
    for parent in WorkbenchError.__subclasses__()
    for kind in (parent, *parent.__subclasses__())
}


class Failure(Struct, frozen=True):
    """An error as data: it crosses processes, and keeps no traceback (and so no tensor) alive."""

    kind: str
    cause: str
    remedy: str = ""
    detail: str = ""
    option: str | None = None
    log: str = ""

    @classmethod
    def of(cls, error: WorkbenchError) -> "Failure":
        return cls(type(error).__name__, error.cause, error.remedy, error.detail, error.option, error._log)

    @property
    def message(self) -> str:
        return _sentences(self.cause, self.remedy, self.detail)

    def error(self) -> WorkbenchError:
        kind = _KINDS.get(self.kind, WorkbenchError)
        error = kind(self.cause, self.remedy, detail=self.detail, option=self.option)
        error._log = self.log
        return error


def _sentences(cause: str, remedy: str, detail: str) -> str:
    cause = f"{cause.removesuffix('.')} ({detail})." if detail else cause
    return f"{cause} {remedy}".strip()


def innermost(error: BaseException) -> str:
    """The error at the start of a chain, on one line: libraries bury the real cause there."""
    while inner := error.__cause__ or _failed_import(error):
        error = inner
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")


def _failed_import(error: BaseException) -> BaseException | None:
    """What was being handled is seldom the cause, except while importing."""
    inner = None if error.__suppress_context__ else error.__context__
    return inner if isinstance(error, ImportError) or isinstance(inner, ImportError) else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for a word that is not among the known ones."""
    names = list(known)
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if names else ""
