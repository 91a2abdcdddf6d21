"""The registry finds an engine's spec by name, among ours and those that other packages add."""

from importlib.metadata import entry_points

from workbench.engines.external.server_engine import ServerEngine
from workbench.engines.specs.built_in import LLAMA_CPP, MLX, SGLANG, TRANSFORMERS, VLLM, spec_of_server
from workbench.engines.specs.spec import EngineSpec
from workbench.types.errors import InputError, LaunchError, innermost, suggest

BUILT_IN = {spec.name: spec for spec in (TRANSFORMERS, LLAMA_CPP, MLX, VLLM, SGLANG)}
_GROUP = "workbench.engines"


def names() -> list[str]:
    """Return the name of every engine, ours first."""
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=_GROUP).names)]))


def find(name: str) -> EngineSpec:
    """Return an engine's spec. Raise InputError if there is none, and LaunchError if it cannot be loaded."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    for entry in entry_points(group=_GROUP, name=name):
        try:
            return _spec_of_entry(name, entry.load())
        except Exception as error:
            raise LaunchError(
                f"The engine {name} cannot be loaded from {entry.value} ({innermost(error)}).",
                "Upgrade or remove the package that adds it.",
            ) from None
    raise InputError(f"There is no engine {name}.", suggest(name, names()), option="engine")


def _spec_of_entry(name: str, entry: object) -> EngineSpec:
    """Return the spec of a loaded entry point.

    The public way is a ServerEngine subclass. A whole spec is how the tests add a runner to every process.
    """
    if isinstance(entry, EngineSpec):
        return entry
    if not (callable(entry) and isinstance(server := entry(), ServerEngine)):
        raise TypeError("it is no subclass of workbench.ServerEngine")
    return spec_of_server(name, server)
