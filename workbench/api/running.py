"""This registry holds the models launched from this process, and the kept models that it has found."""

import atexit
import os
import threading
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.engines.daemon import discovery, sockets
from workbench.types.errors import InputError, UnknownModelError, suggest
from workbench.types.forks import inherited_error
from workbench.types.hosts import is_loopback
from workbench.types.interrupts import uninterrupted

_models: dict[str, Model] = {}
_ranks: dict[
    str, int
] = {}  # in order of launch. A name is never taken out to be put last: clients look it up
_next_rank = count()
_inherited: dict[str, Model] = {}  # in a forked child, its parent's
_launch_order: dict[str, None] = {}  # the name of each launch, even a failed one; the latest is last
_finding = threading.Lock()

Purpose = Literal["any", "generate", "chat", "media"]  # each implies those before it


def models() -> list[Model]:
    """List the running models.

    Returns:
        The models launched or attached here that have not been stopped, oldest first, and this user's kept
        models from other kernels. A model that has failed stays listed.
    """
    if set(sockets.paths()) - _connected_daemons():
        uninterrupted(_find_kept_models)
    return _alive()


def get(name: str | Model | None = None) -> Model:
    """Look up a running model.

    Args:
        name: The model's name or source, or a unique prefix of its name, in any letter case. The name of a
            model that has stopped is no prefix. By default, the latest model. A `Model` is returned as it is.

    Returns:
        The model.

    Raises:
        WorkbenchError: No model matches, or several do. The error is also a LookupError.
    """
    return name if isinstance(name, Model) else _select(name, _candidates(name))


def deployments() -> list[Deployment]:
    """Return the deployments that this process serves. Kept models that it has not used are left out."""
    return [model._deployment for model in _alive() if not model._deployment.is_unclaimed]


def not_of_other_kernels() -> list[Model]:
    """Return all models but the kept ones that only another kernel uses."""
    return [
        model
        for model in models()
        if not (model._deployment.is_unclaimed and model._deployment.is_used_elsewhere)
    ]


def find(name: str | Model | None, purpose: Purpose = "any") -> Deployment:
    return find_model(name, purpose)._deployment


def find_several(given: object, purpose: Purpose) -> list[Deployment]:
    """Look up one model or a list of them, each once."""
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str | Model | None) for name in names):
        raise InputError("A model, its name or a list of them is needed.", option="model")
    return list(dict.fromkeys(find(name, purpose) for name in names))


def find_model(name: str | Model | None, purpose: Purpose = "any") -> Model:
    """Look up a model as `get` does, and claim it for this kernel if it is kept.

    Without a name, take the latest of the models that best suit `purpose`.
    """
    if isinstance(name, Model):
        return name
    candidates = _candidates(name)
    if name is None:
        fitness = {model: _fitness(model._deployment, purpose) for model in candidates}
        candidates = [model for model in candidates if fitness[model] == max(fitness.values())]
    model = _select(name, candidates)
    if name is None and purpose != "any":
        _check_is_meant(model._deployment)
    if daemon := model._deployment.daemon:
        uninterrupted(daemon.hold)
    return model


def find_exactly(name: str) -> Deployment:
    """Look up a model by its exact name or source, so that an HTTP client's typo cannot reach another."""
    known = deployments()
    by_source = [found for found in known if found.source == name]
    if matches := by_source + [found for found in known if found.name == name]:
        return matches[-1]
    raise _unknown(name, [found.name for found in known])


def may_record(name: str | None) -> bool:
    """Return whether texts that were meant for this model may be kept. An unknown name may mean any model."""
    known = [model._deployment for model in _models.copy().values()]
    meant = [each for each in known if name in (each.name, each.source)] or deployments()
    return all(each.plan.options.record for each in meant)


def named(name: str) -> Model | None:
    return next((model for model in models() if model.name == name), None)


def note_launch(name: str) -> None:
    """Record that the user wants this model next, whether or not it comes to run."""
    _launch_order.pop(name, None)
    _launch_order[name] = None


def register(model: Model) -> None:
    """Make a model the latest, and claim it for this kernel if it is kept."""
    _add(model)
    note_launch(model.name)
    if daemon := model._deployment.daemon:
        uninterrupted(daemon.hold)


