"""The models launched from this process."""

import atexit
import os

from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.types.errors import UnknownModelError, suggest

_models: dict[str, Model] = {}  # in order of launch
_OWNER_PID = os.getpid()


def models() -> list[Model]:
    """The launched models that have not been stopped, oldest first."""
    return [model for model in list(_models.values()) if model.status != "stopped"]


def get(name: str | None = None) -> Model:
    """The model with this name, or with a unique prefix of it in any letter case; by default the latest."""
    return _select(name, models())


def deployments() -> list[Deployment]:
    return [model._deployment for model in models()]


def find(name: str | None, *, for_chat: bool = False) -> Deployment:
    """As `get`. Without a name, the latest model that can do the job."""
    candidates = models()
    if name is None:
        ready = [model for model in candidates if model.status == "ready"]
        candidates = (
            [model for model in ready if model._deployment.can_chat or not for_chat] or ready or candidates
        )
    return _select(name, candidates)._deployment


def find_exactly(name: str) -> Deployment:
    """By name or full source, as HTTP clients do: a guess must not reach another model."""
    known = deployments()
    by_source = [found for found in known if found.source == name]
    if matches := by_source + [found for found in known if found.name == name]:
        return matches[-1]
    raise _unknown(name, [found.name for found in known])


def named(name: str) -> Model | None:
    return _models.get(name)


def register(model: Model) -> None:
    _models.pop(model.name, None)
    _models[model.name] = model


def _select(name: str | None, candidates: list[Model]) -> Model:
    if name is None and candidates:
        return candidates[-1]
    folded = str(name).casefold()
    matches = (
        [model for model in candidates if name == model.name]
        or [m for m in candidates if folded in (m.name.casefold(), m._deployment.source.casefold())]
        or [model for model in candidates if model.name.casefold().startswith(folded)]
    )
    if len(matches) > 1:
        names = " or ".join(model.name for model in matches)
        raise UnknownModelError(f"{name!r} could be {names}.", "Give more of the name.", option="model")
    if not matches:
        raise _unknown(name, [model.name for model in candidates])
    return matches[0]


def _unknown(name: str | None, names: list[str]) -> UnknownModelError:
    if not names:
        remedy = "Start one with: %llm launch HuggingFaceTB/SmolLM2-360M-Instruct"
        return UnknownModelError("No model is running.", remedy, option="model")
    return UnknownModelError(
        f"No running model is called {name!r}.", suggest(str(name), names), option="model"
    )


@atexit.register
def _stop_all() -> None:
    if os.getpid() == _OWNER_PID:  # a forked child inherits this hook, but not the models
        for model in models():
            model.stop()
