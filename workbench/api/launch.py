"""Source -> Plan -> Engine."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypedDict, Unpack

from msgspec.structs import replace

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.model import Model
from workbench.engines import registry
from workbench.engines.external.arguments import has_flag
from workbench.planning import hub
from workbench.planning import source as sources
from workbench.planning.prepare import check_early, prepare
from workbench.render.progress import ProgressBar
from workbench.types.errors import LaunchError, innermost
from workbench.types.options import DType, LaunchOptions, check_options
from workbench.types.plan import Hardware, Plan, Remote
from workbench.types.sizes import parse_bytes

_launching = threading.Lock()  # each plan must see the memory that the one before it took


class LaunchArguments(TypedDict, total=False):
    name: str | None
    engine: str
    in_kernel: bool | None
    device: str | None
    dtype: DType | None
    quantize: Literal["4bit", "8bit"] | None
    context: int | None
    memory: str | int | None
    kv_tokens: int | None
    max_batch: int | None
    max_step_tokens: int | None
    prefix_cache: bool
    gpu_layers: int | None
    tensor_parallel: int | None
    python: str | os.PathLike[str] | None
    engine_arg: str | Sequence[str] | None


def launch(source: str | os.PathLike[str], **options: Unpack[LaunchArguments]) -> Model:
    """Run a model from a Hub id, a folder or a GGUF file, and return it once it has generated.

    Options: name, engine, in_kernel, device, dtype, quantize, context, memory, kv_tokens, max_batch,
    max_step_tokens, prefix_cache, gpu_layers, tensor_parallel, python, engine_arg. A running model of the
    same name is reused if its options and files are unchanged, and replaced otherwise.
    """
    try:
        return _launch(source, check_options(LaunchOptions, options))
    except OSError as error:
        raise LaunchError(
            f"A file cannot be used ({innermost(error)}).", "Check its path and its permissions."
        ) from None


def _launch(source: object, settings: LaunchOptions) -> Model:
    origin = sources.normalise(source)
    name = settings.name or sources.default_name(origin)
    memory = parse_bytes(settings.memory) if settings.memory else None
    settings = replace(settings, name=name, in_kernel=settings.in_kernel or None, memory=memory)
    kind = check_early(origin, settings)
    with starting(name) as bar:
        with_code = has_flag(settings.engine_arg, "--trust-remote-code")
        checkpoint = sources.fetch(
            origin, bar.show, prefer_gguf=bool(kind and kind.reads_gguf), with_code=with_code
        )
        previous = running.named(name)
        old = previous._deployment if previous and previous.status == "ready" else None
        plan = old.plan if old else None
        if previous and isinstance(plan, Plan) and (plan.options, plan.checkpoint) == (settings, checkpoint):
            running.register(previous)
            return previous
        return deploy(name, prepare(checkpoint, settings, partial(_after_stopping, old)), bar)


def downloaded_models() -> list[str]:
    return hub.cached_ids()


def engine_names() -> list[str]:
    return registry.names()


@contextmanager
def starting(name: str) -> Iterator[ProgressBar]:
    bar = ProgressBar(name)
    try:
        with _launching:
            yield bar
    finally:
        bar.close()


def deploy(name: str, plan: Plan | Remote, bar: ProgressBar) -> Model:
    if previous := running.named(name):
        previous.stop()  # only now: a launch that cannot be planned leaves it running
    deployment = Deployment(name, plan)
    model = Model(deployment)
    running.register(model)
    deployment.start(bar.show)
    return model


def _after_stopping(old: Deployment | None, machine: Hardware) -> Hardware:
    if not (old and old.info and isinstance(plan := old.plan, Plan) and plan.devices):
        return machine
    # On a CPU, only the part of our own KV cache that has been used takes memory.
    is_lazy = plan.device == "cpu" and plan.engine in ("transformers", "mlx")
    freed = ((old.info.weights_bytes or plan.weights_bytes) + (0 if is_lazy else plan.kv_bytes)) // len(
        plan.devices
    )
    used = {device.id for device in plan.devices}
    cpu, *gpus = (
        replace(device, free_bytes=min(device.free_bytes + freed, device.total_bytes or 2**63))
        if device.id in used
        else device
        for device in (machine.cpu, *machine.accelerators)
    )
    return replace(machine, cpu=cpu, accelerators=tuple(gpus))
