"""The batching engine's threads: some tokenize, and one owns the model from load to close."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from math import inf
from queue import SimpleQueue

from workbench.engines.base import STOPPED
from workbench.engines.batching.core import EngineCore
from workbench.engines.batching.input_processor import InputProcessor
from workbench.engines.batching.pooling.input_processor import PoolingInputProcessor
from workbench.engines.batching.pooling.runner import PoolingRunner
from workbench.engines.batching.pooling.scheduler import PoolStepper
from workbench.engines.batching.runner import Runner
from workbench.engines.diagnosis import diagnose
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import (
    EngineError,
    Failure,
    LaunchError,
    WorkbenchError,
)
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest, EngineCommand

_CLOSE_WAIT_S = 30

Loader = Callable[[Plan, Telemetry], Runner | PoolingRunner]


class BatchingEngine:
    def __init__(self, plan: Plan, telemetry: Telemetry, load: Loader) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self.pid = os.getpid()
        self._plan = plan
        self._telemetry = telemetry
        self._streams = OpenStreams(limit=plan.max_batch + plan.max_queue)
        self._intake: InputProcessor | PoolingInputProcessor | None = None
        # A function is called on the engine's thread, an id cancels, and None ends.
        self._commands: SimpleQueue[Callable[[], None] | EngineCommand | str | None] = SimpleQueue()
        self._steps_allowed = inf
        self._thread = threading.Thread(
            target=self._own_model, args=(load,), name="workbench-engine", daemon=True
        )
        self._thread.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: AnyRequest) -> EventStream:
        stream = self._streams.open(request.id, on_cancel=lambda: self._commands.put(request.id))
        if not stream.ended and (intake := self._intake):
            intake.add(request, stream)
        return stream

    def send_command(self, command: EngineCommand) -> None:
        self._commands.put(command)

    def log_stacks(self) -> None:
        if frame := sys._current_frames().get(self._thread.ident or 0):
            self._telemetry.log("".join(traceback.format_stack(frame)))

    def close(self) -> None:
        self._shut(STOPPED)
        if self.loaded.done():  # a load cannot be interrupted; its thread drops the model when it ends
            self._thread.join(_CLOSE_WAIT_S)

    def _shut(self, failure: Failure) -> None:
        self._streams.close(failure)
        self._commands.put(None)

    def _own_model(self, load: Loader) -> None:
        try:
            self._serve(load(self._plan, self._telemetry))
        except Exception as error:
            self._telemetry.log(traceback.format_exc())
            failure = self._explain(error)
            self._shut(failure)
            if not self.loaded.done():
                self.loaded.set_exception(failure.error())
        self._telemetry.abandon()
        gc.collect()  # modules hold reference cycles, and with them the weights

    def _explain(self, error: Exception) -> Failure:
        if isinstance(error, WorkbenchError):
            return Failure.of(error)
        kind, what = (
            (EngineError, "The engine crashed") if self.loaded.done() else (LaunchError, "Loading failed")
        )
        return Failure.of(diagnose(kind, what, error, self._plan.engine))

    def _serve(self, runner: Runner | PoolingRunner) -> None:
        with ExitStack() as stack:
            stack.callback(runner.close)  # last: a native tokenizer is freed with its model
            core, self._intake = self._assemble(runner, stack)
            stack.callback(self._intake.close)
            stack.callback(setattr, self, "_intake", None)
            self.loaded.set_result(runner.info)
            while self._handle(core):
                if self._steps_allowed:
                    self._steps_allowed -= 1
                    core.step()
                else:
                    core.publish()

    def _assemble(
        self, runner: Runner | PoolingRunner, stack: ExitStack
    ) -> tuple[EngineCore | PoolStepper, InputProcessor | PoolingInputProcessor]:
        plan, telemetry, post = self._plan, self._telemetry, self._commands.put
        if isinstance(runner, PoolingRunner):
            pooling = PoolStepper(runner, plan, telemetry)
            return pooling, PoolingInputProcessor(
                runner, plan, telemetry, lambda state: post(partial(pooling.add, state))
            )
        core = EngineCore(runner, plan, telemetry, post)
        stack.callback(core.close)
        return core, InputProcessor(runner, plan, telemetry, lambda state: post(partial(core.add, state)))

    def _handle(self, core: EngineCore | PoolStepper) -> bool:
        """Carry out the pending commands; when idle or paused, wait for one. False means stop."""
        wait = not (core.has_work and self._steps_allowed)
        while wait or not self._commands.empty():
            command, wait = self._commands.get(), False
            if command is None:
                return False
            if isinstance(command, EngineCommand):
                self._follow(command, core)
            elif isinstance(command, str):
                core.cancel(command)
            else:
                command()
        return True

    def _follow(self, command: EngineCommand, core: EngineCore | PoolStepper) -> None:
        owed = 0 if self._steps_allowed == inf else self._steps_allowed
        self._steps_allowed = {
            EngineCommand.PAUSE: 0,
            EngineCommand.ENTER_PAUSED: 0,
            EngineCommand.STEP: owed + 1,
        }.get(command, inf)
        if (
            (live_model := self._plan.live_model)
            and command is EngineCommand.ENTER_PAUSED
            and isinstance(core, EngineCore)
        ):
            core.forget()
            live_model.is_released.set()
        elif live_model:
            live_model.is_released.clear()
