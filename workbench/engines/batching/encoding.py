"""Pictures are encoded beside the steps. On a CPU one can take half a minute, and no stream may wait so."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from workbench.engines.batching.job import Job
from workbench.engines.batching.sight import Eyes, Sight
from workbench.engines.diagnosis import diagnose, is_fatal
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import EngineError, Failure, UnavailableError, WorkbenchError
from workbench.types.plan import Plan
from workbench.types.records import Progress

_SIGN_OF_LIFE_S = 1


class Encoding:
    """The jobs that wait for their features. `post` runs a function on the engine's thread, and so do all
    of the methods here but `_encode`. `on_done` hears of a job that can go on, or why not."""

    def __init__(
        self,
        eyes: Eyes,
        plan: Plan,
        telemetry: Telemetry,
        post: Callable[[Callable[[], None]], None],
        on_done: Callable[[Job, Failure | None], None],
    ) -> None:
        self._eyes, self._plan, self._telemetry = eyes, plan, telemetry
        self._post, self._on_done = post, on_done
        self._waiting: list[Job] = []
        self._served: set[Job] = set()  # they hold features
        self._current: Job | None = None
        self._is_busy, self._alive_at = False, 0.0
        self._thread = ThreadPoolExecutor(1, "workbench-encoder")

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def remove(self, job: Job) -> bool:
        """Returns whether it was still here."""
        self._served.discard(job)
        if job is self._current:
            self._current = None
        elif job in self._waiting:
            self._waiting.remove(job)
        else:
            return False
        return True

    def advance(self) -> Job | None:
        """Returns the job that the encoder has now taken, if any. Features take memory, so it works no
        further ahead than one batch."""
        taken = None
        for job in sorted(self._waiting, key=lambda job: job.sequence.rank):
            assert job.sequence.sight
            rivals = sum(other.sequence.priority >= job.sequence.priority for other in self._served)
            if rivals > self._plan.max_batch:
                break
            if is_known := self._eyes.recall(job.sequence.sight):
                self._on_done(job, None)
            elif self._is_busy:
                continue
            self._waiting.remove(job)
            self._served.add(job)
            if not is_known:
                self._is_busy, self._current, taken = True, job, job
                self._thread.submit(self._encode, job, job.sequence.sight)
        return taken

    def close(self) -> None:
        self._current = None
        self._thread.shutdown()

    def _encode(self, job: Job, sight: Sight) -> None:
        def carry_on() -> None:
            if self._current is not job:
                raise UnavailableError("Nobody waits for this picture.")
            if time.monotonic() - self._alive_at > _SIGN_OF_LIFE_S:  # the watchdog hears this
                self._alive_at = time.monotonic()
                self._telemetry.advance(Progress("Encoding a picture"))

        failure = None
        try:
            self._eyes.encode(sight, carry_on)
        except WorkbenchError as error:
            failure = Failure.of(error)
        except Exception as error:
            self._telemetry.log(traceback.format_exc())
            failure = Failure.of(diagnose(EngineError, "The vision encoder failed", error, self._plan.engine))
            if is_fatal(error):
                return self._post(partial(_raise, failure))
        return self._post(partial(self._finish, job, failure))

    def _finish(self, job: Job, failure: Failure | None) -> None:
        self._is_busy = False
        if self._current is job:
            self._current = job if failure else None  # ending it removes it
            self._on_done(job, failure)


def _raise(failure: Failure) -> None:
    raise failure.error()
