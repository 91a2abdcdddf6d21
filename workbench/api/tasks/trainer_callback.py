"""A ServingCallback gives the model to the trainer for each step, and to the engine between steps."""

import sys
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Any

from transformers import TrainerCallback

from workbench.api.deployment import Deployment
from workbench.types.errors import InputError

_POLL_S = 0.01
_WATCH_S = 0.2


class ServingCallback(TrainerCallback):  # type: ignore[misc]
    """A ServingCallback pauses a served model during each step of a `Trainer`."""

    def __init__(self, deployment: Deployment, wait_s: float) -> None:
        self._deployment, self._wait_s = deployment, wait_s
        self._pause = ExitStack()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Watch the training, since no callback hears of an error or an interrupt that ends it."""
        self._pause.close()
        self._pause = pause = ExitStack()
        frames = _frames(thread_id := threading.get_ident())
        training = next(
            frame for frame in frames if frame.f_code.co_qualname.endswith(".train") or not frame.f_back
        )

        def resume_if_over() -> bool:
            if is_over := training not in _frames(thread_id):
                pause.close()
            return is_over

        def watch() -> None:
            while not resume_if_over():
                time.sleep(_WATCH_S)
            self._deployment.pause_checks.discard(resume_if_over)

        self._deployment.pause_checks.add(resume_if_over)
        threading.Thread(target=watch, name="workbench-training", daemon=True).start()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._pause.close()
        if self._deployment.takes_requests:
            self._await_open_requests()
            self._pause.enter_context(self._deployment.paused())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._pause.close()

    on_train_end = on_epoch_end = on_step_end

    def _await_open_requests(self) -> None:
        """Wait for the requests that are open now. Later ones, and a table's rows, hold no training up."""
        deadline, awaited = time.monotonic() + self._wait_s, self._open_requests()
        while awaited and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            awaited &= self._open_requests()

    def _open_requests(self) -> set[str]:
        return self._deployment.telemetry.open_requests(but_of="map")


def make_callback(deployment: Deployment, wait_s: object) -> ServingCallback:
    if not deployment.live_model:
        raise InputError(
            f"{deployment.name} was not launched from a model object, so no training concerns it.",
            "Launch the object that is trained: workbench.launch(model, tokenizer=tokenizer)",
        )
    if not (isinstance(wait_s, int | float) and wait_s >= 0):
        raise InputError(f"wait must be a number of seconds, not {wait_s!r}.", option="wait")
    return ServingCallback(deployment, wait_s)


def _frames(thread_id: int) -> list[FrameType]:
    frames, frame = [], sys._current_frames().get(thread_id)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames
