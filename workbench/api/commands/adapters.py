"""`Model.with_adapter` adds a LoRA to a running model's engine."""

import json
import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from workbench.api import naming, running
from workbench.api.adapter_deployment import AdapterDeployment
from workbench.api.deployment import Deployment
from workbench.api.inputs.files import translate_os_errors
from workbench.api.model import Model
from workbench.api.stream import raise_unless_finished
from workbench.api.tasks.scoring import run_each
from workbench.engines import identity
from workbench.engines.internals import internals_of
from workbench.planning.lora import UnmergedLora
from workbench.planning.sources.source import default_name
from workbench.render.progress import ProgressBar
from workbench.types.checking import check_options
from workbench.types.errors import InputError, TooLargeError
from workbench.types.interrupts import uninterrupted
from workbench.types.options import LaunchOptions, Sampling
from workbench.types.plan import Checkpoint
from workbench.types.requests import CompletionRequest
from workbench.types.units import format_bytes


def with_adapter(base: Deployment, given: object, name: object) -> Model:
    _check_base(base)
    chosen = check_options(LaunchOptions, {"name": name}).name
    try:
        with translate_os_errors():
            lora = UnmergedLora(given, base.plan.options.hub)
            return _add(base, lora, chosen or _default_name(base, lora.source))
    except InputError as error:
        if error.option != "with_adapter":
            raise
        source = "BASE" if base.live_model else base.plan.checkpoint.source
        raise InputError(
            f"{given} cannot share the engine of {base.name}. {error.cause}",
            error.remedy or f"Launch it on its own: workbench.launch({source!r}, adapter={str(given)!r})",
        ) from None


def _check_base(base: Deployment) -> None:
    base.check_takes_requests()
    assert base.info
    internals_of(base.info, "with_adapter")
    if base.plan.adapter:
        raise InputError(f"{base.name} has an adapter already.", "Call with_adapter on the model without it.")
    if base.plan.options.ray:
        raise InputError("with_adapter cannot reach a Ray cluster's nodes.", "Launch it with --adapter.")


def _default_name(base: Deployment, source: str) -> str:
    own = default_name(source)
    longer = [f"{base.name}+{name}" for name in naming.with_folders([(source, own)])]
    return naming.choose_name(
        f"{base.name}+{own}", longer, lambda other: other.source == f"{base.source}+{source}"
    )


def _add(base: Deployment, lora: UnmergedLora, name: str) -> Model:
    old = running.named(name)
    if old and not isinstance(old._deployment, AdapterDeployment):
        raise InputError(f"A launched model is already called {name}.", "Choose another name.", option="name")
    _check_memory(base, lora, name)
    with closing(ProgressBar(name)) as bar:
        checkpoint = lora.download(bar.show)
    if not base.plan.options.force:
        lora.check_against(_config_of(base))
    # A trainer overwrites and deletes its checkpoints, and a restarted worker must load the same weights.
    adapter, copy = lora.as_adapter(name), _copy_of(checkpoint)
    deployment = AdapterDeployment(base, replace(adapter, file=copy.weights[0]), copy, lora.num_bytes)
    trial = CompletionRequest(prompt="Hi", sampling=Sampling(max_tokens=1, temperature=0), origin="trial")
    try:
        run_each(deployment, [trial], lambda events: raise_unless_finished(events[-1]))
        uninterrupted(partial(_register, model := Model(deployment), old))
    except BaseException:
        deployment.stop()
        raise
    return model


def _config_of(base: Deployment) -> dict[str, Any]:
    if base.live_model:
        return dict(base.live_model.base.config.to_dict())
    file = Path(base.plan.checkpoint.folder, "config.json")
    return json.loads(file.read_bytes()) if file.exists() else {}  # a running model outlives its files


def _register(model: Model, old: Model | None) -> None:
    running.register(model)
    if old:
        old.stop()


def _copy_of(checkpoint: Checkpoint) -> Checkpoint:
    folder = Path(tempfile.mkdtemp(prefix="workbench-adapter-"))
    try:
        copies = {
            name: Path(shutil.copyfile(Path(checkpoint.folder, name), folder / name))
            for name in checkpoint.stamps
            if "/" not in name
        }
    except BaseException:
        shutil.rmtree(folder)
        raise
    weights = (str(folder / Path(checkpoint.weights[0]).name),)
    files = tuple(map(str, copies.values()))
    return replace(
        checkpoint,
        path=str(folder),
        folder=str(folder),
        files=files,
        weights=weights,
        stamps=identity.stamps_of(copies),
    )


def _check_memory(base: Deployment, lora: UnmergedLora, name: str) -> None:
    """Refuse an adapter beyond the launch's cap or the host's memory. A GPU's limit shows in the trial."""
    plan = base.plan
    needed = lora.num_bytes * max(1, len(plan.replicas))
    others = sum(each.num_bytes for each in base.adapters if each.name != name)
    room = psutil.virtual_memory().available if plan.uses_host_memory else needed
    if isinstance(cap := plan.options.memory, int):
        room = min(room, cap - plan.weights_bytes - plan.cache_bytes - others)
    if needed > room and not plan.options.force:
        raise TooLargeError(
            f"{lora.source} takes {format_bytes(needed)}, "
            f"and {base.name} has room for {format_bytes(max(0, room))}.",
            "Stop another adapter, or launch the model with a lower --kv-tokens.",
        )
