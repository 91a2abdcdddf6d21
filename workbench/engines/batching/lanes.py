"""Requests are prepared on threads that hold up no running stream."""

import threading
import time
import traceback
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple

from workbench.engines.diagnosis import diagnose
from workbench.engines.stream import EventStream
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure, WorkbenchError
from workbench.types.events import Accepted, Failed, Finished, Usage
from workbench.types.requests import AnyRequest

LARGE_CHARS = 50_000


class Submission(NamedTuple):
    request: AnyRequest
    stream: EventStream
    time: float
    number: int


class Lanes:
    """Each kind of slow request has a lane of its own, so that an ordinary one waits behind none."""

    def __init__(
        self, names: list[str], admit: Callable[[Submission], None], telemetry: Telemetry, engine: str
    ) -> None:
        self._admit, self._telemetry, self._engine = admit, telemetry, engine
        self._numbers = count(1)
        self._lanes: dict[str, SimpleQueue[Submission | None]] = {name: SimpleQueue() for name in names}
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name="workbench-intake", daemon=True)
            for lane in self._lanes.values()
        ]
        for thread in self._threads:
            thread.start()

    def put(self, lane: str, request: AnyRequest, stream: EventStream) -> None:
        self._lanes[lane].put(
            Submission(request, stream, request.submitted or time.time(), next(self._numbers))
        )

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, lane: SimpleQueue[Submission | None]) -> None:
        while submission := lane.get():
            self._try(submission)
            del submission  # an idle lane must not hold a video

    def _try(self, submission: Submission) -> None:
        stream = submission.stream
        try:
            if not (stream.ended or stream.cancelled):
                self._admit(submission)
            if stream.cancelled and not stream.read(0, timeout=0):
                stream.put(Accepted(None))
                stream.put(Finished("cancelled", Usage(None, 0)))
        except WorkbenchError as error:
            stream.put(Failed(Failure.of(error)))
        except Exception as error:
            self._telemetry.log(traceback.format_exc())
            stream.put(Failed(Failure.of(diagnose(EngineError, "Tokenizing failed", error, self._engine))))
