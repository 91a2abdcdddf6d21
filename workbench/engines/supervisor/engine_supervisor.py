"""Supervise one model across restarts of its engine, and publish its status to the telemetry."""

import threading
import traceback
from collections.abc import Callable

from msgspec.structs import replace

from workbench.engines.base import CHECKING_FAST_PATHS, STOPPED, TOKENIZING, Engine
from workbench.engines.child import KILLED
from workbench.engines.diagnosis import diagnose
from workbench.engines.identity import changed_file, content_stamps
from workbench.engines.stream import EventStream
from workbench.engines.supervisor.clock import Clock
from workbench.engines.supervisor.killed import with_memory
from workbench.engines.supervisor.numerics import with_remedies
from workbench.engines.supervisor.request_queue import RequestQueue
from workbench.engines.supervisor.self_test import SelfTest
from workbench.engines.supervisor.watchdog import Activity, Watchdog
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, LaunchError, NumericsError, UnavailableError, WorkbenchError
from workbench.types.events import Event
from workbench.types.plan import Checkpoint, Plan
from workbench.types.records import EngineInfo, EngineReport, EngineStatus, Progress, State
from workbench.types.requests import AnyRequest, EngineCommand
from workbench.types.units import format_seconds, parse_seconds

MAX_RESTARTS = 3
HEALTHY_S = 600  # after this long without a fault, the count starts anew
_TICK_S = 0.25
_DYING_S = 10
_FOLDED_LINES = 80
_SELF_TEST = "Self-test"
_RESTARTED = Failure.of(UnavailableError("The model was restarted.", "Send the request again."))
_STALLED = Failure.of(
    UnavailableError(
        "The model has got no further for a while, although requests wait.",
        "It may be reading a long prompt, or be stuck. It is ready again with its next token.",
    )
)
_HAS_A_LOG = ("LaunchError", "EngineError", "NumericsError")


