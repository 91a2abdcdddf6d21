"""A managed server is one that we start, under a reaper that ends it with the kernel."""

import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from workbench.engines.child import REAPER_GRACE_S, Child, entrypoint_command
from workbench.engines.diagnosis import diagnose
from workbench.engines.external.arguments import engine_arguments
from workbench.engines.external.discovery import beside, discover, get
from workbench.engines.external.model_defaults import adjustments, request_defaults, with_stop_tokens
from workbench.engines.external.parser_flags import takes_tools
from workbench.engines.external.server_engine import ServerEngine, ServerLaunch
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import LaunchError, UnavailableError, WorkbenchError
from workbench.types.plan import Address, Plan, RemoteModel
from workbench.types.records import EngineInfo, Progress

_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_COLOR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class ManagedServer:
    """A ManagedServer runs a ServerEngine's command, and reads the loading progress from its log."""

    def __init__(self, server_engine: ServerEngine, plan: Plan, telemetry: Telemetry) -> None:
        assert plan.python
        self._server_engine, self._plan, self._telemetry = server_engine, plan, telemetry
        self._stopping = threading.Lock()
        arguments = engine_arguments(plan.options.engine_arg)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._launch = launch = ServerLaunch(
            python=plan.python,
            path=plan.checkpoint.path,
            name=str(plan.options.name),
            port=port,
            api_key=f"wb-{secrets.token_urlsafe(32)}",
            folder=tempfile.mkdtemp(prefix="workbench-"),
            options=plan.options.given | ({"adapter": plan.adapter.path} if plan.adapter else {}),
            _plan=plan,
        )
        socket_file = server_engine._socket_name and str(Path(launch.folder, server_engine._socket_name))
        self._address = Address(f"http://127.0.0.1:{port}/v1", launch.api_key, socket_file)
        try:
            command = [*server_engine.command(launch), *arguments]
            # Its environment's tools, such as ninja, must be found as if that were activated.
            search_path = {"PATH": os.pathsep.join([str(Path(plan.python).parent), *os.get_exec_path()])}
            environment = os.environ | search_path | _QUIET | server_engine.environment(launch)
        except BaseException:
            shutil.rmtree(launch.folder)
            raise
        self._log(" ".join(command))
        telemetry.advance(Progress(f"Starting {plan.engine}"))
        self._child = Child(entrypoint_command("reaper", launch.folder, *command), environment, self._log)
        self.pid = self._child.pid

    def start(self) -> tuple[RemoteModel, EngineInfo]:
        while not self._is_healthy():
            if self._child.wait(0.3) is not None:
                raise self._explain_end(LaunchError, " while starting")
        plan = self._plan
        name = self._launch.name if plan.adapter else None  # the server lists the base model too
        is_planned = bool(plan.devices)
        is_ours = bool(plan.devices or plan.uses_ray_executor)
        remote, defaults = discover(self._address, name, first=True), request_defaults(plan)
        if is_ours:
            remote = with_stop_tokens(remote, plan)
        info = EngineInfo(
            engine=plan.engine,
            # A GGUF model's vision encoder is a second file, of which we know nothing.
            capabilities=frozenset({"media"} if plan.has_vision or not is_ours else ()),
            device=", ".join(device.id for device in plan.devices) or None,
            node=plan.node,
            dtype=plan.dtype if is_planned else None,
            quantization=plan.quantization,
            defaults=defaults,
            adjustments=adjustments(plan, remote),
            notes=plan.notes,
            unsupported=frozenset({"tools"} if is_ours and not takes_tools(plan) else ()),
        )
        return remote, info

    def check(self) -> None:
        if self._child.wait(0) is not None:
            raise self._explain_end(UnavailableError)

    def stop(self) -> None:
        with self._stopping:
            self._child.send(signal.SIGTERM)
            self._child.wait(REAPER_GRACE_S + 2)
            self._child.finish()
            shutil.rmtree(self._launch.folder, ignore_errors=True)  # in case the reaper was killed

    def _explain_end(self, kind: type[WorkbenchError], when: str = "") -> WorkbenchError:
        event = f"{self._plan.engine} {self._child.finish()}{when}"
        return diagnose(kind, event, list(map(self._clean, self._child.last_lines())), self._plan.engine)

    def _clean(self, line: str) -> str:
        return _COLOR.sub("", line).replace(self._launch.api_key, "[key]")

    def _is_healthy(self) -> bool:
        with suppress(UnavailableError):
            return get(self._address, beside(self._address, "health")).is_success
        return False

    def _log(self, line: str) -> None:
        self._telemetry.log(line := self._clean(line))
        for pattern, stage in self._server_engine.stages.items():
            if re.search(pattern, line):
                done, total = bar.groups() if (bar := re.search(r"\| (\d+)/(\d+) \[", line)) else (0, 0)
                self._telemetry.advance(Progress(stage, int(done), int(total) or None))
