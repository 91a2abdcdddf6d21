"""This module chooses which of the transformers runners a plan needs."""

from workbench.engines.batching.pooling.runner import PoolingRunner
from workbench.engines.batching.runner import Runner
from workbench.engines.runners.transformers.live.runner import load_shared_weights_runner
from workbench.engines.runners.transformers.loading.load import load_runner
from workbench.engines.runners.transformers.pooling.runner import TransformersPoolingRunner
from workbench.engines.telemetry.store import Telemetry
from workbench.types.plan import Plan


def load(plan: Plan, telemetry: Telemetry) -> Runner | PoolingRunner:
    """Load the plan's model, and return its runner."""
    if plan.pooling:
        return TransformersPoolingRunner(plan, telemetry)
    if plan.live_model:
        return load_shared_weights_runner(plan, telemetry)
    return load_runner(plan, telemetry)
