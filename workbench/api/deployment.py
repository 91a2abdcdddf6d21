"""A name, and the engine that serves it. Faces work with this; users get its Model."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from workbench.api.requests import chat_question, completion_question
from workbench.engines import registry
from workbench.engines.base import STOPPED, Service, cannot_see
from workbench.engines.stream import EventStream
from workbench.engines.telemetry import Telemetry
from workbench.engines.worker.kept import KeptModel
from workbench.render.cards import engine_facts
from workbench.types.errors import InputError, UnavailableError
from workbench.types.plan import Plan, Remote
from workbench.types.records import EngineInfo, EngineReport, Progress, Replica, State
from workbench.types.requests import AnyRequest, Order

Status = Literal["loading", "ready", "failed", "stopped"]


class Deployment:
    """The engine can be replaced; the name and the telemetry stay."""

    def __init__(self, name: str, plan: Plan | Remote, kept: KeptModel | None = None) -> None:
        self.name = name
        self.plan = plan
        self.source = plan.source if isinstance(plan, Plan) else plan.model
        self.created = time.time()
        self.telemetry = kept.telemetry if kept else Telemetry()
        self._service: Service | None = kept
        self._stopped = False
        self.loan = plan.loan if isinstance(plan, Plan) else None
        self._lent_to: list[int] = []  # the thread of each open `lent` block
        self._lending = threading.Lock()

    @property
    def state(self) -> State:
        state = "stopped" if self._stopped else self.telemetry.condition.state
        return "unreachable" if state == "ready" and self.telemetry.outage else state

    @property
    def shown_state(self) -> str:
        return "paused" if self.state == "ready" and self.telemetry.condition.is_paused else self.state

    @property
    def status(self) -> Status:
        if (state := self.state) == "unreachable":
            return "failed"
        return "ready" if state in ("idle", "waking") else "loading" if state == "restarting" else state

    @property
    def takes_requests(self) -> bool:
        return self.state not in ("loading", "failed", "stopped")

    @property
    def info(self) -> EngineInfo | None:
        return self.telemetry.condition.info

    @property
    def problem(self) -> str | None:
        failure = self.telemetry.condition.problem
        return None if self._stopped else failure.message if failure else self.telemetry.outage

    @property
    def pid(self) -> int | None:
        return None if self._stopped else self.telemetry.condition.pid

    @property
    def replicas(self) -> list[Replica]:
        return [replica for _, replica in sorted(self.telemetry.replicas.items())]

    @property
    def pids(self) -> list[int]:
        """Of all its engines on this machine."""
        own = [replica.condition.pid for replica in self.replicas if not self._stopped]
        return list(filter(None, [self.pid, *own]))

    @property
    def kept(self) -> KeptModel | None:
        return self._service if isinstance(self._service, KeptModel) else None

    @property
    def is_guest(self) -> bool:
        """Kept by an earlier kernel or by another, and not used by this one so far."""
        return self.kept is not None and not self.kept.is_held

    @property
    def is_used_elsewhere(self) -> bool:
        return self.kept is not None and self.kept.is_held_elsewhere and self.status != "failed"

    @property
    def place(self) -> str:
        if isinstance(self.plan, Remote):
            return f"at {self.plan.address.url}"
        where = f"in {'a server' if self.plan.python else 'a worker'}, process {self.pid}" if self.pid else ""
        if count := len(self.plan.replicas):
            num_ready = sum(replica.condition.state == "ready" for replica in self.replicas)
            where = f"in {count} replica{'s' * (count > 1)}" + f" on Ray at {self.plan.options.ray}" * bool(
                self.plan.options.ray
            )
            where += f", {num_ready} of them ready" * (self.state == "ready" and num_ready < count)
        parts = (
            "in this process" if self.plan.in_kernel and self.pid else where,
            "on the object's own weights" if self.loan else "",
            "unloaded until the next request" if self.state == "idle" else "",
            "kept" if self.kept else "",
            "used by another kernel" if self.is_used_elsewhere else "",
        )
        return ", ".join(filter(None, parts))

    @property
    def can_chat(self) -> bool:
        return self.info is not None and "chat" in self.info.capabilities

    @property
    def can_see(self) -> bool:
        return self.info is not None and "media" in self.info.capabilities

    @property
    def generates(self) -> bool:
        return self.info is None or self.info.task == "generate"

    def check_sees(self) -> None:
        if self.info and not self.can_see:
            raise cannot_see(self.info)

    @property
    def has_steps(self) -> bool:
        return self.info is None or "steps" in self.info.capabilities

    def cancel(self, request_id: str) -> None:
        if self._service:
            self._service.cancel(request_id)

    @property
    def is_lent(self) -> bool:
        return bool(self._lent_to) and self.takes_requests

    @property
    def pause_note(self) -> str:
        if self.shown_state != "paused":
            return ""
        return "waiting for paused() to end…" if self._lent_to else "paused from a dashboard…"

    @contextmanager
    def lent(self) -> Iterator[None]:
        if self.loan is None:
            raise InputError(
                f"{self.name} was not launched from a model object, so there is nothing to lend back.",
                "To free its memory, stop it.",
            )
        try:
            with self._lending:
                self._lent_to.append(threading.get_ident())
            while self._service and self.status in ("loading", "ready"):
                if self.status == "loading":  # it would not hear, and `is_back` may be its last engine's
                    time.sleep(0.05)
                    continue
                self._service.steer(Order.LEND)
                if self.loan.is_back.wait(0.05):
                    break
            yield
        finally:
            with self._lending:
                self._lent_to.remove(threading.get_ident())
                if self._service and not self._lent_to:
                    self._service.steer(Order.RECLAIM)

    def check_can_wait(self) -> None:
        if threading.get_ident() in self._lent_to and self.takes_requests:
            raise InputError(
                f"{self.name} answers only after this paused() block, so a wait in it would never end.",
                "Ask after the block, or call the object's own generate().",
            )

    def steer(self, order: Order) -> None:
        if self.is_lent:
            if self._service and order is Order.RESUME:  # it then counts from the block's end
                self._service.steer(order)
            raise UnavailableError(
                f"{self.name} is lent back to the notebook.", "Its paused() block must end first."
            )
        if order is not Order.RESTART and not self.has_steps:
            raise InputError(f"{self.name} runs in a server, which cannot be paused.")
        if self._service is None or self.state != "ready":
            raise UnavailableError(f"{self.name} is {self.state}.", f"Only a ready model can {order.value}.")
        self._service.steer(order)

    def start(self, on_progress: Callable[[Progress], None]) -> None:
        plan = self.plan
        self.telemetry.log(
            f"Launching {plan.checkpoint.path} on {plan.engine}"
            if isinstance(plan, Plan)
            else f"Attaching {plan.model} at {plan.address.url}"
        )
        try:
            self._service = registry.serve(plan, self.telemetry)
            self._wait(on_progress)
        except BaseException:
            self.stop()
            raise
        info = self.await_ready(on_progress)
        self.telemetry.log("\n  ".join(["Ready", *map(": ".join, engine_facts(info).items()), *info.notes]))

    def await_ready(self, on_progress: Callable[[Progress], None]) -> EngineInfo:
        self._wait(on_progress)
        condition = self.telemetry.condition
        if self.takes_requests and condition.info:
            return condition.info
        if self._service:  # a keeper need not stay for a model that has failed
            self._service.close()
            self.telemetry.apply(EngineReport(condition=condition))
        raise (condition.problem or STOPPED).error()

    def stop(self) -> None:
        self._stopped = True
        if self._service:
            self._service.close()
        if self.loan:
            self.loan.end()

    def chat(
        self, prompt: object, options: Mapping[str, object], *, origin: str, system: object = None
    ) -> EventStream:
        return self.submit(chat_question(prompt, options, origin=origin, system=system).request)

    def complete(self, prompt: object, options: Mapping[str, object], *, origin: str) -> EventStream:
        return self.submit(completion_question(prompt, options, origin=origin).request)

    def submit(self, request: AnyRequest) -> EventStream:
        self.check_takes_requests()
        assert self._service
        return self._service.submit(request)

    def check_takes_requests(self) -> None:
        if self._service and self.takes_requests:
            return
        if problem := self.problem:
            raise UnavailableError(f"{self.name} has failed.", problem)
        remedy = "Launch it again to use it." if self.state == "stopped" else "Wait until it is ready."
        raise UnavailableError(f"{self.name} is {self.state}.", remedy)

    def _wait(self, on_progress: Callable[[Progress], None]) -> None:
        while self.status == "loading":
            on_progress(self.telemetry.progress or Progress("Starting"))
            time.sleep(0.02)
