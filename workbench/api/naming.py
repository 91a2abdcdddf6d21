"""Give a model a default name that no running model of another source has."""

from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from workbench.api import running
from workbench.api.deployment import Deployment


def choose_name(usual: str, qualified: Iterable[str], is_same: Callable[[Deployment], bool]) -> str:
    """Return the name under which the same source is running already, or else the first that is free."""
    taken = {model.name: model._deployment for model in running.models()}
    names = [usual, *qualified, *(f"{usual}-{number}" for number in range(2, len(taken) + 2))]
    if own := [name for name in names if name in taken and is_same(taken[name])]:
        return own[0]
    return next(name for name in names if name not in taken or taken[name].state == "failed")


def with_folders(parts: list[tuple[str, str]]) -> list[str]:
    """Return longer names for a model, or for a model and its adapter, each given as a source and its name.

    The folder or the owner goes before a name, as in run2-checkpoint-500. The adapter's is tried first.
    """
    plain = [name for _, name in parts]
    names = []
    for depth in (1, 2):
        for at, (source, name) in reversed(list(enumerate(parts))):
            if folders := [folder for folder in PurePosixPath(source).parent.parts[-depth:] if folder != "/"]:
                names.append("+".join([*plain[:at], "-".join([*folders, name]), *plain[at + 1 :]]))
    return names