def release(model: Model) -> None:
    """Stop a model, or only disconnect from it if another kernel uses it."""
    deployment = model._deployment
    if deployment.daemon and deployment.is_used_elsewhere:
        deployment.daemon.leave()
    else:
        model.stop()


def purpose_of(options: Mapping[str, object]) -> Purpose:
    """Return what a model must support to take a chat with these options."""
    return "chat" if options.get("images") is None and options.get("videos") is None else "media"


def _fitness(deployment: Deployment, purpose: Purpose) -> list[bool]:
    """Return a sort key for how well a model suits `purpose`.

    An attached server is only assumed to take images, so a model that is known to take them ranks higher.
    """
    if purpose == "any":
        return [deployment.takes_requests]
    is_known = deployment.takes_media and not deployment.plan.remote
    needs = [deployment.generates, deployment.can_chat, deployment.takes_media, is_known]
    if deployment.info is None:  # it is loading or has failed, and must not be passed over for that
        needs = [
            deployment.plan.pooling is None,
            True,
            deployment.plan.has_vision,
            deployment.plan.has_vision,
        ]
    return needs[: {"generate": 1, "chat": 2, "media": 4}[purpose]]


def _check_is_meant(deployment: Deployment) -> None:
    """Refuse a model that runs elsewhere if another was launched after it: nobody sent the text there."""
    remote, names = deployment.plan.remote, list(_launch_order)
    if not (remote or deployment.plan.options.ray) or deployment.name not in names:
        return
    is_here = remote is not None and is_loopback(urlsplit(remote.address.url).hostname or "")
    for later in reversed(names[names.index(deployment.name) + 1 :]):
        other = _models.get(later)
        if not (is_here and other and not other._deployment.generates):  # an embedder cannot have been meant
            state = other.status if other else "failed"
            why = {"ready": "cannot take this request", "failed": "has failed"}.get(state, f"is {state}")
            raise UnknownModelError(
                f"The latest model, {later}, {why}, and {deployment.name} runs {deployment.place}.",
                f"To send it there, name it: --model {deployment.name}",
                option="model",
            )


def _alive() -> list[Model]:
    alive = (model for model in _models.copy().values() if model.status != "stopped")
    return sorted(alive, key=lambda model: _ranks[model.name])


def _add(model: Model) -> None:
    _ranks[model.name] = next(_next_rank)
    _models[model.name] = model


def _connected_daemons() -> set[Path]:
    daemons = (model._deployment.daemon for model in _alive())
    return {daemon.path for daemon in daemons if daemon and daemon.is_connected}


def _find_kept_models() -> None:
    """List other kernels' kept models. One takes the place of a kept model whose daemon was lost."""
    with _finding:
        for daemon in discovery.find_all(_connected_daemons()):
            assert daemon.plan
            found = Model(Deployment(str(daemon.plan.options.name), daemon.plan, daemon))
            own = next((model._deployment for model in _alive() if model.name == found.name), None)
            if own and (own.daemon is None or own.daemon.is_connected):
                daemon.leave()
            else:
                _add(found)


def _candidates(name: str | None) -> list[Model]:
    """Return the models to choose from. Without a name, unclaimed kept models are a last resort."""
    own = [model for model in _alive() if not model._deployment.is_unclaimed]
    if name is None:
        return own or not_of_other_kernels()
    return models()


def _select(name: str | None, candidates: list[Model]) -> Model:
    if name is None and candidates:
        return candidates[-1]
    if name in _inherited.keys() - _models.keys() or (_inherited and name is None):
        raise inherited_error(name or "The running model")
    folded = str(name).casefold()
    matches = [model for model in candidates if name == model.name] or [
        m for m in candidates if folded in (m.name.casefold(), m._deployment.source.casefold())
    ]
    if not matches and any(folded == former.casefold() for former in (*_models, *list(_launch_order)[-1:])):
        raise UnknownModelError(f"{name} is not running.", "Launch it again to use it.", option="model")
    matches = matches or [model for model in candidates if model.name.casefold().startswith(folded)]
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
    for model in _alive():
        if not model._deployment.daemon:
            model.stop()


def _forget_in_child() -> None:
    global _finding
    _finding = threading.Lock()
    _inherited.update(_models)
    _models.clear()
    _launch_order.clear()


os.register_at_fork(after_in_child=_forget_in_child)
