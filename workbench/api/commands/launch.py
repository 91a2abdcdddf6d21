"""`workbench.launch` resolves a source, plans it, downloads it and starts its engine."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Unpack

from msgspec.structs import replace

from workbench.api import naming, running
from workbench.api.commands.claims import Claim
from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import LaunchArguments
from workbench.api.inputs.files import translate_os_errors
from workbench.api.model import Model
from workbench.api.model_info import pinned_options
from workbench.engines import registry
from workbench.engines.base import STOPPED
from workbench.engines.daemon import discovery
from workbench.planning.launch_planner import LaunchPlanner, check_early
from workbench.planning.live_models import LiveModelPlanner, is_object, normalize_live_model
from workbench.planning.normalization import normalize_launch
from workbench.planning.sources.source import default_name
from workbench.render.progress import ProgressBar, ProgressDisplay
from workbench.types.checking import check_options
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.interrupts import uninterrupted
from workbench.types.live_model import LiveModel
from workbench.types.options import LaunchOptions
from workbench.types.plan import Hardware, Plan
from workbench.types.records import Progress

_NOTHING: Mapping[str, int] = {}


def launch(source: str | os.PathLike[str] | Any, **options: Unpack[LaunchArguments]) -> Model:
    """Plan, download and load a model, and return it once it has passed a self-test.

    A running model of the same name is reused if its options and files are unchanged, and is replaced
    otherwise. A model of another source is replaced only if you give its `name`. `workbench.plan` takes the
    same arguments, and shows what this would do. All options are keywords, and None leaves the choice to the
    plan.

    Args:
        source: A Hub id or URL, a folder written by `save_pretrained`, or a GGUF file. It may also be a
            transformers or PEFT model object, whose weights are then shared and not copied.
        tokenizer: The tokenizer of a model object. Other sources bring their own.
        name: What commands and HTTP clients call the model. By default, the source's last part, with its
            folder or its owner before it if another running model has that name.
        engine: "auto" (the default), "transformers", "llama.cpp", "mlx", "vllm", "sglang", or an engine that
            a package adds.
        in_kernel: Run the engine on a thread of this process. By default it gets a process of its own.
        device: "cpu", "mps", "cuda", "cuda:N", a list of CUDA devices, or "gpu:N" for llama.cpp's other GPUs.
            By default, the GPU with the most free memory, or else the CPU.
        dtype: "float32", "bfloat16" or "float16". By default, float32 on a CPU if that fits, and a 16-bit
            type otherwise.
        quantize: "4bit" or "8bit", to quantize the weights as they load. By default they stay as stored.
        context: The most tokens in a prompt plus its reply. By default, the model's own limit, or what the KV
            cache holds if that is less.
        memory: A cap on the weights plus the KV cache, such as "8GB" or a number of bytes. By default, the KV
            cache takes at most half of the memory that the weights leave free.
        kv_tokens: The size of the KV cache, in tokens. By default, as far as memory allows, `max_batch` full
            contexts on CUDA, and elsewhere 32,768 tokens or one context, whichever is more.
        max_batch: The most requests that run at once. By default, 64 on CUDA and 32 elsewhere, or as many as
            have room for a recurrent state; 256 for an embedding or reranking model.
        max_step_tokens: The most tokens in one forward pass. By default, 2,048 on CUDA, 512 on MPS and 256 on
            a CPU; more for an embedding or reranking model.
        prefix_cache: Reuse the KV cache of shared prefixes. True by default.
        speculate: Use speculative decoding, with draft tokens from earlier text. The reply is the same. False
            by default.
        draft: A smaller model of the same vocabulary, as a Hub id or a folder, that proposes tokens for
            speculative decoding. The reply is the same.
        gpu_layers: The layers that llama.cpp puts on the GPU. By default, all that fit.
        tensor_parallel: The number of GPUs that vLLM or SGLang splits the model over.
        pipeline_parallel: The number of stages that vLLM divides the layers into.
        hosts: The IP addresses of the Macs that share an MLX model, this one first.
        replicas: The number of engines that share the requests, up to 256. By default there is one engine.
        ray: The address of a Ray cluster to run on, as `ray.init` takes it. By default all runs here.
        threads: The CPU cores of each replica, on transformers and llama.cpp. By default, its share of the
            physical cores.
        python: The interpreter that has vLLM or SGLang installed, if `workbench.install` did not do that.
        engine_arg: A text or a list of texts to add to the command line of vLLM or SGLang.
        revision: A branch, tag or commit of the repository. By default, its main branch.
        hub: Where an id is looked up: "huggingface" (the default) or "modelscope".
        adapter: A PEFT LoRA adapter to apply, as a folder or a Hub id.
        adapter_revision: A branch, tag or commit of the adapter's repository.
        trust_remote_code: Download and run the Python code that comes with the model. False by default.
        tool_format: How the model writes tool calls, such as "hermes", "llama3" or "mistral". By default it
            is recognized from the chat template.
        processor_kwargs: Settings for a vision model's processor. By default, the model's own.
        max_frames: The frames sampled from a video, from 2 to 64. By default, 8.
        truncate: Have an embedding or reranking model cut off what it cannot read, unless a request says
            otherwise. By default such a text is refused.
        force: Launch although the plan's checks of memory, disk space or architecture fail, or the model
            repeats one token in the self-test. False by default.
        keep: Let the model outlive the kernel, so that the same launch finds it again after a restart. It
            ends when stopped, or after 30 minutes in which no kernel has it. False by default.
        idle: Unload the model after this long without a request, such as "10m" or a number of seconds. The
            next request loads it again. By default it stays loaded.
        record: Hold recent prompts and replies in memory, for the dashboard. True by default.

    Returns:
        The model, ready for requests.

    Raises:
        WorkbenchError: An option is unknown or wrong (the error is then also a ValueError), or the model
            cannot be found, does not fit the memory, fails to load or fails its self-test.

    Example:
        >>> model = workbench.launch("HuggingFaceTB/SmolLM2-360M-Instruct", context=4096)
        >>> print(model.ask("Why is the sky blue?"))
    """
    return launch_with_progress(source, options, ProgressBar)


def launch_with_progress(
    source: object,
    options: Mapping[str, object],
    make_display: Callable[[str], ProgressDisplay],
    reserved: Mapping[str, int] = _NOTHING,
) -> Model:
    """Launch as `launch` does, and report the progress to the display that `make_display(name)` returns.

    The display may raise KeyboardInterrupt to abandon the launch. `reserved` has the bytes of each device
    that it leaves to other models.
    """
    with translate_os_errors():
        model = None
        while model is None:
            try:
                request = LaunchRequest(source, options, reserved)
            except InputError:
                running.note_launch(source if isinstance(source, str) else type(source).__name__)
                raise
            running.note_launch(request.name)
            check_early(request.source, request.options)
            claim = Claim(request.name, make_display(request.name), is_kept=request.options.keep)
            model = claim.run(partial(_launch, request, claim))
        return model


def _launch(request: "LaunchRequest", claim: Claim) -> Model | None:
    """Reuse or start the model. Return None if another launch has come between, so that it is planned anew.

    If `auto` chose the engine and that cannot load the model, go on to the next.
    """
    if claim.has_waited:
        return None
    (bar := claim.bar).show(Progress("Planning"))
    if model := request.reusable:
        running.register(model)
        model._deployment.await_ready(bar.show)
        return model
    plan, planner, failures = request.choose()[0], request.planner, dict[str, WorkbenchError]()
    while True:
        bar.show_notes(plan.notes)
        plan = planner.download(plan, bar.show)
        if not claim.reserve(plan):
            return None
        try:
            return deploy(request.name, plan, bar)
        except WorkbenchError as error:
            failures[plan.engine] = error
            if error.cause == STOPPED.cause or (next_plan := planner.next_plan(failures)) is None:
                raise
            plan = next_plan


class LaunchRequest:
    """A LaunchRequest holds a normalized source and its options, and relates them to the running models.

    `plan` and `launch` both decide through it, so they cannot disagree.
    """

    def __init__(
        self, source: object, options: Mapping[str, object], reserved: Mapping[str, int] = _NOTHING
    ) -> None:
        given, self._reserved = dict(options), reserved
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
            if given.get("name") is None:
                self.options = replace(self.options, name=self._own_name())
        self.name = str(self.options.name)

    def _own_name(self) -> str:
        def is_same(other: Deployment) -> bool:
            plan = other.plan
            sources = (plan.checkpoint.source, plan.options.adapter, plan.options.hub)
            return not plan.remote and sources == (self.source, self.options.adapter, self.options.hub)

        parts = [(source, default_name(source)) for source in (self.source, self.options.adapter) if source]
        return naming.choose_name(str(self.options.name), naming.with_folders(parts), is_same)

    @cached_property
    def planner(self) -> LaunchPlanner | LiveModelPlanner:
        if self._live_model:
            return LiveModelPlanner(self._live_model, self.options, self._as_it_will_be)
        return LaunchPlanner(self.source, self.options, self._as_it_will_be, can_wait=not self._same_plan)

    def _as_it_will_be(self, machine: Hardware) -> Hardware:
        """Return the hardware once the model of this name has stopped, less what is reserved."""
        changes = Counter(_freed_by(self._previous._deployment) if self._previous else {})
        changes.subtract(self._reserved)
        cpu, *gpus = (
            replace(
                device,
                free_bytes=max(0, min(device.free_bytes + changes[device.id], device.total_bytes or 2**63)),
            )
            if changes[device.id]
            else device
            for device in (machine.cpu, *machine.accelerators)
        )
        return replace(machine, cpu=cpu, accelerators=tuple(gpus))

    @cached_property
    def reusable(self) -> Model | None:
        """Return the running model of this name, if its options and files are unchanged."""
        return self._previous if self._same_plan and self.planner.is_current(self._same_plan) else None

    @cached_property
    def _same_plan(self) -> Plan | None:
        """Return the running model's plan, if it is healthy and had the same source and options."""
        model = self._previous
        if (
            model
            and model.status != "failed"
            and model._deployment.has_own_engine
            and not (plan := model._deployment.plan).remote
        ):
            if any(replica.engine_status.state == "failed" for replica in model._deployment.replicas):
                return None
            asked = replace(plan.options, force=self.options.force)
            is_same = self.options in (asked, replace(asked, **pinned_options(replace(plan, options=asked))))
            return plan if is_same and plan.checkpoint.source == self.source else None
        return None

    def choose(self) -> tuple[Plan, str]:
        """Return the plan that a launch would follow, and the reason for its engine."""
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
        if self.options.keep:
            own = self._previous._deployment.daemon if self._previous else None
            discovery.check_none_is_silent(self.name, own.path if own else None)
        return self.planner.choose()

    @cached_property
    def _previous(self) -> Model | None:
        return running.named(self.name)


