"""Source -> Plan -> Engine."""

import os
import threading
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from msgspec.structs import replace

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.planning import hardware, hub
from workbench.planning import source as sources
from workbench.planning.facts import read_facts
from workbench.planning.planner import make_plan
from workbench.render.progress import ProgressBar
from workbench.types.options import DType, LaunchOptions, check_options
from workbench.types.plan import Hardware
from workbench.types.sizes import parse_bytes

_launching = threading.Lock()  # each plan must see the memory that the one before it took


class LaunchArguments(TypedDict, total=False):
    name: str | None
    engine: Literal["auto", "transformers"]
    in_kernel: bool | None
    device: str | None
    dtype: DType | None
    context: int | None
    memory: str | int | None
    kv_tokens: int | None
    max_batch: int | None
    max_step_tokens: int | None
    prefix_cache: bool


def launch(source: str | os.PathLike[str], **options: Unpack[LaunchArguments]) -> Model:
    """Run a model from a Hub id or a folder, and return it once it has generated its first tokens.

    Options: name, engine, in_kernel, device, dtype, context, memory, kv_tokens, max_batch, max_step_tokens,
    prefix_cache. A running model of the same name is reused if its options and files are unchanged, and
    replaced otherwise.
    """
    settings = check_options(LaunchOptions, options)
    origin = sources.normalise(source)
    settings = replace(
        settings,
        name=settings.name or Path(origin).name,
        in_kernel=bool(settings.in_kernel),
        memory=parse_bytes(settings.memory) if settings.memory else None,
    )
    bar = ProgressBar(str(settings.name))
    try:
        with _launching:
            return _launch(origin, settings, bar)
    finally:
        bar.close()


def downloaded_models() -> list[str]:
    return hub.cached_ids()


def _launch(source: str, options: LaunchOptions, bar: ProgressBar) -> Model:
    name = str(options.name)
    checkpoint = sources.fetch(source, bar.show)
    previous = running.named(name)
    old = previous._deployment if previous and previous.status == "ready" else None
    if previous and old and (old.options, old.plan.checkpoint) == (options, checkpoint):
        running.register(previous)
        return previous

    machine = hardware.detect(cpu_only=options.device == "cpu")
    plan = make_plan(
        checkpoint,
        read_facts(Path(checkpoint.folder)),
        _after_stopping(old, machine) if old else machine,
        options,
        tune=os.environ.get("WORKBENCH_TUNING") != "off",
    )
    if previous:
        previous.stop()  # only now: a launch that cannot be planned leaves it running
    deployment = Deployment(name, plan, options)
    model = Model(deployment)
    running.register(model)
    deployment.start(bar.show)
    return model


def _after_stopping(old: Deployment, machine: Hardware) -> Hardware:
    assert old.info is not None
    # On a CPU, only the part of the KV cache that has been used takes memory.
    freed = old.info.weights_bytes + (0 if old.info.device == "cpu" else old.info.kv_bytes)
    cpu, *gpus = (
        replace(device, free_bytes=device.free_bytes + freed * (device.id == old.info.device))
        for device in (machine.cpu, *machine.accelerators)
    )
    return replace(machine, cpu=cpu, accelerators=tuple(gpus))
