"""A bare %llm opens this control panel. It is a front end to the magics, and shows their lines."""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, ClassVar

from workbench.api import running
from workbench.api.commands.launch import engine_names
from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.kernel_ext import variables
from workbench.kernel_ext.launcher import Form, FormPlanner, Launch
from workbench.kernel_ext.picker import Picker
from workbench.render.cards import card
from workbench.render.page import Bundle
from workbench.server import serving
from workbench.server.endpoint import Endpoint
from workbench.types.checking import changed
from workbench.types.errors import InputError, UnknownModelError
from workbench.types.plan import Plan
from workbench.types.requests import EngineCommand
from workbench.widgets import assets
from workbench.widgets.panel import Panel
from workbench.widgets.updates import PanelState

_SCAN_INTERVAL_S = 3
_LOG_LINES = 200
_LOG_LINE_CHARS = 400
_STOP_ENDPOINT = "%llm stop --endpoint"


class ControlPanel(Panel):
    """The ControlPanel plans, launches, restarts, stops and serves models. `control_panel` returns one."""

    _esm = assets.script("control.js")
    _css = assets.styles("control.css")
    _switched_off: ClassVar[Endpoint | None] = None  # by any control panel, since a cell is run again

    def __init__(self) -> None:
        self._form, self._planner = Form(), FormPlanner()
        self._launch: Launch | None = None
        self._logged: Deployment | None = None
        self._script: list[str] = []  # magic lines that repeat what was done in the panel
        self._engines = engine_names()
        self._picker = Picker()
        self._stopped: Plan | None = None  # of the model that was last stopped here, for Undo
        self._models: list[Model] = []
        self._scanned_at = float("-inf")
        super().__init__()

    def close(self) -> None:
        self._picker.close()
        super().close()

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
                self._stop(running.get(name))
            case {"do": "undo"} if self._stopped:
                self._undo_stop(self._stopped)
            case {"do": "restart", "model": str(name)}:
                self._restart(running.get(name))
            case {"do": "logs", "model": name}:
                self._logged = running.get(name)._deployment if name else None
            case {"do": "serve", "on": bool(is_on)}:
                self._switch_endpoint(is_on=is_on)
            case _:
                super()._handle(command)

    def _start(self, source: str, options: dict[str, Any], on_ready: Callable[[Model], object]) -> None:
        if self._launch and not self._launch.is_over:
            raise InputError("A launch is under way.", "Wait for it, or cancel it.")
        self._launch = Launch(source, options, on_ready)

    def _switch_endpoint(self, *, is_on: bool) -> None:
        """Start or stop the endpoint. One that the switch has stopped comes back with all its settings."""
        endpoint, switched_off = serving.current(), ControlPanel._switched_off
        if endpoint and not is_on:
            endpoint.stop()
            ControlPanel._switched_off = endpoint
            self._script.append(_STOP_ENDPOINT)
        elif is_on and not endpoint:
            if switched_off and serving.resume(switched_off):
                self._take_back(_STOP_ENDPOINT)
            else:
                serving.serve()
                self._script.append("%llm serve")
            ControlPanel._switched_off = None

    def _stop(self, model: Model) -> None:
        plan = model._deployment.plan
        model.stop()
        self._stopped = None if plan.remote or plan.live_model else plan  # those have no source to launch
        self._script.append(_stop_line(model.name))

    def _undo_stop(self, plan: Plan) -> None:
        line = _stop_line(str(plan.options.name))
        self._start(plan.checkpoint.source, changed(plan.options), lambda _: self._take_back(line))

    def _take_back(self, line: str) -> None:
        """Remove the last such line from the script, since what it did has been undone."""
        if positions := [index for index, other in enumerate(self._script) if other == line]:
            del self._script[positions[-1]]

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
            self._models, self._scanned_at = running.models(), time.monotonic()
            self._picker.follow(
                {model._deployment.source for model in self._models if model.status == "ready"}
            )
        own = running.deployments()
        unclaimed = [
            m._deployment for m in self._models if m._deployment.is_unclaimed and m.status != "stopped"
        ]
        deployments = sorted([*own, *unclaimed], key=lambda deployment: deployment.name)
        launch, endpoint = self._launch, serving.current()
        is_launching = launch is not None and not launch.is_over
        stopped = self._stopped and self._stopped.options.name
        is_current = is_launching or self._planner.follow(self._form, [(d, d.status) for d in deployments])
        return {
            "status": "",
            "form": asdict(self._form),
            "line": self._form.line,
            "sources": self._picker.entries,
            "isListing": self._picker.is_planning,
            "stopped": None if is_launching or any(d.name == stopped for d in deployments) else stopped,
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
            "url": endpoint and endpoint.url,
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
        return card("Workbench", "saved", {}, notes, "\n".join(self._script))


def _stop_line(name: str) -> str:
    return f"%llm stop {variables.escape(shlex.quote(name))}"


def control_panel() -> ControlPanel:
    """Open a panel to plan, launch, restart, stop and serve models, as a bare `%llm` does.

    Returns:
        The panel. Make it a cell's last expression, or pass it to `display`.

    Raises:
        WorkbenchError: This is not a notebook.
    """
    return ControlPanel()
