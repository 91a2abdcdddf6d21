"""Images are encoded on a thread of their own, beside the steps.

On a CPU one image can take half a minute, and no running stream may wait that long.
"""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from workbench.engines.batching.multimodal import MultiModalEncoder, MultiModalInputs
from workbench.engines.batching.request_state import AnyState
from workbench.engines.diagnosis import SEE_THE_LOG, diagnose, is_fatal
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure, UnavailableError, WorkbenchError
from workbench.types.plan import Plan
from workbench.types.records import Progress

_HEARTBEAT_S = 1


class EncoderQueue:
    """The EncoderQueue holds the requests that wait for their image features.

    `post` runs a function on the engine's thread, where every method but `_encode` runs. `on_done` is called
    with a request whose features are ready, or with the reason why it failed.
    """

    def __init__(
        self,
        mm_encoder: MultiModalEncoder,
        plan: Plan,
        telemetry: Telemetry,
        post: Callable[[Callable[[], None]], None],
        on_done: Callable[[AnyState, Failure | None], None],
    ) -> None:
        self._mm_encoder, self._plan, self._telemetry = mm_encoder, plan, telemetry
        self._post, self._on_done = post, on_done
        self._waiting: list[AnyState] = []
        self._with_features: set[AnyState] = set()
        self._current: AnyState | None = None
        self._is_busy, self._heartbeat_at = False, 0.0
        self._thread = ThreadPoolExecutor(1, "workbench-encoder")

    def add(self, state: AnyState) -> None:
        self._waiting.append(state)

    def remove(self, state: AnyState) -> bool:
        """Forget a request. Return whether it was still waiting or being encoded."""
        self._with_features.discard(state)
        if state is self._current:
            self._current = None
        elif state in self._waiting:
            self._waiting.remove(state)
        else:
            return False
        return True

    def advance(self) -> AnyState | None:
        """Give the encoder its next request, and return that request, if any.

        Requests whose features are all cached go on at once. Features take memory, so the encoder works at
        most one batch ahead.
        """
        taken = None
        for state in sorted(self._waiting, key=lambda state: state.sequence.rank):
            assert state.sequence.mm_inputs
            rivals = sum(other.sequence.priority >= state.sequence.priority for other in self._with_features)
            if rivals > self._plan.max_batch:
                break
            if is_cached := self._mm_encoder.load_cached(state.sequence.mm_inputs):
                self._on_done(state, None)
            elif self._is_busy:
                continue
            self._waiting.remove(state)
            self._with_features.add(state)
            if not is_cached:
                self._is_busy, self._current, taken = True, state, state
                self._thread.submit(self._encode, state, state.sequence.mm_inputs)
        return taken

    def close(self) -> None:
        self._current = None
        self._thread.shutdown()

    def _encode(self, state: AnyState, mm_inputs: MultiModalInputs) -> None:
        def on_progress() -> None:
            if self._current is not state:
                raise UnavailableError("Nobody waits for this image.")
            if time.monotonic() - self._heartbeat_at > _HEARTBEAT_S:  # this restarts the hang timer
                self._heartbeat_at = time.monotonic()
                self._telemetry.advance(Progress("Encoding an image"))

        failure = None
        try:
            self._mm_encoder.encode(mm_inputs, on_progress)
        except WorkbenchError as error:
            failure = Failure.of(error)
        except Exception as error:
            self._telemetry.log(traceback.format_exc())
            engine = self._plan.engine
            remedy = f"{SEE_THE_LOG} The encoder is the library's, so try: %llm install {engine} --upgrade"
            failure = Failure.of(diagnose(EngineError, "The vision encoder failed", error, engine, remedy))
            if is_fatal(error):
                return self._post(partial(_raise, failure))
        return self._post(partial(self._finish, state, failure))

    def _finish(self, state: AnyState, failure: Failure | None) -> None:
        self._is_busy = False
        if self._current is state:
            self._current = state if failure else None  # ending it removes it
            self._on_done(state, failure)


def _raise(failure: Failure) -> None:
    raise failure.error()
