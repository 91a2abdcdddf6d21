"""Make a Plan for each engine from a source and this machine.

No weights are downloaded until one is chosen.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from workbench.engines import environments, identity, registry
from workbench.engines.external.arguments import engine_arguments, has_flag
from workbench.engines.specs.built_in import LLAMA_CPP
from workbench.engines.specs.spec import EngineSpec
from workbench.planning.choice import candidates, check_engine, check_supported, suits_machine
from workbench.planning.draft import Draft
from workbench.planning.machine import hardware, versions
from workbench.planning.metadata.architectures import check_architecture
from workbench.planning.metadata.config import read_metadata
from workbench.planning.metadata.folder import Folder
from workbench.planning.metadata.gguf import read_gguf_metadata
from workbench.planning.sizing import replicas, spreading
from workbench.planning.sizing.alternatives import PlanFunction, with_fallbacks, with_remedies
from workbench.planning.sizing.precision import needed_extra
from workbench.planning.sizing.sizes import make_plan
from workbench.planning.sources import gguf_names
from workbench.planning.sources.adapters import open_adapter
from workbench.planning.sources.engine_folder import for_engines, misreading
from workbench.planning.sources.files import Files
from workbench.planning.sources.source import Source, names_gguf
from workbench.types.errors import Failure, LaunchError, TooLargeError, WorkbenchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Hardware, ModelMetadata, Plan
from workbench.types.records import Progress

_NO_FAILURES: Mapping[str, WorkbenchError] = {}
_NO_GPU = Failure.of(LaunchError("It finds no GPU."))


def check_early(source: str, options: LaunchOptions) -> None:
    """Raise the errors that can be found without reading the model."""
    engine_arguments(options.engine_arg)
    if options.ray and not options.is_split_over_ray and not environments.has_extra("ray"):
        raise LaunchError(
            "Ray is not installed.", "Run: %llm install ray. Its version must be the cluster's."
        )
    name = LLAMA_CPP.name if options.engine == "auto" and names_gguf(source) else options.engine
    if name != "auto":
        check_supported(spec := registry.find(name), options)
        if not options.ray:
            environments.require(spec, options.python)


class LaunchPlanner:
    """A LaunchPlanner reads one model's metadata, and plans its launch on any engine.

    `adjust` returns the hardware as it will be by the time that the model loads. Without `can_wait`, a hub
    that is slow to answer counts as unreachable.
    """

    def __init__(
        self,
        source: str,
        options: LaunchOptions,
        adjust: Callable[[Hardware], Hardware] = lambda same: same,
        *,
        can_wait: bool = True,
    ) -> None:
        self._options = options
        with_code = options.trust_remote_code or has_flag(options.engine_arg, "--trust-remote-code")
        found = Source(source, options.hub, options.revision, with_code=with_code, can_wait=can_wait)
        self._adapter = (
            open_adapter(options.adapter, options.hub, options.adapter_revision, can_wait=can_wait)
            if options.adapter
            else None
        )
        self._draft = Draft(options.draft, options, can_wait=can_wait) if options.draft else None
        self._files = cache(lambda prefer_gguf: found.files(prefer_gguf=prefer_gguf))
        self._folder = cache(self._read_folder)
        self._python = cache(lambda spec: environments.require(spec, options.python))
        self._machine = cache(
            lambda spec: adjust(hardware.detect(spec, self._python(spec), cpu_only=options.device == "cpu"))
        )

    @property
    def metadata(self) -> ModelMetadata:
        return self._metadata(self._files_for(self._options.engine).is_gguf)

    def check_readable(self) -> None:
        """Raise any error that lies in the model itself, whatever the engine."""
        self._metadata(self._files_for(self._options.engine).is_gguf)

    def is_current(self, plan: Plan) -> bool:
        """Return whether a running model's files and engine version are the ones that are there now."""
        if plan.loads_on_ray_nodes:
            return self.other_source(plan) is None
        parts = zip((plan.checkpoint, plan.adapter), self._checkpoints(self._options.engine), strict=True)
        is_same = all(identity.is_same(old, new) for old, new in parts if old and new)
        if plan.draft and self._draft:
            is_same &= identity.is_same(plan.draft.checkpoint, self._draft.files.checkpoint)
        if plan.options.ray:
            return is_same
        return is_same and plan.version == self._installed(registry.find(plan.engine))[1]

    def other_source(self, plan: Plan) -> str | None:
        """Return the source, if any, that holds another model here than where a plan for Ray was made."""
        parts = zip(plan.checkpoints, self._all_files(plan.engine), strict=False)
        return next((old.source for old, now in parts if old.stamps != now.portable_checkpoint.stamps), None)

    def download_bytes(self, engine: str) -> int:
        return sum(files.download_bytes for files in self._all_files(engine))

    def choose(self, failures: Mapping[str, WorkbenchError] = _NO_FAILURES) -> tuple[Plan, str]:
        """Return the plan that a launch runs, and the reason for its engine.

        `failures` has the error of each engine that was tried, and did not load the model.
        """
        notes = [f"{name} was tried first. {error}" for name, error in failures.items()]
        refusals: dict[EngineSpec, WorkbenchError] = {}
        for spec, reason in (listed := self._candidates()):
            if spec.name in failures:
                continue
            try:
                plan = self._plan_for(spec.name)
                if plan.device == "cpu" and spec is not listed[-1][0]:  # it was preferred for its GPU
                    raise (self._machine(spec).unused_gpu or _NO_GPU).error()
            except WorkbenchError as error:
                refusals[spec] = error
                continue
            for other, refusal in refusals.items():
                why = self._explain({other: refusal})
                notes.append(
                    f"{other.name} is passed over. {why if isinstance(why, TooLargeError) else why.cause}"
                )
            return _apply_to_all(plan, lambda p: replace(p, notes=(*notes, *p.notes))), reason
        raise self._explain(refusals)

    def next_plan(self, failures: Mapping[str, WorkbenchError]) -> Plan | None:
        """Return the plan of the engine that takes over from those that failed, if `auto` has one left."""
        if any(spec.name not in failures for spec, _ in self._candidates()):
            with suppress(WorkbenchError):
                return self.choose(failures)[0]
        return None

    def plan_for(self, engine: str) -> Plan:
        """Return the plan for one engine.

        Raise a WorkbenchError that says why, if it cannot run the model.
        """
        try:
            return self._plan_for(engine)
        except TooLargeError as error:
            raise self._explain({registry.find(engine): error}) from None

    def _candidates(self) -> list[tuple[EngineSpec, str]]:
        is_gguf = self._files_for(self._options.engine).is_gguf
        return candidates(self._options, self.metadata, is_gguf=is_gguf, suits_machine=self._suits_machine)

    def _explain(self, refusals: Mapping[EngineSpec, WorkbenchError]) -> WorkbenchError:
        """Return the one error for these engines' refusals. A lack of memory comes with what would fit."""
        too_large = {spec: error for spec, error in refusals.items() if isinstance(error, TooLargeError)}
        last = list(refusals.values())[-1]
        if not too_large or "%llm install" in last.remedy:  # that engine lacks only a package
            return last
        spec, error = next(iter(too_large.items()))
        files = self._files_for(spec.name)
        return with_remedies(
            error,
            {each: self._plan_function(each, files) for each in too_large},
            self._sized_metadata(files),
            self._options,
            gguf_names.sizes_by_quantization(files.repository.sizes) if files.is_gguf else {},
        )

    def _plan_for(self, engine: str) -> Plan:
        spec, files, options = registry.find(engine), self._files_for(engine), self._options
        metadata = self._metadata(files.is_gguf)
        check_engine(spec, options, metadata, is_gguf=files.is_gguf)
        if self._draft:
            self._draft.check(files, metadata)
        if options.ray:
            self._folder(files.is_gguf).check(spec)
            adapter = self._adapter.portable_checkpoint if self._adapter else None
            plan = replicas.on_ray(files.portable_checkpoint, metadata, options, spec)
            own_python = self._python(spec) if plan.uses_ray_executor else None
            return _apply_to_all(plan, lambda p: replace(p, adapter=adapter, python=own_python))
        python = self._python(spec)
        package, version = self._installed(spec)
        check_architecture(spec, package, version, metadata, options)
        forced = self._folder(files.is_gguf).check(spec)
        if options.in_kernel:
            versions.check_fresh(spec)
        plan = self._sized(spec, files, metadata)
        if self._draft:
            plan = _apply_to_all(plan, self._draft.beside)
        _check_extra(plan, spec, metadata)
        if not options.force:
            for part in self._all_files(engine):
                part.check_disk()
        notes = (*filter(None, (part.repository.note for part in self._all_files(engine))), *forced)
        adapter = self._checkpoints(engine)[1]
        python_used = python if spec.server else None
        return _apply_to_all(
            plan,
            lambda p: replace(p, python=python_used, version=version, adapter=adapter, notes=notes + p.notes),
        )

    def download(self, plan: Plan, on_progress: Callable[[Progress], None]) -> Plan:
        """Download what is missing, and return the same plan with its files in place."""
        if plan.loads_on_ray_nodes:  # each node fetches its own
            return plan
        has_downloaded = bool(self.download_bytes(plan.engine))
        for files in self._all_files(plan.engine):
            files.download(on_progress)
        if has_downloaded:
            self._folder(plan.checkpoint.is_gguf).check(registry.find(plan.engine))
        base, own = self._checkpoints(plan.engine)
        if plan.uses_ray_executor and (why := misreading(base) or (own and misreading(own, base))):
            raise LaunchError(f"{why}, and the other nodes would misread it.", "Correct that on every node.")
        if plan.options.hosts:  # the others compare their copies with it
            base = replace(base, stamps=identity.content_stamps(base))
        if self._draft:
            plan = _apply_to_all(plan, self._draft.in_place)
        checkpoint, adapter = for_engines(base), own and for_engines(own, base)
        return _apply_to_all(plan, lambda p: replace(p, checkpoint=checkpoint, adapter=adapter))

    def _read_folder(self, is_gguf: bool) -> Folder:
        files = self._files(is_gguf)
        metadata = (read_gguf_metadata if is_gguf else read_metadata)(files)
        return Folder(files, metadata, self._adapter, self._options)

    def _metadata(self, is_gguf: bool) -> ModelMetadata:
        return self._folder(is_gguf).metadata

    def _installed(self, spec: EngineSpec) -> tuple[Path | None, str | None]:
        package = environments.locate(spec.module, self._python(spec)) if spec.module else None
        return package, environments.version_of(spec, package)

    def _sized(self, spec: EngineSpec, files: Files, metadata: ModelMetadata) -> Plan:
        if not spec.is_sized:
            if (self._options.replicas or 1) > 1:
                raise LaunchError(
                    f"{spec.name} chooses its own devices, so they cannot be divided.", "Use --ray."
                )
            return Plan(
                checkpoint=files.checkpoint,
                engine=spec.name,
                options=self._options,
                num_parameters=metadata.num_parameters,
            )
        return with_fallbacks(
            self._plan_function(spec, files), self._sized_metadata(files), self._options, spec
        )

    def _plan_function(self, spec: EngineSpec, files: Files) -> PlanFunction:
        checkpoint, tune, machine = files.checkpoint, hardware.is_tuning_on(), self._machine(spec)

        def plan(metadata: ModelMetadata, options: LaunchOptions) -> Plan:
            def on(share: Hardware, own: LaunchOptions) -> Plan:
                return make_plan(
                    checkpoint, metadata, share, own, spec, tune=tune, only=hardware.chosen_fast_paths()
                )

            return replicas.divide(on, machine, options, spec)

        return plan

    def _sized_metadata(self, files: Files) -> ModelMetadata:
        metadata, hosts = self._metadata(files.is_gguf), self._options.hosts
        if self._draft:
            return self._draft.added_to(metadata)
        return spreading.share_of_this_host(metadata, hosts) if hosts else metadata

    def _files_for(self, engine: str) -> Files:
        files = self._files(engine != "auto" and registry.find(engine).reads_gguf)
        return self._files(files.is_gguf)  # one object for each format

    def _all_files(self, engine: str) -> list[Files]:
        return [
            self._files_for(engine),
            *filter(None, [self._adapter, self._draft.files if self._draft else None]),
        ]

    def _checkpoints(self, engine: str) -> tuple[Checkpoint, Checkpoint | None]:
        return self._files_for(engine).checkpoint, self._adapter.checkpoint if self._adapter else None

    def _suits_machine(self, spec: EngineSpec) -> bool:
        return not self._options.ray and suits_machine(spec)  # this machine says nothing about Ray's nodes


def _check_extra(plan: Plan, spec: EngineSpec, metadata: ModelMetadata) -> None:
    extra = (
        plan.devices and not plan.is_packed and needed_extra(spec, metadata, plan.devices[0], plan.options)
    )
    if extra and not environments.has_extra(extra):
        what = "--quantize" if plan.options.quantize else f"Loading {plan.quantization} weights"
        raise LaunchError(
            f"{what} on {spec.name} needs {extra}.",
            f"Run: %llm install {extra}. Or launch a GGUF version, which llama.cpp runs.",
        )


def _apply_to_all(plan: Plan, change: Callable[[Plan], Plan]) -> Plan:
    """Apply `change` to a plan, its replicas and its fallbacks."""
    each = tuple(map(change, plan.replicas))
    return replace(
        change(plan), replicas=each, fallback=_apply_to_all(plan.fallback, change) if plan.fallback else None
    )
