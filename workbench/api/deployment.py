"""A name, and the engine that serves it. Faces work with this; users get its Model."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Literal

from workbench.api.prompts import to_messages, to_prompt
from workbench.api.reply import tokens_per_second
from workbench.api.stream import Stream
from workbench.engines import registry
from workbench.engines.base import Engine
from workbench.engines.stream import EventStream
from workbench.engines.telemetry import Telemetry
from workbench.render.cards import engine_facts
from workbench.types.errors import ContextLengthError, Failure, UnavailableError, WorkbenchError
from workbench.types.options import Sampling, check_options
from workbench.types.plan import Plan, Remote
from workbench.types.records import EngineInfo, Progress
from workbench.types.requests import ChatRequest, CompletionRequest, Request

_TRIAL_TOKENS = 8


class Deployment:
    """The engine can be replaced; the name and the telemetry stay."""

    def __init__(self, name: str, plan: Plan | Remote) -> None:
        self.name = name
        self.plan = plan
        self.source = plan.checkpoint.source if isinstance(plan, Plan) else plan.model
        self.created = time.time()
        self.telemetry = Telemetry()
        self.info: EngineInfo | None = None
        self.trial_speed: float | None = None
        self._engine: Engine | None = None
        self._launch_failure: Failure | None = None
        self._stopped = False

    @property
    def status(self) -> Literal["loading", "ready", "failed", "stopped"]:
        if self._stopped:
            return "stopped"
        if self.problem:
            return "failed"
        return "ready" if self.info else "loading"

    @property
    def problem(self) -> str | None:
        engine = self._engine
        failure = self._launch_failure or (engine.failure if engine else None)
        return failure.message if failure and not self._stopped else None

    @property
    def pid(self) -> int | None:
        engine = self._engine
        return engine.pid if engine and not engine.failure else None

    @property
    def place(self) -> str:
        if isinstance(self.plan, Remote):
            return f"at {self.plan.address.url}"
        if self.plan.in_kernel:
            return "in this process"
        return f"in {'a server' if self.plan.python else 'a worker'}, process {self.pid}" if self.pid else ""

    @property
    def can_chat(self) -> bool:
        return self.info is not None and "chat" in self.info.capabilities

    def start(self, on_progress: Callable[[Progress], None]) -> None:
        """Load the model, and call it ready only once it has generated."""
        self._launch_failure = self.info = None
        plan = self.plan
        self.telemetry.log(
            f"Launching {plan.checkpoint.path} on {plan.engine}"
            if isinstance(plan, Plan)
            else f"Attaching {plan.model} at {plan.address.url}"
        )
        try:
            engine = self._engine = registry.start(plan, self.telemetry)
            while not wait([engine.loaded], timeout=0.1).done:
                on_progress(self.telemetry.progress or Progress("Starting"))
            info = engine.loaded.result()
            on_progress(Progress("Trial generation"))
            self.trial_speed = _trial(engine, info)
        except WorkbenchError as error:
            self._launch_failure = Failure.of(error)
            self._close_engine()
            raise
        except BaseException:
            self.stop()
            raise
        self.info = info
        self.telemetry.log("\n  ".join(["Ready", *map(": ".join, engine_facts(info).items()), *info.notes]))

    def stop(self) -> None:
        self._stopped = True
        self._close_engine()

    def chat(
        self, prompt: object, options: Mapping[str, object], *, origin: str, system: object = None
    ) -> EventStream:
        sampling = check_options(Sampling, options)
        return self.submit(
            ChatRequest(messages=to_messages(prompt, system), sampling=sampling, origin=origin)
        )

    def complete(self, prompt: object, options: Mapping[str, object], *, origin: str) -> EventStream:
        sampling = check_options(Sampling, options)
        return self.submit(CompletionRequest(prompt=to_prompt(prompt), sampling=sampling, origin=origin))

    def submit(self, request: Request) -> EventStream:
        engine, status = self._engine, self.status
        if engine is None or status != "ready":
            remedy = {"loading": "Wait until it is ready.", "stopped": "Launch it again to use it."}.get(
                status
            )
            state = "has failed" if status == "failed" else f"is {status}"
            raise UnavailableError(f"{self.name} {state}.", remedy or self.problem or "")
        return engine.submit(request)

    def _close_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()


def _trial(engine: Engine, info: EngineInfo) -> float | None:
    """Generate a few tokens the way that a user's request would. Returns their speed."""
    settings: dict[str, Any] = {
        "sampling": Sampling(max_tokens=_TRIAL_TOKENS, ignore_eos="ignore_eos" not in info.unsupported),
        "origin": "trial",
        "reuse_prefix": "reuse_prefix" in info.unsupported,
    }
    if "chat" in info.capabilities:
        with suppress(ContextLengthError):  # a tiny context can still complete
            chat = ChatRequest(messages=to_messages("Hello"), **settings)
            return tokens_per_second(Stream(engine.submit(chat)).reply)
    return tokens_per_second(Stream(engine.submit(CompletionRequest(prompt="Hello", **settings))).reply)
