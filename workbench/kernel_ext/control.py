"""A bare %llm opens this control panel. It is a front end to the magics, and shows their lines."""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from workbench.api import running
from workbench.api.commands.cache import SUGGESTED, downloaded_models
from workbench.api.commands.launch import engine_names
from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.kernel_ext import variables
from workbench.kernel_ext.launcher import Form, FormPlanner, Launch
from workbench.render.cards import card
from workbench.render.page import Bundle
from workbench.server import endpoint
from workbench.types.checking import changed
from workbench.types.errors import InputError, UnknownModelError
from workbench.types.requests import EngineCommand
from workbench.widgets import assets
from workbench.widgets.panel import Panel
from workbench.widgets.updates import PanelState

_SCAN_INTERVAL_S = 3
_LOG_LINES = 200
_LOG_LINE_CHARS = 400


class ControlPanel(Panel):
    """The ControlPanel plans, launches, restarts, stops and serves models. `control_panel` returns one."""

    _esm = assets.script("control.js")
    _css = assets.styles("control.css")

    def __init__(self) -> None:
        self._form, self._planner = Form(), FormPlanner()
        self._launch: Launch | None = None
        self._logged: Deployment | None = None
        self._script: list[str] = []  # magic lines that repeat what was done in the panel
        self._engines = engine_names()
        self._sources: list[dict[str, Any]] = []
        self._models: list[Model] = []
        self._scanned_at = float("-inf")
        super().__init__()

    def _handle(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "fill", "fields": dict(fields)}:
                self._form = replace(self._form, **{name: str(value) for name, value in fields.items()})
                self._launch = None if self._launch and self._launch.is_over else self._launch
            case {"do": "launch"}:
                line = self._form.line
                self._start(*self._form.arguments(), on_ready=lambda _: self._script.append(line))
            case {"do": "cancel"} if self._launch:
                self._launch.cancel()
            case {"do": "stop", "model": str(name)}:
                running.get(name).stop()
                self._script.append(f"%llm stop {variables.escape(shlex.quote(name))}")
            case {"do": "restart", "model": str(name)}:
                self._restart(running.get(name))
            case {"do": "logs", "model": name}:
                self._logged = running.get(name)._deployment if name else None
            case {"do": "serve", "on": True}:
                endpoint.serve()
                self._script.append("%llm serve")
            case {"do": "serve", "on": False} if serving := endpoint.current():
                serving.stop()
                self._script.append("%llm stop --endpoint")
            case _:
                super()._handle(command)

    def _start(self, source: str, options: dict[str, Any], on_ready: Callable[[Model], object]) -> None:
        if self._launch and not self._launch.is_over:
            raise InputError("A launch is under way.", "Wait for it, or cancel it.")
        self._launch = Launch(source, options, on_ready)

    def _restart(self, model: Model) -> None:
        """Restart a model.

        Launching it again replaces it if it has failed or its files have changed. If the launch returns the
        same model, its engine is restarted.
        """
        deployment = model._deployment

        def restart_if_same(launched: Model) -> None:
            if launched is model:
                deployment.send_command(EngineCommand.RESTART)

        if deployment.live_model:
            deployment.send_command(EngineCommand.RESTART)
        elif not (plan := deployment.plan).remote:
            self._start(plan.checkpoint.source, changed(plan.options), restart_if_same)

    def _build(self) -> PanelState:
        if time.monotonic() - self._scanned_at > _SCAN_INTERVAL_S:  # both read the disk
            downloaded, self._scanned_at = downloaded_models(), time.monotonic()
            self._sources = [
                {"id": name, "cached": name in downloaded}
                for name in dict.fromkeys([*downloaded, *SUGGESTED])
            ]
            self._models = running.models()
        own = running.deployments()
        unclaimed = [
            m._deployment for m in self._models if m._deployment.is_unclaimed and m.status != "stopped"
        ]
        deployments = sorted([*own, *unclaimed], key=lambda deployment: deployment.name)
        launch, serving = self._launch, endpoint.current()
        is_launching = launch is not None and not launch.is_over
        is_current = is_launching or self._planner.follow(self._form, [(d, d.status) for d in deployments])
        return {
            "status": "",
            "form": asdict(self._form),
            "line": self._form.line,
            "sources": self._sources,
            "engines": self._engines,
            "plan": self._planner.result,
            "planning": not is_current,
            "launch": launch.view() if launch and is_launching else None,
            "launchError": launch.error if launch else "",
            "running": [
                {
                    "name": d.name,
                    "state": d.shown_state,
                    "about": d.problem
                    or " · ".join(filter(None, (d.info.engine if d.info else "", d.place))),
                    "attached": d.plan.remote is not None,
                    "canRestart": (d.state == "ready" or (d.state == "failed" and not d.live_model))
                    and not is_launching,
                }
                for d in deployments
            ],
            "logs": self._logs(),
            "url": serving and serving.url,
            "script": list(self._script),
        }

    def _logs(self) -> dict[str, str] | None:
        if self._logged is None:
            return None
        with suppress(UnknownModelError):  # it may have been launched again
            self._logged = running.find_exactly(self._logged.name)
        lines = self._logged.telemetry.last_lines(_LOG_LINES)
        shown = (line[:_LOG_LINE_CHARS] + "…" if len(line) > _LOG_LINE_CHARS else line for line in lines)
        return {"name": self._logged.name, "text": "\n".join(shown)}

    def _static(self) -> Bundle:
        notes = ["These lines do what was done in the panel."] if self._script else []
        return card("Workbench", "saved", {}, notes, "\n".join(self._script), self._static_class)


def control_panel() -> ControlPanel:
    """Open a panel to plan, launch, restart, stop and serve models, as a bare `%llm` does.

    Returns:
        The panel. Make it a cell's last expression, or pass it to `display`.

    Raises:
        WorkbenchError: This is not a notebook.
    """
    return ControlPanel()
