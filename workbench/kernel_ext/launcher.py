"""The control panel's form becomes a magic line, a plan and a launch. The last two run on threads."""

import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.api.commands.launch import launch_with_progress
from workbench.api.commands.plan import plan
from workbench.api.model import Model
from workbench.kernel_ext import variables
from workbench.kernel_ext.commands import LAUNCH_FLAGS
from workbench.kernel_ext.flags import Words, in_flag_terms, parse
from workbench.kernel_ext.look_ups import look_up
from workbench.render.progress import amount_done
from workbench.types.errors import InputError, WorkbenchError, innermost
from workbench.types.records import Progress


@dataclass(frozen=True)
class Form:
    """A Form holds the control panel's launch fields, as typed."""

    source: str = ""
    engine: str = ""
    quantize: str = ""
    context: str = ""
    flags: str = ""

    @property
    def line(self) -> str:
        """Return the `%llm launch` line that does the same as this form."""
        return f"%llm launch {variables.escape(self._words)}" if self.source.strip() else ""

    def arguments(self) -> tuple[str, dict[str, Any]]:
        """Return the source and the options, parsed back from the line so that the two cannot differ."""
        sources, options = parse(Words(self._words), LAUNCH_FLAGS)
        if len(sources) != 1:
            raise InputError("More flags takes only flags, such as --keep.", "%llm help launch lists them.")
        return sources[0], look_up(LAUNCH_FLAGS, options, {})

    @property
    def _words(self) -> str:
        values = {name: getattr(self, name).strip() for name in ("engine", "quantize", "context")}
        flags = (f"--{name} {shlex.quote(value)}" for name, value in values.items() if value)
        return " ".join(filter(None, (shlex.quote(self.source.strip()), *flags, self.flags.strip())))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(in_flag_terms(error, LAUNCH_FLAGS))
    return str(error) if isinstance(error, WorkbenchError) else f"That failed ({innermost(error)})."


class FormPlanner:
    """A FormPlanner plans the latest form in the background, one plan at a time."""

    def __init__(self) -> None:
        self.result: dict[str, Any] = {"html": "", "error": "", "fits": False}
        self._planned: object = None
        self._thread: threading.Thread | None = None

    def follow(self, form: Form, circumstances: object) -> bool:
        """Plan again if the form or the circumstances have changed. Return whether `result` is current."""
        wanted = (form, circumstances)
        if wanted != self._planned and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(
                target=self._plan, args=(form, wanted), name="workbench-plan", daemon=True
            )
            self._thread.start()
        return wanted == self._planned

    def _plan(self, form: Form, wanted: object) -> None:
        result = {"html": "", "error": "", "fits": False}
        try:
            if form.line:
                source, options = form.arguments()
                found = plan(source, **options)
                result |= {"html": found._repr_mimebundle_()["text/html"], "fits": found.engine is not None}
        except Exception as error:
            result["error"] = _explain(error)
        self.result, self._planned = result, wanted


class Launch:
    """A Launch runs `workbench.launch` on a thread, and serves as its own ProgressDisplay."""

    def __init__(
        self, source: str, options: Mapping[str, object], on_ready: Callable[[Model], object]
    ) -> None:
        self.error, self.is_over = "", False
        self._name, self._progress, self._is_cancelled = source, Progress("Waiting for another launch"), False
        threading.Thread(
            target=self._run, args=(source, options, on_ready), name="workbench-launch", daemon=True
        ).start()

    def view(self) -> dict[str, Any]:
        progress = self._progress
        stage = "Cancelling" if self._is_cancelled else progress.stage
        return {
            "label": f"{self._name}: {stage}… {amount_done(progress)}".strip(),
            "share": round(progress.done / progress.total, 3) if progress.total else None,
        }

    def cancel(self) -> None:
        self._is_cancelled = True

    def show_notes(self, notes: Sequence[str]) -> None:
        pass  # the plan shows them

    def show(self, progress: Progress) -> None:
        if self._is_cancelled:
            raise KeyboardInterrupt
        self._progress = progress

    def close(self) -> None:
        pass

    def _run(self, source: str, options: Mapping[str, object], on_ready: Callable[[Model], object]) -> None:
        def make_display(name: str) -> Launch:
            self._name = name
            return self

        try:
            on_ready(launch_with_progress(source, options, make_display))
        except KeyboardInterrupt:
            pass
        except Exception as error:
            self.error = _explain(error)
        self.is_over = True
