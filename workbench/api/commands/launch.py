"""Source -> Plan -> Engine."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Unpack

from msgspec.structs import replace

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import LaunchArguments
from workbench.api.inputs.files import explaining_files
from workbench.api.model import Model
from workbench.engines import registry
from workbench.engines.daemon import sockets
from workbench.planning.launch_planner import LaunchPlanner, check_early
from workbench.planning.live_models import LiveModelPlanner, is_object, normalize_live_model
from workbench.planning.normalization import normalize_launch
from workbench.render.failure import fold_logs_below_errors
from workbench.render.progress import ProgressBar, ProgressDisplay
from workbench.types.checking import check_options
from workbench.types.errors import InputError
from workbench.types.live_model import LiveModel
from workbench.types.options import LaunchOptions
from workbench.types.plan import Hardware, Plan
from workbench.types.records import Progress

_launching = threading.Lock()  # each plan must see the memory that the one before it took


def launch(source: str | os.PathLike[str] | Any, **options: Unpack[LaunchArguments]) -> Model:
    """Run a model from a Hub id, a folder or a GGUF file, and return it once it has passed a self-test.

    Options: name, engine, in_kernel, device, dtype, quantize, context, memory, kv_tokens, max_batch,
    max_step_tokens, prefix_cache, speculate, gpu_layers, tensor_parallel, pipeline_parallel, hosts, replicas,
    ray, threads, python, engine_arg, revision, hub, adapter, trust_remote_code, tool_format,
    processor_kwargs, max_frames, force, keep, idle, record. A running model of the same name is reused if its
    options and files are unchanged, and replaced otherwise.

    `source` may also be a transformers or PEFT model, with its `tokenizer`. Its weights are not copied.
    """
    return launch_with_progress(source, options, ProgressBar)


def launch_with_progress(
    source: object, options: Mapping[str, object], make_display: Callable[[str], ProgressDisplay]
) -> Model:
    """`watch` is given the model's name. Its watcher may raise KeyboardInterrupt, to give the launch up."""
    with explaining_files():
        request = LaunchRequest(source, options)
        check_early(request.source, request.options)
        with starting(request.name, make_display) as bar, ExitStack() as claims:
            bar.show(Progress("Planning"))
            if request.options.keep:
                claims.enter_context(sockets.claim(request.name))
            if model := request.reusable:
                running.register(model)
                model._deployment.await_ready(bar.show)
                return model
            plan, _ = request.choose()
            bar.show_notes(plan.notes)
            return deploy(request.name, request.planner.download(plan, bar.show), bar)


class LaunchRequest:
    """A source and its options, beside what is running. `plan` and `launch` both decide by this."""

    def __init__(self, source: object, options: Mapping[str, object]) -> None:
        given = dict(options)
        tokenizer = given.pop("tokenizer", None)
        for name in ("device", "hosts"):
            if isinstance(several := given.get(name), list | tuple):
                given[name] = ",".join(map(str, several))
        self._live_model: LiveModel | None = None
        if is_object(source):
            self._live_model, self.options = normalize_live_model(
                source, tokenizer, check_options(LaunchOptions, given)
            )
            self.source = f"object:{self.options.name}"
        else:
            self.source, self.options = normalize_launch(source, check_options(LaunchOptions, given))
            if tokenizer is not None:
                raise InputError(
                    "A tokenizer goes only with a model object.", "Leave it out: files have their own."
                )
        self.name = str(self.options.name)

    @cached_property
    def planner(self) -> LaunchPlanner | LiveModelPlanner:
        old = self._previous._deployment if self._previous else None
        if self._live_model:
            return LiveModelPlanner(self._live_model, self.options, partial(_after_stopping, old))
        return LaunchPlanner(
            self.source, self.options, partial(_after_stopping, old), can_wait=not self._same_plan
        )

    @cached_property
    def reusable(self) -> Model | None:
        return self._previous if self._same_plan and self.planner.is_current(self._same_plan) else None

    @cached_property
    def _same_plan(self) -> Plan | None:
        """The running model's, if it was asked for in the same words."""
        model = self._previous
        if model and model.status != "failed" and not (plan := model._deployment.plan).remote:
            if any(replica.engine_status.state == "failed" for replica in model._deployment.replicas):
                return None
            asked = (plan.checkpoint.source, replace(plan.options, force=self.options.force))
            return plan if asked == (self.source, self.options) else None
        return None

    def choose(self) -> tuple[Plan, str]:
        if self.reusable:
            plan, info = self.reusable._deployment.plan, self.reusable._deployment.info
            while plan.fallback and info and info.dtype != plan.dtype:
                plan = plan.fallback
            return plan, "it is running so already"
        if self.options.keep and self._previous and self._previous._deployment.is_used_elsewhere:
            raise InputError(
                f"Another kernel uses a kept model called {self.name}, with other settings or files.",
                f"Choose another name with --name, or end that one for both: %llm stop {self.name}",
            )
        return self.planner.choose()

    @cached_property
    def _previous(self) -> Model | None:
        return running.named(self.name)


def engine_names() -> list[str]:
    return registry.names()


@contextmanager
def starting(
    name: str, make_display: Callable[[str], ProgressDisplay] = ProgressBar
) -> Iterator[ProgressDisplay]:
    fold_logs_below_errors()
    bar = make_display(name)
    try:
        with _launching:
            yield bar
    finally:
        bar.close()


def deploy(name: str, plan: Plan, bar: ProgressDisplay) -> Model:
    running.release_name(name)  # only now: a launch that cannot be planned leaves the old model running
    deployment = Deployment(name, plan)
    model = Model(deployment)
    running.register(model)
    deployment.start(bar.show)
    return model


def _after_stopping(old: Deployment | None, machine: Hardware) -> Hardware:
    if not (old and old.pids and old.info and (plan := old.plan).devices):
        return machine
    if old.is_used_elsewhere:  # it keeps running, so nothing is freed
        return machine
    # On a CPU, only the part of our own KV cache that has been used takes memory.
    is_lazy = plan.device == "cpu" and registry.find(plan.engine).allocates_kv_lazily
    weights = 0 if plan.live_model else old.info.weights_bytes or plan.weights_bytes
    held = weights + (0 if is_lazy else plan.kv_bytes)
    freed = (held + (0 if plan.in_kernel else plan.runtime_bytes)) // len(plan.devices)
    used = {device.id for device in plan.devices}
    cpu, *gpus = (
        replace(device, free_bytes=min(device.free_bytes + freed, device.total_bytes or 2**63))
        if device.id in used
        else device
        for device in (machine.cpu, *machine.accelerators)
    )
    return replace(machine, cpu=cpu, accelerators=tuple(gpus))
