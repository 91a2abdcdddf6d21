"""A Deployment ties a model's name to its engine. Front ends work with it; users get its Model."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.engines import factory
from workbench.engines.base import MAX_CONNECTIONS, STOPPED, Service, media_refusal
from workbench.engines.daemon.client import DaemonClient
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.store import Telemetry
from workbench.render.cards import engine_facts
from workbench.types.errors import InputError, UnavailableError, passing
from workbench.types.forks import check_owner
from workbench.types.interrupts import uninterrupted
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo, EngineReport, EngineStatus, Progress, Replica, State
from workbench.types.requests import AnyRequest, EngineCommand

if TYPE_CHECKING:
    from workbench.api.adapter_deployment import AdapterDeployment

__all__ = ["MAX_CONNECTIONS", "Deployment"]

ModelStatus = Literal["loading", "ready", "failed", "stopped"]

_LOADING_S = 5  # what HTTP clients are told to wait; the SDKs try twice more
_WAIT_NOTES = {
    "idle": "loading the model…",
    "waking": "loading the model…",
    "restarting": "waiting for the model to restart…",
    "stalled": "waiting for the model, which has got no further for a while…",
    "unreachable": "waiting for the server, which does not answer…",
}


class Deployment:
    """A Deployment is one launched or attached model: its plan, its engine and its telemetry.

    The engine can be restarted or replaced, while the name and the telemetry stay.
    """

    has_own_engine = True

    def __init__(self, name: str, plan: Plan, daemon: DaemonClient | None = None) -> None:
        self.name = name
        self.plan = plan
        self.source = plan.source
        self.created = time.time()
        self.notes: list[str] = []  # for its card, before the engine's own
        self.telemetry = daemon.telemetry if daemon else Telemetry()
        self.daemon = daemon
        self._service: Service | None = daemon
        self._stopped, self._owner_pid = False, os.getpid()
        self._changing = threading.Lock()  # the start against a stop, and the paused blocks
        self.live_model = plan.live_model
        self.adapters: list[AdapterDeployment] = []  # that run on its engine
        self._paused_threads: dict[object, int] = {}  # the thread of each open `paused` block
        self.pause_checks: set[Callable[[], object]] = set()  # each ends a block whose owner has gone

    @property
    def state(self) -> State:
        """Return the engine's state. It is "ready" only if a request would be answered now."""
        if self._stopped or os.getpid() != self._owner_pid:
            return "stopped"
        if (status := self._leading_status).state != "ready":
            return status.state
        return "unreachable" if self.telemetry.outage else "stalled" if status.problem else "ready"

    @property
    def _leading_status(self) -> EngineStatus:
        """Return the engine's status. A running replica set has that of its healthiest replica."""
        own = self.telemetry.engine_status
        statuses = [replica.engine_status for replica in self.replicas]
        # Replicas are stopped a moment before an unused set is called idle.
        if own.state != "ready" or not statuses or any(its.state == "stopped" for its in statuses):
            return own
        return min(statuses, key=lambda its: (its.state != "ready", its.state == "failed", bool(its.problem)))

    @property
    def shown_state(self) -> str:
        """Return the state that cards and panels show, which may also be "paused"."""
        return "paused" if self.state == "ready" and self.telemetry.engine_status.is_paused else self.state

    @property
    def status(self) -> ModelStatus:
        """Return the state reduced to the four values of `Model.status`."""
        if (state := self.state) in ("stalled", "unreachable"):
            return "failed"
        return "ready" if state in ("idle", "waking") else "loading" if state == "restarting" else state

    @property
    def takes_requests(self) -> bool:
        return self.state not in ("loading", "failed", "stopped")

    @property
    def info(self) -> EngineInfo | None:
        info = self.telemetry.engine_status.info
        if info and self.live_model and self.live_model.info:  # which follows the object
            return replace(self.live_model.info, tokens_per_s=info.tokens_per_s)
        return info

    @property
    def problem(self) -> str | None:
        failure = self._leading_status.problem
        return None if self._stopped else self.telemetry.outage or (failure.message if failure else None)

    @property
    def pid(self) -> int | None:
        return None if self._stopped else self.telemetry.engine_status.pid

    @property
    def replicas(self) -> list[Replica]:
        return [replica for _, replica in sorted(self.telemetry.replicas.items())]

    @property
    def pids(self) -> list[int]:
        """Return the process ids of all the model's engines on this machine."""
        own = [replica.engine_status.pid for replica in self.replicas if not self._stopped]
        return list(filter(None, [self.pid, *own]))

    @property
    def is_unclaimed(self) -> bool:
        """Return whether this is a kept model that this kernel has neither launched nor used so far."""
        return self.daemon is not None and not self.daemon.is_held

    @property
    def is_used_elsewhere(self) -> bool:
        """Return whether this is a kept model that another kernel holds."""
        return self.daemon is not None and self.daemon.is_held_elsewhere and self.state != "failed"

    @property
    def place(self) -> str:
        """Describe where the model runs, for cards and lists."""
        if self.plan.remote:
            return f"at {self.plan.remote.address.url}"
        where = f"in {'a server' if self.plan.python else 'a worker'}, process {self.pid}" if self.pid else ""
        if count := len(self.plan.replicas):
            num_ready = sum(replica.engine_status.state == "ready" for replica in self.replicas)
            where = f"in {count} replica{'s' if count > 1 else ''}"
            if self.plan.options.ray:
                where += f" on Ray at {self.plan.options.ray}"
            if self.state == "ready" and num_ready < count:
                where += f", {num_ready} of them ready"
        parts = (
            "in this process" if self.plan.in_kernel and self.pid else where,
            "on the object's own weights" if self.live_model else "",
            "unloaded until the next request" if self.state == "idle" else "",
            "kept" if self.daemon else "",
            "used by another kernel" if self.is_used_elsewhere else "",
        )
        return ", ".join(filter(None, parts))

    @property
    def can_chat(self) -> bool:
        return self.info is not None and "chat" in self.info.capabilities

    @property
    def takes_media(self) -> bool:
        return self.info is not None and "media" in self.info.capabilities

    @property
    def generates(self) -> bool:
        return self.info is None or self.info.task == "generate"

    def check_takes_media(self) -> None:
        if self.info and not self.takes_media:
            raise media_refusal(self.info)

    @property
    def has_steps(self) -> bool:
        """Return whether the engine reports its forward passes and can be paused. Servers cannot."""
        return self.info is None or "steps" in self.info.capabilities

    def check_owner(self) -> None:
        """Raise InputError in a forked child, which lacks the threads that serve this model."""
        check_owner(self._owner_pid, self.name)

    def cancel(self, request_id: str) -> None:
        self.check_owner()
        if self._service:
            self._service.cancel(request_id)

    @property
    def in_paused_block(self) -> bool:
        return bool(self._paused_threads) and self.takes_requests

    @property
    def wait_note(self) -> str:
        """Say what holds up all requests, or return "" if nothing does."""
        if (state := self.shown_state) == "paused":
            return "waiting for paused() to end…" if self._paused_threads else "paused from a dashboard…"
        return _WAIT_NOTES.get(state, "")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Implement `Model.paused`. Blocks may be nested, and open on several threads."""
        if self.live_model is None:
            raise InputError(
                f"{self.name} was not launched from a model object, so paused() has no weights to hand over.",
                "To free its memory, stop it.",
            )
        if self.state != "loading":
            self.check_takes_requests()
        end = partial(self._end_pause, block := object())
        try:
            self._paused_threads[block] = threading.get_ident()
            self._take_weights()
            yield
            uninterrupted(end)
        except BaseException:  # also if that was interrupted
            uninterrupted(end)
            raise

    @contextmanager
    def unpaused(self) -> Iterator[None]:
        """Lift this thread's `paused` blocks for a while, as a trainer does to generate within its step."""
        own = {
            block: thread
            for block, thread in self._paused_threads.copy().items()
            if thread == threading.get_ident()
        }
        try:
            for block in own:
                uninterrupted(partial(self._end_pause, block))
            yield
        finally:
            if own:
                self._paused_threads.update(own)
                self._take_weights()

    def _take_weights(self) -> None:
        while self.state not in ("failed", "stopped"):
            # A loading engine would miss the command, and `is_released` may be its predecessor's.
            if self.status != "loading" and uninterrupted(self._ask_for_weights):
                break
            time.sleep(0.01)

    def _ask_for_weights(self) -> bool:
        assert self._service
        assert self.live_model
        with self._changing:
            self._service.send_command(EngineCommand.ENTER_PAUSED)
        return self.live_model.is_released.wait(0.05)

    def _end_pause(self, block: object) -> None:
        with self._changing:
            self._paused_threads.pop(block, None)
            if self._service and self.live_model and not self._paused_threads:
                self.live_model.is_released.clear()  # the next block must wait for the engine anew
                self._service.send_command(EngineCommand.EXIT_PAUSED)

    def check_can_wait(self) -> None:
        """Raise InputError if this thread is in a `paused` block, where waiting would deadlock."""
        self.check_owner()
        for check in self.pause_checks.copy():
            check()
        if threading.get_ident() in self._paused_threads.copy().values() and self.takes_requests:
            raise InputError(
                f"{self.name} answers only after this paused() block, so a wait in it would never end.",
                "Ask after the block, or call the object's own generate().",
            )

    def send_command(self, command: EngineCommand) -> None:
        self.check_owner()
        if self.in_paused_block:
            if self._service and command is EngineCommand.RESUME:  # it then counts from the block's end
                self._service.send_command(command)
            raise UnavailableError(
                f"{self.name} is paused for the notebook's own use.", "Its paused() block must end first."
            )
        if command in (EngineCommand.PAUSE, EngineCommand.STEP, EngineCommand.RESUME) and not self.has_steps:
            raise InputError(f"{self.name} runs in a server, which cannot be paused.")
        if self._service is None or self.state not in ("ready", "stalled"):
            raise UnavailableError(
                f"{self.name} is {self.state}.", f"Only a ready model can {command.value}."
            )
        self._service.send_command(command)

    def start(self) -> None:
        """Start the engine, which loads in the background."""
        plan = self.plan
        if plan.remote:
            self.telemetry.log(f"Attaching {plan.remote.model} at {plan.remote.address.url}")
        else:
            self.telemetry.log(f"Launching {plan.checkpoint.path} on {plan.engine}")
        with self._changing:
            if self._stopped:
                return
            if plan.options.keep:
                self._service = self.daemon = DaemonClient.start(plan, self.telemetry)
            else:
                self._service = factory.supervise(plan, self.telemetry)

    def log_ready(self) -> None:
        if info := self.telemetry.engine_status.info:
            facts = map(": ".join, engine_facts(info).items())
            uninterrupted(partial(self.telemetry.log, "\n  ".join(["Ready", *facts, *info.notes])))

    def await_ready(self, on_progress: Callable[[Progress], None]) -> None:
        """Wait while the model loads. If that fails, close the engine and raise its error."""
        while self.status == "loading":
            on_progress(self.telemetry.progress or Progress("Starting"))
            time.sleep(0.02)
        if not self.takes_requests:
            status = self.telemetry.engine_status
            uninterrupted(partial(self._close_failed, status))
            raise (status.problem or STOPPED).error()

    def stop(self) -> None:
        self.check_owner()
        uninterrupted(self._stop)

    def _stop(self) -> None:
        with self._changing:
            self._stopped = True
        for adapter in list(self.adapters):
            adapter._stop()
        if self._service:
            self._service.close()
        if self.live_model:
            self.live_model.end()

    def _close_failed(self, status: EngineStatus) -> None:
        if self._service:  # a daemon need not stay for a model that has failed
            self._service.close()
            self.telemetry.apply(EngineReport(engine_status=status))

    def chat(
        self, prompt: object, options: Mapping[str, object], *, origin: str, system: object = None
    ) -> EventStream:
        return self.submit(prepare_chat(prompt, options, origin=origin, system=system).request)

    def complete(self, prompt: object, options: Mapping[str, object], *, origin: str) -> EventStream:
        return self.submit(prepare_completion(prompt, options, origin=origin).request)

    def submit(self, request: AnyRequest) -> EventStream:
        self.check_takes_requests()
        assert self._service
        return self._service.submit(request)

    def check_takes_requests(self) -> None:
        self.check_owner()
        if self._service and self.takes_requests:
            return
        if problem := self.problem:
            raise UnavailableError(f"{self.name} has failed.", problem)
        if self.state == "stopped":
            raise UnavailableError(f"{self.name} is stopped.", "Launch it again to use it.")
        raise passing(UnavailableError(f"{self.name} is loading.", "Wait until it is ready."), _LOADING_S)
