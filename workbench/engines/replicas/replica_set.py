"""Replicas as one Engine. Each has a Caretaker of its own, which tests, watches and replaces it."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from msgspec.structs import replace

from workbench.engines.base import STOPPED, Service
from workbench.engines.replicas.merger import Merger
from workbench.engines.replicas.router import Router
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import Failure, UnavailableError
from workbench.types.events import Accepted, Event, Failed, Finished
from workbench.types.plan import Plan
from workbench.types.records import Condition, EngineInfo, EngineReport
from workbench.types.requests import AnyRequest, Order

_MAX_MOVES = 2  # a request may be what kills its replicas


@dataclass(eq=False)
class _Ticket:
    request: AnyRequest
    outer: EventStream
    replica: int = 0
    inner: EventStream | None = None
    num_moves: int = 0
    is_parked: bool = False  # at a replica that is not ready
    is_accepted: bool = False
    has_output: bool = False


class ReplicaSet:
    """A replica's news arrives under that replica's locks, so a thread does whatever follows from it."""

    pid = None

    def __init__(self, plan: Plan, telemetry: Telemetry, serve: Callable[[Plan, Telemetry], Service]) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self._plan, self._telemetry = plan, telemetry
        count = len(plan.replicas)
        max_batch = -(-plan.max_batch // count)
        self._streams = OpenStreams(limit=plan.max_batch + plan.max_queue)
        self._router, self._merger = Router(count, max_batch), Merger(telemetry, count)
        self._tickets: dict[str, _Ticket] = {}
        self._loads = Counter[int]()
        self._conditions = [Condition()] * count
        self._is_paused = False
        self._lock = threading.Lock()
        self._chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._replicas: list[Service] = []
        for index, own in enumerate(plan.replicas):
            (relay := Telemetry(is_relay=True)).follow(partial(self._hear, index))
            limits = {"max_batch": max_batch, "max_queue": plan.max_batch + plan.max_queue}
            self._replicas.append(serve(replace(own, **limits), relay))
        self._thread = threading.Thread(target=self._run, name="workbench-replicas", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: AnyRequest) -> EventStream:
        stream = self._streams.open(request.id, partial(self._cancel, request.id))
        if not stream.ended:
            ticket = self._tickets[request.id] = _Ticket(
                replace(request, submitted=request.submitted or time.time()), stream
            )
            self._place(ticket)
        return stream

    def steer(self, order: Order) -> None:
        self._is_paused = order is not Order.RESUME
        for replica in self._replicas:
            replica.steer(order)

    def log_stacks(self) -> None:
        pass  # each caretaker does so for its own

    def close(self) -> None:
        self._fail(STOPPED)
        self._chores.put(None)
        self._thread.join()

    def _run(self) -> None:
        while chore := self._chores.get():
            chore()
        for replica in self._replicas:  # one by one: no thread can be started at the interpreter's exit
            replica.close()
        self._telemetry.abandon()

    def _hear(self, index: int, report: EngineReport) -> None:
        self._merger.hear(index, report)
        if condition := report.condition:
            is_new = condition.state == "ready" and self._conditions[index].state != "ready"
            self._conditions[index] = condition
            self._chores.put(partial(self._take_stock, index, condition if is_new else None))

    def _take_stock(self, index: int, started: Condition | None) -> None:
        if started and (info := started.info):
            with self._lock:
                self._router.reset(
                    index, info.num_blocks * info.block_tokens or self._plan.replicas[index].kv_tokens
                )
            if self._is_paused:
                self._replicas[index].steer(Order.PAUSE)
            for ticket in list(self._tickets.values()):
                self._recall(ticket)
        conditions = list(self._conditions)
        problems = [c.problem for c in conditions if c.state == "failed" and c.problem]
        if problems and (len(problems) == len(conditions) or not self.loaded.done()):
            self._fail(problems[0])
        elif all(condition.state == "ready" for condition in conditions):
            with self._lock:
                if not self.loaded.done():
                    self.loaded.set_result(_together([c.info for c in conditions if c.info]))

    def _recall(self, ticket: _Ticket) -> None:
        """Its own replica may be long in coming back."""
        with self._lock:
            inner, parked_at = ticket.inner, ticket.replica
            if not (ticket.is_parked and inner) or self._conditions[parked_at].state == "ready":
                return
            ticket.inner = None
            self._loads[parked_at] -= 1
        inner.cancel()
        self._place(ticket)

    def _fail(self, failure: Failure) -> None:
        self._streams.close(failure)
        with self._lock:
            if not self.loaded.done():
                self.loaded.set_exception(failure.error())

    def _place(self, ticket: _Ticket) -> None:
        """If none is ready, it waits at the desk of one that is restarting."""
        with self._lock:
            states = [condition.state for condition in self._conditions]
            best = next((state for state in ("ready", "restarting") if state in states), states[0])
            loads = {index: self._loads[index] for index, state in enumerate(states) if state == best}
            ticket.replica = index = self._router.choose(ticket.request, loads)
            ticket.inner, ticket.is_parked = None, best != "ready"
            self._loads[index] += 1
        self._merger.assign(ticket.request.id, index)
        ticket.inner = inner = self._replicas[index].submit(ticket.request)
        inner.listen(partial(self._relay, ticket, inner, index))
        if ticket.outer.cancelled:
            inner.cancel()

    def _relay(self, ticket: _Ticket, inner: EventStream, index: int, event: Event) -> None:
        with self._lock:
            if ticket.inner is not inner:  # it was recalled
                return
            ticket.is_parked = False
        if isinstance(event, Finished | Failed):
            self._chores.put(
                partial(self._conclude, ticket, index, event, self._conditions[index].state != "ready")
            )
        elif not (isinstance(event, Accepted) and ticket.is_accepted):
            ticket.is_accepted = True
            ticket.has_output |= not isinstance(event, Accepted)
            ticket.outer.put(event)

    def _conclude(self, ticket: _Ticket, index: int, event: Finished | Failed, is_lost: bool) -> None:
        with self._lock:
            self._loads[index] -= 1
        if isinstance(event, Failed) and is_lost and not self.failure:
            if not ticket.has_output and ticket.num_moves < min(_MAX_MOVES, len(self._replicas)):
                ticket.num_moves += 1
                return self._place(ticket)
            when = "in mid-reply" if ticket.has_output else "as well as the one that had this request before"
            cause = f"Replica {index + 1} was lost {when}. {event.failure.cause}"
            lost = UnavailableError(cause, "Send the request again.", detail=event.failure.detail)
            event = Failed(replace(Failure.of(lost), log=event.failure.log))
        self._merger.end(ticket.request.id)
        del self._tickets[ticket.request.id]
        return ticket.outer.put(event)

    def _cancel(self, request_id: str) -> None:
        if (ticket := self._tickets.get(request_id)) and ticket.inner:
            ticket.inner.cancel()


def _together(infos: list[EngineInfo]) -> EngineInfo:
    """The machines of a cluster may differ. Any replica must be able to take any request."""
    first = infos[0]
    return replace(
        first,
        capabilities=first.capabilities.intersection(*(info.capabilities for info in infos)),
        device=", ".join(dict.fromkeys(info.device for info in infos if info.device)) or None,
        context=min(filter(None, (info.context for info in infos)), default=None),
        weights_bytes=sum(info.weights_bytes or 0 for info in infos) or None,
        kv_bytes=sum(info.kv_bytes or 0 for info in infos) or None,
        num_blocks=len(infos) * max(info.num_blocks for info in infos),
        notes=tuple(dict.fromkeys(note for info in infos for note in info.notes)),
        node=None,
    )
