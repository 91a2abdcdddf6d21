"""ModelInfo says exactly what a running model is."""

from dataclasses import dataclass
from typing import Any

from workbench.api.deployment import Deployment
from workbench.types.checking import changed
from workbench.types.plan import Plan


@dataclass(frozen=True)
class ModelInfo:
    """A ModelInfo describes a model as it runs. What its engine does not report is None.

    Attributes:
        source: The Hub id or the path. For an attached model, the server's name for it.
        revision: The commit on the Hugging Face Hub, or None for any other source.
        engine: The engine's name.
        device: Where it runs, such as "cuda:0".
        dtype: The type of its arithmetic.
        context: The most tokens in a prompt plus its reply.
        options: The options of its launch that differ from their defaults.
    """

    source: str
    revision: str | None
    engine: str | None
    device: str | None
    dtype: str | None
    context: int | None
    options: dict[str, Any]


def info_of(deployment: Deployment) -> ModelInfo:
    plan, info = deployment.plan, deployment.info
    loaded = (info.engine, info.device, info.dtype, info.context) if info else (plan.engine, None, None, None)
    return ModelInfo(plan.checkpoint.source, plan.checkpoint.commit, *loaded, changed(plan.options))


def pinned_options(plan: Plan) -> dict[str, Any]:
    """Return the options that launch the same files again, even after their repositories have changed."""
    parts = {"revision": plan.checkpoint, "adapter_revision": plan.adapter}
    commits = {
        name: part.commit
        for name, part in parts.items()
        if part and part.commit and not part.source.startswith("/")
    }
    return commits | changed(plan.options) | commits