class EngineSupervisor:
    """An EngineSupervisor is the Service that loads, self-tests, watches, restarts and unloads an engine.

    A thread of its own does all of that. Requests wait in a RequestQueue while no engine is ready.
    """

    def __init__(
        self,
        plan: Plan,
        telemetry: Telemetry,
        start: Callable[[Plan, Telemetry], Engine],
        clock: Clock | None = None,
    ) -> None:
        self._plan, self._telemetry, self._start = plan, telemetry, start
        self._clock = clock or Clock()
        self._engine: Engine | None = None
        self._watchdog: Watchdog | None = None
        self._info: EngineInfo | None = None
        self._notes: tuple[str, ...] = ()
        self._num_restarts, self._restarted_at = 0, 0.0
        self._is_closed = self._is_paused = self._in_paused_block = self._should_restart = False
        self._is_stalled = self._should_unload = False
        self._woken = threading.Event()
        self._changing = threading.RLock()  # of the engine and the state, against `close`
        limit = plan.max_batch + plan.max_queue
        self._queue = RequestQueue(limit, self._explain, self._record_progress, self._woken.set, self._clock)
        telemetry.follow(self._on_report)
        self._thread = threading.Thread(target=self._run, name="workbench-supervisor", daemon=True)
        self._thread.start()

    def submit(self, request: AnyRequest) -> EventStream:
        return self._queue.submit(request)

    def cancel(self, request_id: str) -> None:
        self._queue.cancel(request_id)

    def send_command(self, command: EngineCommand) -> None:
        with self._changing:
            if self._engine is None or self._telemetry.engine_status.state != "ready":
                return
            if command in (EngineCommand.UNLOAD, EngineCommand.STAY_LOADED):
                self._should_unload = command is EngineCommand.UNLOAD
                return
            if command is EngineCommand.RESTART:
                self._queue.pause()  # what is sent from now on waits for the next engine
                self._publish("restarting")
                self._should_restart = True
                self._woken.set()
                return
            if command in (EngineCommand.ENTER_PAUSED, EngineCommand.EXIT_PAUSED):
                self._in_paused_block = command is EngineCommand.ENTER_PAUSED
            else:
                self._is_paused = command is not EngineCommand.RESUME
            if command is EngineCommand.ENTER_PAUSED or not self._in_paused_block:
                self._engine.send_command(
                    EngineCommand.PAUSE
                    if command is EngineCommand.EXIT_PAUSED and self._is_paused
                    else command
                )
            self._publish("ready")

    def close(self) -> None:
        with self._changing:
            self._publish("stopped")
            self._is_closed = True
        self._queue.close(STOPPED)
        self._woken.set()
        self._unload()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._load_or_fall_back()
            if (
                self._plan.options.idle
            ):  # it will be loaded again, from files that may have been touched since
                for part in self._own_files:
                    threading.Thread(target=content_stamps, args=(part,), daemon=True).start()
            while not self._is_closed:
                self._serve()
        except Exception as error:
            if not isinstance(error, WorkbenchError):
                self._telemetry.log(traceback.format_exc())
                error = diagnose(LaunchError, "The engine cannot be started", error, "the engine")
            failure = Failure.of(error)
            failure = failure if failure.log else self._with_log(self._explain(failure))
            self._queue.pause()
            if self._info is None:  # a failed launch leaves nothing behind
                self._unload()
            self._publish("failed", failure)
            self._unload()  # which closes the records, before anyone hears of the end
            self._queue.close(failure)
        self._unload()
        self._telemetry.unfollow(self._on_report)

    def _load_or_fall_back(self) -> None:
        """Load the engine. Try the plain path if the GPU path may be at fault, and then a wider dtype."""
        while True:
            try:
                return self._load("loading")
            except WorkbenchError as error:
                plan = self._plan
                if not (self._may_blame_fast_paths() and self._leave_fast_paths(error)):
                    if not (isinstance(error, NumericsError) and (wider := plan.fallback)):
                        raise
                    self._plan, self._notes = wider, ()
                    self._note(
                        f"It runs in {wider.dtype}, because {plan.dtype} failed the self-test. {error.cause}"
                    )
                self._unload()

    def _may_blame_fast_paths(self) -> bool:
        progress = self._telemetry.progress
        return not self._is_closed and bool(progress and progress.stage in (CHECKING_FAST_PATHS, _SELF_TEST))

    def _leave_fast_paths(self, error: WorkbenchError) -> bool:
        """Have the next engine do without the GPU path. Return False if that would change nothing."""
        if not self._plan.fast_paths or self._plan.in_kernel or self._plan.replicas:
            return False
        self._plan = replace(self._plan, fast_paths=())
        self._note(f"It takes the plain path, which is slower, because the GPU path failed. {error.cause}")
        return True

    def _note(self, text: str) -> None:
        self._notes = (*self._notes, text)
        self._telemetry.log(text)

    def _load(self, state: State, problem: Failure | None = None) -> None:
        """Start an engine and self-test it, publishing `state` meanwhile. Then open the queue."""
        with self._changing:
            if self._is_closed:
                raise STOPPED.error()
            if changed := self._changed_files():
                raise LaunchError(changed, "Launch it again.")
            engine = self._engine = self._start(self._plan, self._telemetry)
            if not self._plan.replicas:  # each of those has its own
                self._watchdog = Watchdog(self._plan, engine.pid)
            self._publish(state, problem)
        has_loaded = threading.Event()
        engine.loaded.add_done_callback(lambda _: has_loaded.set())
        while not self._clock.wait(has_loaded, _TICK_S):
            self._watch("load" if self._queue.is_awaited else "launch")
        info = engine.loaded.result()
        if changed := self._changed_files():  # it may have read some of each
            raise LaunchError(changed, "Launch it again.")
        self._telemetry.advance(Progress(_SELF_TEST))
        speed = self._test(engine, info)
        if watchdog := self._watchdog:  # a quick launch can end before the first tick
            watchdog.read_processes()
        self._info = replace(info, tokens_per_s=speed, notes=(*self._notes, *info.notes))
        self._publish("ready")
        self._queue.open(engine)

    def _test(self, engine: Engine, info: EngineInfo) -> float | None:
        try:
            return SelfTest(
                self._plan, info, lambda request: self._collect_events(engine.submit(request))
            ).perform()
        except UnavailableError:
            # A dying server stops answering seconds before it exits, and only its exit shows why.
            deadline = self._clock.now() + (_DYING_S if self._plan.python else 0)
            while not engine.failure and self._clock.now() < deadline:
                self._clock.wait(threading.Event(), _TICK_S)
            if engine.failure and self._clock.now() < deadline:
                raise engine.failure.error() from None
            raise

    @property
    def _own_files(self) -> list[Checkpoint]:
        """Return the checkpoints that this machine loads. A Ray node checks its own copy."""
        plan = self._plan
        return [] if plan.live_model or plan.loads_on_ray_nodes else plan.checkpoints

    def _changed_files(self) -> str | None:
        """Return a message if the files have changed. A name must not come to stand for other weights."""
        for part in self._own_files:
            if file := changed_file(part):
                return f"The files of {part.source} have changed since its launch, among them {file.name}."
        return None

    def _collect_events(self, stream: EventStream) -> list[Event]:
        has_news = threading.Event()
        stream.listen(lambda _: has_news.set())
        while not stream.ended:
            if self._clock.wait(has_news, _TICK_S):
                has_news.clear()
                self._record_progress()
            else:
                self._watch("self-test")
        return stream.read(0)

    def _watch(self, awaited: Activity | None) -> None:
        """Tick the watchdog. Raise UnavailableError if the engine hangs or the supervisor is closed."""
        if self._is_closed:
            raise STOPPED.error()
        if (watchdog := self._watchdog) is None:
            return
        being_read = self._queue.oldest_unread if awaited and not self._plan.is_server else None
        how = watchdog.tick(_TICK_S, awaited, being_read)
        if self._info and self._telemetry.engine_status.state == "ready":
            self._set_stalled(watchdog.is_stalled)
            if self._plan.remote:  # it cannot be restarted, and its requests time out one by one
                return
        if how:
            if engine := self._engine:
                engine.log_stacks()
            remedy = "%llm logs has the details. If it was only slow, set WORKBENCH_WATCHDOG=off."
            raise UnavailableError(f"The model hung: {how}.", remedy)

    def _set_stalled(self, is_stalled: bool) -> None:
        """Publish whether a ready engine has stopped getting further."""
        if is_stalled == self._is_stalled:
            return
        with self._changing:
            if is_stalled != self._is_stalled and self._telemetry.engine_status.state == "ready":
                self._is_stalled = is_stalled
                self._publish("ready")
                self._telemetry.log(_STALLED.cause if is_stalled else "The model goes on.")

    def _serve(self) -> None:
        """Watch the current engine, and return once it has been replaced."""
        plan, engine = self._plan, self._engine
        unused_s = 0.0
        try:
            while engine and not (unused_s := self._pause_if_unused()):
                if not self._sleep(_TICK_S):
                    self._queue.age(_TICK_S)
                    is_paused = self._is_paused or self._in_paused_block
                    self._watch(None if is_paused else self._queue.awaited_activity(is_server=plan.is_server))
                elif self._watchdog:
                    self._set_stalled(self._watchdog.is_stalled)
                if failure := engine.failure:
                    raise failure.error()
                if self._should_restart:
                    return self._reload()
        except WorkbenchError as error:
            self._restart(error)
        else:
            if unused_s and not self._is_closed:
                self._unload_until_needed(unused_s)

    def _pause_if_unused(self) -> float:
        """Pause the queue if the engine is to be unloaded. Return for how long it was unused, or else 0."""
        idle = _TICK_S if self._should_unload else self._plan.options.idle
        if not (idle and not self._is_paused and self._queue.pause(if_unused_for=parse_seconds(idle))):
            return 0
        self._should_unload = False
        return parse_seconds(idle)

    def _reload(self) -> None:
        """Replace the engine at the user's request."""
        self._telemetry.log("Restarting, as asked")
        self._queue.pause()
        self._unload()
        self._queue.fail(_RESTARTED)
        self._load("restarting")

    def _restart(self, error: WorkbenchError) -> None:
        """Replace a failed engine. Raise if it cannot be restarted, or has been restarted too often."""
        self._queue.pause()
        if self._clock.now() - self._restarted_at > HEALTHY_S:
            self._num_restarts = 0
        while not self._is_closed:
            failure = self._with_log(self._explain(Failure.of(error)))
            self._telemetry.log(failure.message)
            changed = self._changed_files()
            if changed or self._plan.remote or self._plan.in_kernel:  # a thread cannot be killed
                raise replace(
                    failure, remedy=" ".join(filter(None, (failure.remedy, changed, "Launch it again.")))
                ).error()
            if self._num_restarts == MAX_RESTARTS:
                remedy = f"It was restarted {MAX_RESTARTS} times, and is now given up. {failure.remedy}"
                raise replace(failure, remedy=remedy).error()
            if self._num_restarts:  # one death may have any cause
                self._leave_fast_paths(error)
            self._num_restarts += 1
            count = f"{self._num_restarts} of at most {MAX_RESTARTS}"
            restarting_failure = replace(
                failure, kind="UnavailableError", remedy=f"It is being restarted ({count}). {failure.remedy}"
            )
            self._publish("restarting", restarting_failure)
            self._unload()
            self._queue.fail(restarting_failure)
            earlier = (note for note in self._notes if not note.startswith("It was restarted"))
            self._notes = (*earlier, f"It was restarted ({count}). {failure.cause}")
            try:
                self._load("restarting", restarting_failure)
                self._restarted_at = self._clock.now()
                return
            except WorkbenchError as next_error:
                error = next_error
                self._queue.fail(self._with_log(Failure.of(error)), waiting_too=True)

    def _unload_until_needed(self, idle_s: float) -> None:
        self._telemetry.log(f"Unused for {format_seconds(idle_s)}, and so unloaded")
        problem = None
        while not self._is_closed:
            self._unload()
            self._publish("idle", problem)
            if problem:  # such as memory that another has taken: the next request may find it free
                self._queue.fail(replace(problem, kind="UnavailableError"), waiting_too=True)
            while not (self._is_closed or self._queue.is_awaited):
                self._sleep(None)
            try:
                return self._load("waking")
            except WorkbenchError as error:
                problem = self._with_log(self._explain(Failure.of(error)))
        return None

    def _sleep(self, seconds: float | None) -> bool:
        """Sleep for at most `seconds`, and return whether it was woken early."""
        if is_woken := self._clock.wait(self._woken, seconds):
            self._woken.clear()
        return is_woken

    def _unload(self) -> None:
        with self._changing:
            engine, self._engine, self._watchdog = self._engine, None, None
        if engine:
            engine.close()

    def _publish(self, state: State, problem: Failure | None = None) -> None:
        with self._changing:
            engine = self._engine if state not in ("failed", "stopped") else None
            pid = engine.pid if engine and not engine.failure else None
            if state != "ready":  # a command applies to one engine only
                self._is_paused = self._in_paused_block = self._should_restart = False
                self._is_stalled = False
            problem = _STALLED if self._is_stalled else problem
            if not self._is_closed:
                status = EngineStatus(
                    state, pid, self._info, problem, self._is_paused or self._in_paused_block
                )
                self._telemetry.apply(EngineReport(engine_status=status))

    def _explain(self, failure: Failure) -> Failure:
        if failure.kind == "NumericsError":
            failure = with_remedies(failure, self._plan, self._telemetry.last_lines())
        if KILLED in failure.cause and not failure.log:
            failure = with_memory(failure, self._plan, self._watchdog.memory_bytes if self._watchdog else 0)
        return self._with_log(failure) if failure.kind in _HAS_A_LOG else failure

    def _with_log(self, failure: Failure) -> Failure:
        return replace(failure, log="\n".join(self._telemetry.last_lines(_FOLDED_LINES)))

    def _record_progress(self) -> None:
        if watchdog := self._watchdog:
            watchdog.record_progress()
            if self._is_stalled:
                self._woken.set()

    def _on_report(self, report: EngineReport) -> None:
        if watchdog := self._watchdog:
            if report.progress and report.progress.stage == TOKENIZING:
                watchdog.record_input()
            elif report.progress:
                watchdog.record_progress()
            if report.log:
                watchdog.record_log()
            for step in report.steps:
                watchdog.record_progress(step)
