"""Keep a live model's fingerprints current, and tell the runner what has changed."""

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

from workbench.engines.runners.transformers.live import changes
from workbench.engines.runners.transformers.live.module_view import module_view_of
from workbench.engines.runners.transformers.live.reference_policy import AdapterWatch
from workbench.engines.runners.transformers.live.text_settings import TextFollower
from workbench.engines.runners.transformers.live.user_code import UserCode, find_user_code
from workbench.types.live_model import LiveModel

_CHECKING_SHARE = 0.05  # of the time, for thorough checks that no new request has asked for
_PROCESS = uuid4().hex
_ATTEMPTS, _RETRY_S = 50, 0.02

T = TypeVar("T")


class Reading(NamedTuple):
    """A Reading holds what a thorough check found."""

    weights: str
    modules: str  # empty under user code, which may keep its own state in them
    user_code: UserCode | None


class Monitor:
    """A Monitor reads a live model before each step: cheaply, and thoroughly when that is due."""

    def __init__(self, live_model: LiveModel) -> None:
        self.text = TextFollower(live_model)
        self._live_model, self._lock = live_model, threading.Lock()
        self._optimizers = changes.OptimizerWatch()
        self._adapters = AdapterWatch(live_model)
        self._stamp: changes.Stamp | None = None  # only during a step, since it holds the weights
        self._parts: list[object] = []
        self._optimizer_count = 0
        self._reading: Reading | None = None
        self._next_check, self._is_due = 0.0, False

    def check(self, *, thoroughly: bool) -> tuple[Reading, bool]:
        """Return the model's state, and whether its stamp has changed. Only the engine's thread calls it."""
        self._optimizers.wait()
        patiently(self._adapters.wait)
        count, started = self._optimizers.count, time.monotonic()
        stamp = self._stamp = patiently(lambda: changes.Stamp(self._live_model.model))
        is_new = (stamp.parts, count) != (self._parts, self._optimizer_count)
        if self._reading is None or thoroughly or is_new or self._is_due or started >= self._next_check:
            self._is_due = False
            self._optimizers.watch(stamp.tensors)
            self._reading = self._read()
            self._next_check = started + (time.monotonic() - started) / _CHECKING_SHARE
        self._parts, self._optimizer_count = stamp.parts, count
        return self._reading, is_new

    @property
    def has_changed_since_check(self) -> bool:
        """Return whether the weights have been written to since the last check."""
        is_written = self._stamp is not None and self._stamp.is_outdated
        return is_written or self._optimizers.count != self._optimizer_count

    def module_view(self) -> Any:
        """Return a view of the object as it is now, and never of a trainer's reference policy."""
        while not self._adapters.is_own(view := patiently(lambda: module_view_of(self._live_model.base))):
            patiently(self._adapters.wait)
        return view

    def end_step(self) -> None:
        self._stamp = None

    def refresh(self) -> None:
        """Update the fingerprints, from any thread. The next step then does its own thorough check."""
        self._read()
        self.check_soon()

    def check_soon(self) -> None:
        """Make the next step's check a thorough one."""
        self._is_due = True

    def find_user_code(self) -> UserCode | None:
        return patiently(lambda: find_user_code(self._live_model.wrappers))

    def close(self) -> None:
        self._optimizers.close()

    def _read(self) -> Reading:
        live_model = self._live_model
        with self._lock:  # or an earlier reading could overwrite a later one
            user_code, text = self.find_user_code(), patiently(self.text.current)
            weights = patiently(lambda: changes.weights_fingerprint(live_model.base))
            modules = "" if user_code else patiently(lambda: changes.modules_fingerprint(live_model.base))
            has_user_code = bool(user_code) or patiently(lambda: self.text.has_user_code)
            # What user code does is unknown, so it never matches that of another process.
            unknown = (_PROCESS, user_code, text.settings_fingerprint) if has_user_code else None
            parts = (weights, modules, text.fingerprint, unknown)
            live_model.has_user_code = has_user_code
            live_model.weights_fingerprint = weights
            live_model.settings_fingerprint = text.settings_fingerprint
            live_model.fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()
        return Reading(weights, modules, user_code)


def patiently(read: Callable[[], T]) -> T:
    """Call a function that walks the object, and try again if the notebook is rebuilding it just then."""
    for _ in range(_ATTEMPTS):
        with suppress(RuntimeError, KeyError):
            return read()
        time.sleep(_RETRY_S)
    return read()
