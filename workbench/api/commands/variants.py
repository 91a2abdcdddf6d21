"""Run a model with other launch options for a while, and leave the user's own as it was."""

import time
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, TypeVar
from uuid import uuid4

from workbench.api import waiting
from workbench.api.commands.launch import LaunchRequest
from workbench.api.deployment import Deployment
from workbench.api.inputs.files import translate_os_errors
from workbench.api.model_info import pinned_options
from workbench.planning.launch_planner import check_early
from workbench.render.progress import ProgressDisplay
from workbench.types.checking import describe, plain, refuse_unknown
from workbench.types.errors import InputError, TooLargeError, UnavailableError
from workbench.types.interrupts import uninterrupted, with_cleanup
from workbench.types.options import LaunchOptions
from workbench.types.records import Progress
from workbench.types.requests import CompletionRequest, EngineCommand, PoolRequest

Result = TypeVar("Result")

_NOT_VARIED = ("name", "keep", "idle")
_UNLOAD_S = 30


def settings_of(vary: object) -> list[dict[str, Any]]:
    """Return each combination of the values that `vary` gives for launch options."""
    if vary is None:
        return [{}]
    if not (isinstance(vary, Mapping) and vary):
        raise InputError("vary must be a mapping such as {'max_batch': [4, 8]}.", option="vary")
    refuse_unknown(
        map(str, vary), [name for name in describe(LaunchOptions) if name not in _NOT_VARIED], " to vary"
    )
    lists: list[Any] = [
        list(values) if isinstance(values, range) else plain(values) for values in vary.values()
    ]
    for name, values in zip(vary, lists, strict=True):
        if not (isinstance(values, list) and values):
            raise InputError(f"vary needs a list of values for {name}.", option="vary")
    return [dict(zip(vary, values, strict=True)) for values in product(*lists)]


class Variants:
    """Variants launches one variant of a model at a time, unlisted, so that no client or cell finds it.

    If a variant needs the model's memory, the model is unloaded, and `restore` loads it again.
    """

    def __init__(self, original: Deployment, settings: list[dict[str, Any]], bar: ProgressDisplay) -> None:
        if original.plan.remote or original.plan.live_model or not original.has_own_engine:
            what = (
                "attached"
                if original.plan.remote
                else "a model object"
                if original.has_own_engine
                else "an adapter"
            )
            raise InputError(
                f"vary launches a model's files anew, and {original.name} is {what}.",
                "Launch the variants yourself, and give them as a list.",
                option="vary",
            )
        self._original, self._bar, self._has_unloaded = original, bar, False
        for setting in settings:
            request = self._request(setting)
            check_early(request.source, request.options)

    def run(self, setting: dict[str, Any], work: Callable[[Deployment], Result]) -> Result:
        """Launch a variant, call `work` with it, and stop it."""
        self._bar.show(Progress("Planning"))
        with translate_os_errors():
            if self._original.plan.device != "cpu":  # there the plan sizes the KV cache by what is free
                self._unload()
            try:
                plan = (request := self._request(setting)).choose()[0]
            except TooLargeError:
                self._unload()
                plan = (request := self._request(setting)).choose()[0]
            variant = Deployment(self._original.name, request.planner.download(plan, self._bar.show))

        def launch_and_work() -> Result:
            uninterrupted(variant.start)
            variant.await_ready(self._bar.show)
            return work(variant)

        return with_cleanup(launch_and_work, variant.stop)

    def restore(self) -> None:
        """Have the model load again, if it was unloaded. Requests wait for that."""
        original = self._original
        if self._has_unloaded and original.state == "ready":
            original.send_command(EngineCommand.STAY_LOADED)
        if self._has_unloaded and original.state == "idle":
            task = original.info.task if original.info else "generate"
            request = (
                CompletionRequest(prompt="Hi", origin="trial", generate=False, echo=True)
                if task == "generate"
                else PoolRequest(texts=["Hi"], query="Hi" if task == "rerank" else None, origin="trial")
            )
            waiting.wait(original, original.submit(request))

    def _request(self, setting: dict[str, Any]) -> LaunchRequest:
        plan = self._original.plan
        own = {name: value for name, value in pinned_options(plan).items() if name not in _NOT_VARIED}
        if "adapter" in setting:
            own.pop("adapter_revision", None)
        options = {name: value for name, value in (own | setting).items() if value is not None}
        return LaunchRequest(plan.checkpoint.source, options | {"name": uuid4().hex})

    def _unload(self) -> None:
        original, deadline = self._original, time.monotonic() + _UNLOAD_S
        if original.state == "ready" and not original.is_used_elsewhere:
            self._has_unloaded = True
            original.send_command(EngineCommand.UNLOAD)
            while original.state == "ready":
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"A variant needs the memory of {original.name}, which is in use.",
                        "Try again when its requests have ended.",
                    )
                self._bar.show(Progress("Unloading it, to make room for a variant"))
                time.sleep(0.05)
