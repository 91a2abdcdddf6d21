"""Plan several models together, so that none is downloaded unless all fit, and then launch them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from workbench.api.commands.attach import attach
from workbench.api.commands.launch import LaunchRequest, launch_with_progress
from workbench.api.inputs.files import translate_os_errors
from workbench.planning.launch_planner import check_early
from workbench.render.progress import ProgressBar
from workbench.types.errors import Failure, InputError, TooLargeError, WorkbenchError
from workbench.types.plan import Plan

_LEAST_KV_TOKENS = 4096


@dataclass(frozen=True)
class Launch:
    """A Launch holds the arguments of `workbench.launch`, and the sources of its adapters by their names."""

    source: str
    options: dict[str, Any]
    adapters: dict[str, str]


@dataclass(frozen=True)
class Attachment:
    """An Attachment holds the arguments of `workbench.attach`."""

    url: str
    options: dict[str, Any]


class LaunchGroup:
    """A LaunchGroup plans its models as it is made. Each then leaves room for those after it."""

    def __init__(self, models: list[Launch | Attachment]) -> None:
        self._models = models
        self._needs: list[Counter[str]] = []  # the least memory of each, by device
        self._names: list[str] = []
        for model in models:
            self._needs.append(self._plan(model) if isinstance(model, Launch) else Counter())
        names = [*self._names, *(m.options.get("name") for m in models if isinstance(m, Attachment))]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"Two models are called {twice[0]}.", "Give each a name of its own.")

    def launch(self) -> None:
        for index, model in enumerate(self._models):
            if isinstance(model, Attachment):
                attach(model.url, **model.options)
                continue
            later = sum(self._needs[index + 1 :], Counter[str]())
            launched = launch_with_progress(model.source, model.options, ProgressBar, later)
            for name, source in model.adapters.items():
                launched.with_adapter(source, name=name)

    def _plan(self, model: Launch) -> Counter[str]:
        taken = sum(self._needs, Counter[str]())
        try:
            with translate_os_errors():
                request = LaunchRequest(model.source, model.options, taken)
                check_early(request.source, request.options)
                plan = request.choose()[0]
        except WorkbenchError as error:
            beside = (
                f", beside {', '.join(self._names)}" if taken and isinstance(error, TooLargeError) else ""
            )
            name = model.options.get("name", model.source)
            raise replace(Failure.of(error), cause=f"{name}{beside}: {error.cause}").error() from None
        self._names += [request.name, *model.adapters]
        return Counter() if request.reusable else _least_memory(plan)


def _least_memory(plan: Plan) -> Counter[str]:
    """Return what a plan takes of each device with a small KV cache, or with the one that was asked for."""
    options = plan.options
    kv_tokens = min(plan.kv_tokens, options.kv_tokens or options.context or _LEAST_KV_TOKENS)
    spare = plan.kv_bytes * (plan.kv_tokens - kv_tokens) // max(1, plan.kv_tokens)
    # A cache takes at most half of what is free, unless its size was asked for.
    needed = plan.memory_bytes - spare + (0 if options.kv_tokens else plan.cache_bytes - spare)
    return Counter({device.id: needed // len(plan.devices) for device in plan.devices})
