"""From a Plan to an Engine."""

from collections.abc import Callable

from workbench.engines.base import Engine
from workbench.engines.batching.engine import BatchingEngine
from workbench.engines.batching.runner import Runner
from workbench.engines.telemetry import Telemetry
from workbench.engines.worker.client import WorkerEngine
from workbench.types.plan import Plan
from workbench.types.records import Progress


def _load_transformers(plan: Plan, telemetry: Telemetry) -> Runner:
    telemetry.advance(Progress("Importing torch and transformers"))
    from workbench.engines.runners.transformers.loading import load_runner

    return load_runner(plan, telemetry)


_RUNNERS: dict[str, Callable[[Plan, Telemetry], Runner]] = {"transformers": _load_transformers}


def start_here(plan: Plan, telemetry: Telemetry) -> Engine:
    return BatchingEngine(plan, telemetry, _RUNNERS[plan.engine])


def start(plan: Plan, telemetry: Telemetry) -> Engine:
    return start_here(plan, telemetry) if plan.in_kernel else WorkerEngine(plan, telemetry)
