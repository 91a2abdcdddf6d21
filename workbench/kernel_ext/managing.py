"""These commands list and stop models, and show logs and the download cache."""

from typing import Any

import workbench
from workbench.kernel_ext.output import show, show_bundle
from workbench.render import cards
from workbench.render.page import printable
from workbench.types.errors import InputError
from workbench.types.units import format_bytes


def list_models() -> None:
    from workbench.api import running
    from workbench.server import serving

    rows = []
    for deployment in (model._deployment for model in running.models()):
        info = deployment.info
        facts = (
            (info.engine, info.device, info.dtype, info.context and f"{info.context:,}") if info else [""] * 4
        )
        rows.append(
            [deployment.name, deployment.shown_state, *(str(fact or "") for fact in facts), deployment.place]
        )
    if rows:
        show_bundle(cards.table(["Name", "Status", "Engine", "Device", "Type", "Context", "Runs"], rows))
    else:
        print("No model is running. Start one with %llm launch.")
    if endpoint := serving.current():
        print(f"Serving at {endpoint.url}")


def _running_endpoint() -> "workbench.Endpoint":
    from workbench.server import serving

    if endpoint := serving.current():
        return endpoint
    raise InputError("No endpoint is running.", "Start one with %llm serve.")


def stop(model: str | None = None, all: bool = False, endpoint: bool = False) -> None:
    if model and all:
        raise InputError("A model's name and --all contradict each other.", "Keep one of the two.")
    from workbench.api import running

    models = (
        running.not_of_other_kernels() if all else [workbench.get(model)] if model or not endpoint else []
    )
    if endpoint:
        _running_endpoint().stop()
        print("Stopped the endpoint.")
    for stopped in models:
        stopped.stop()
        print(f"{'Detached' if stopped._deployment.plan.remote else 'Stopped'} {stopped.name}.")


def logs(model: str | None = None, endpoint: bool = False) -> None:
    if model and endpoint:
        raise InputError("A model's name and --endpoint contradict each other.", "Keep one of the two.")
    print(
        printable((_running_endpoint() if endpoint else workbench.get(model)).logs()) or "The log is empty."
    )


def bench(models: object = None, target: dict[str, list[object]] | None = None, **options: Any) -> object:
    if models is not None and "model" in options:
        raise InputError("A model's name and --models contradict each other.", "Keep one of the two.")
    bounds: Any = target and {
        name: values[0] if len(values) == 1 else values for name, values in target.items()
    }
    return show(workbench.bench(options.pop("model", models), target=bounds, **options))


def suggest(**options: Any) -> object:
    from workbench.render.suggestions import suggestions_card

    show_bundle(suggestions_card(found := workbench.suggest(**options)))
    return found


def cache(**options: Any) -> object:
    found = workbench.cache(**options)
    rows = [
        [model, hub, format_bytes(size), f"{used:%Y-%m-%d}"]
        for model, hub, size, used, _ in found.itertuples(index=False)
    ]
    if rows:
        show_bundle(cards.table(["Model", "Hub", "Size", "Last used"], rows))
    print(f"{format_bytes(found['size_bytes'].sum())} in all." if rows else "No model is downloaded.")
    return found
