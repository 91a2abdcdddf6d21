"""An InputProcessor checks and tokenizes requests, on threads that block no running stream."""

import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue

from workbench.engines.base import check_task
from workbench.engines.batching.request_state import AnyState, Submission
from workbench.engines.diagnosis import diagnose
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure, WorkbenchError
from workbench.types.events import Accepted, Failed, Finished, Usage
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import AnyRequest

LARGE_CHARS = 50_000

OnReady = Callable[[AnyState], None]


class InputProcessor(ABC):
    """An InputProcessor turns submitted requests into request states.

    Each kind of slow request has a preprocessing queue of its own, so that a plain one waits behind none.

    A request that passes goes to `on_ready`. A refusal goes straight into the request's stream.
    """

    def __init__(
        self, queue_names: list[str], info: EngineInfo, plan: Plan, telemetry: Telemetry, on_ready: OnReady
    ) -> None:
        self._info, self._plan, self._telemetry, self._on_ready = info, plan, telemetry, on_ready
        self._numbers = count(1)
        self._queues = {name: SimpleQueue[Submission | None]() for name in queue_names}
        self._threads = [
            threading.Thread(target=self._serve, args=(queue,), name="workbench-input", daemon=True)
            for queue in self._queues.values()
        ]
        for thread in self._threads:
            thread.start()

    def add(self, request: AnyRequest, stream: EventStream) -> None:
        submission = Submission(request, stream, request.submitted or time.time(), next(self._numbers))
        self._queues[self._queue_for(request)].put(submission)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.put(None)
        for thread in self._threads:
            thread.join()

    def _queue_for(self, request: AnyRequest) -> str:
        return "large" if request.num_chars > LARGE_CHARS else "plain"

    def _follow_model(self) -> None:
        """Take up any change to the settings of a model that the notebook shares."""
        return

    @abstractmethod
    def _process(self, submission: Submission) -> AnyState | None:
        """Return the request's state, or None if it needs no step. The request suits the model's task."""

    def _serve(self, queue: SimpleQueue[Submission | None]) -> None:
        while submission := queue.get():
            self._process_or_refuse(submission)
            del submission  # an idle thread must not hold a video

    def _process_or_refuse(self, submission: Submission) -> None:
        stream = submission.stream
        try:
            if not (stream.ended or stream.cancelled):
                self._follow_model()
                check_task(submission.request, self._info)
                if state := self._process(submission):
                    stream.put(Accepted(state.usage.prompt_tokens))
                    self._on_ready(state)
            if stream.cancelled and not stream.read(0, timeout=0):
                stream.put(Accepted(None))
                stream.put(Finished("cancelled", Usage(None, 0)))
        except WorkbenchError as error:
            stream.put(Failed(Failure.of(error)))
        except Exception as error:
            self._telemetry.log(traceback.format_exc())
            problem = diagnose(EngineError, "Tokenizing failed", error, self._plan.engine)
            stream.put(Failed(Failure.of(problem)))
