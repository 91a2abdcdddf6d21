"""The batching engine's threads: one tokenises, and one owns the model from load to close."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue

from workbench.engines.base import STOPPED
from workbench.engines.batching.intake import make_sequence
from workbench.engines.batching.job import Job
from workbench.engines.batching.runner import Runner
from workbench.engines.batching.stepper import Stepper
from workbench.engines.diagnosis import diagnose
from workbench.engines.stream import EventStream, OpenStreams
from workbench.engines.telemetry import Telemetry
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import (
    EngineError,
    Failure,
    LaunchError,
    WorkbenchError,
)
from workbench.types.events import Accepted, Failed
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import Request

_CLOSE_WAIT_S = 30


class BatchingEngine:
    def __init__(self, plan: Plan, telemetry: Telemetry, load: Callable[[Plan, Telemetry], Runner]) -> None:
        self.loaded: Future[EngineInfo] = Future()
        self.pid = os.getpid()
        self._plan = plan
        self._telemetry = telemetry
        self._streams = OpenStreams(limit=plan.max_batch + plan.max_queue)
        self._submissions: SimpleQueue[tuple[Request, EventStream, float] | None] = SimpleQueue()
        self._commands: SimpleQueue[Job | str | None] = SimpleQueue()  # a job, an id to cancel, or the end
        self._thread = threading.Thread(
            target=self._own_model, args=(load,), name="workbench-engine", daemon=True
        )
        self._thread.start()

    @property
    def failure(self) -> Failure | None:
        return self._streams.failure

    def submit(self, request: Request) -> EventStream:
        stream = self._streams.open(request.id, on_cancel=lambda: self._commands.put(request.id))
        if not stream.ended:
            self._submissions.put((request, stream, time.time()))
        return stream

    def log_stacks(self) -> None:
        if frame := sys._current_frames().get(self._thread.ident or 0):
            self._telemetry.log("".join(traceback.format_stack(frame)))

    def close(self) -> None:
        self._shut(STOPPED)
        if self.loaded.done():  # a load cannot be interrupted; its thread drops the model when it ends
            self._thread.join(_CLOSE_WAIT_S)

    def _shut(self, failure: Failure) -> None:
        self._streams.close(failure)
        self._submissions.put(None)
        self._commands.put(None)

    def _own_model(self, load: Callable[[Plan, Telemetry], Runner]) -> None:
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

    def _serve(self, runner: Runner) -> None:
        stepper = Stepper(runner, self._plan, self._telemetry)
        intake = threading.Thread(
            target=self._tokenise, args=(runner.tokenizer, runner.info), name="workbench-intake", daemon=True
        )
        intake.start()
        self.loaded.set_result(runner.info)
        try:
            while self._obey(stepper):
                stepper.step()
        finally:
            self._submissions.put(None)
            intake.join()  # a native tokenizer is freed with its model
            runner.close()

    def _obey(self, stepper: Stepper) -> bool:
        """Carry out the pending commands; when idle, wait for one. False means stop."""
        wait = not stepper.has_work
        while wait or not self._commands.empty():
            command, wait = self._commands.get(), False
            if command is None:
                return False
            if isinstance(command, str):
                stepper.cancel(command)
                continue
            stepper.add(command)
            if command.stream.cancelled:  # while it was being tokenised
                stepper.cancel(command.sequence.id)
        return True

    def _tokenise(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        """On a thread of its own, so that a huge prompt holds up no running stream."""
        numbers = count(1)
        for request, stream, submitted in iter(self._submissions.get, None):
            if stream.ended:
                continue
            try:
                sequence = make_sequence(
                    request, tokenizer, info, number=next(numbers), prefix_cache=self._plan.prefix_cache
                )
            except WorkbenchError as error:
                stream.put(Failed(Failure.of(error)))
            except Exception as error:
                self._telemetry.log(traceback.format_exc())
                problem = diagnose(EngineError, "Tokenising failed", error, self._plan.engine)
                stream.put(Failed(Failure.of(problem)))
            else:
                stream.put(Accepted(sequence.num_prompt_tokens))
                self._commands.put(Job(request, sequence, tokenizer, stream, submitted))