def engine_names() -> list[str]:
    return registry.names()


def deploy(name: str, plan: Plan, bar: ProgressDisplay) -> Model:
    """Start a planned model under `name`, in place of any that has the name, and wait until it is ready.

    An interrupt stops it again.
    """
    model = Model(deployment := Deployment(name, plan))
    if (old := running.named(name)) and (what := _other_model(old._deployment.plan, plan)):
        deployment.notes.append(f"It replaces {what}, which had this name.")

    def replace_and_start() -> None:
        running.register(model)  # first, so that no client finds the name unknown
        if old:
            running.release(old)  # only now: a launch that cannot be planned leaves the old model running
        deployment.start()

    try:
        uninterrupted(replace_and_start)
        deployment.await_ready(bar.show)
    except BaseException:
        if deployment.state != "failed":  # that one stays listed, with its log
            deployment.stop()
        raise
    deployment.log_ready()
    return model


def _other_model(old: Plan, new: Plan) -> str | None:
    """Describe the model of the plan `old`, unless that is the model of `new`."""

    def describe(plan: Plan) -> str:
        if plan.remote:
            return f"{plan.remote.model} at {plan.remote.address.url}"
        revision = f" at {plan.options.revision}" if plan.options.revision else ""
        return plan.checkpoint.path if plan.live_model else plan.source + revision

    if old.live_model and new.live_model:
        return None if old.live_model.model is new.live_model.model else "another object"
    return None if describe(old) == describe(new) else describe(old)


def _freed_by(old: Deployment) -> dict[str, int]:
    """Estimate the bytes of each device that come free when a model stops."""
    if not (old.pids and old.info and (plan := old.plan).devices):
        return {}
    if old.is_used_elsewhere:  # it keeps running
        return {}
    # On a CPU, only the part of our own KV cache that has been used takes memory.
    is_lazy = plan.device == "cpu" and registry.find(plan.engine).allocates_kv_lazily
    weights = 0 if plan.live_model else old.info.weights_bytes or plan.weights_bytes
    held = weights + (0 if is_lazy else plan.cache_bytes)
    freed = (held + (0 if plan.in_kernel else plan.runtime_bytes)) // len(plan.devices)
    return {device.id: freed for device in plan.devices}
