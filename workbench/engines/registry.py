"""The engines by name, and how each is built from a Plan. Nothing heavy is imported until then."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points

import msgspec

from workbench.engines.base import Engine, Service
from workbench.engines.batching.engine import BatchingEngine, Loader
from workbench.engines.batching.pooling.runner import PoolingRunner
from workbench.engines.batching.runner import Runner
from workbench.engines.daemon.client import DaemonClient
from workbench.engines.external.gpu_servers import Sglang, Vllm
from workbench.engines.external.server_engine import ServerEngine
from workbench.engines.replicas.replica_set import ReplicaSet
from workbench.engines.rpc.messages import PROTOCOL_VERSION
from workbench.engines.supervisor.engine_supervisor import EngineSupervisor
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.worker.client import WorkerClient
from workbench.types.errors import InputError, LaunchError, innermost, suggest
from workbench.types.plan import Plan, RemoteModel
from workbench.types.records import Progress

_GROUP = "workbench.engines"
_BATCHING = {
    "in_kernel",
    "device",
    "context",
    "memory",
    "kv_tokens",
    "max_batch",
    "max_step_tokens",
    "prefix_cache",
    "speculate",
    "tool_format",
}


@dataclass(frozen=True)
class EngineSpec:
    """A runner under our scheduler, or a whole server."""

    name: str
    module: str | None  # what must be importable
    requirements: tuple[str, ...]
    options: frozenset[str]
    reads_gguf: bool = False
    load: Loader | None = None
    server: ServerEngine | None = None


@contextmanager
def _importing(plan: Plan) -> Iterator[None]:
    """In a process of our own, the collector leaves a large library alone. Walking it slows the import by a
    fifth, and later stalls the streams."""
    if plan.in_kernel:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load_transformers(plan: Plan, telemetry: Telemetry) -> Runner | PoolingRunner:
    telemetry.advance(Progress("Importing torch and transformers"))
    with _importing(plan):
        from workbench.engines.runners.transformers.live.runner import load_shared_weights_runner
        from workbench.engines.runners.transformers.loading.load import load_runner
        from workbench.engines.runners.transformers.pooling.runner import TransformersPoolingRunner

    if plan.pooling:
        return TransformersPoolingRunner(plan, telemetry)
    return load_shared_weights_runner(plan, telemetry) if plan.live_model else load_runner(plan, telemetry)


def _load_llama_cpp(plan: Plan, telemetry: Telemetry) -> Runner:
    telemetry.advance(Progress("Importing llama.cpp"))
    from workbench.engines.runners.llama_cpp.runner import LlamaCppRunner

    return LlamaCppRunner(plan, telemetry)


def _load_mlx(plan: Plan, telemetry: Telemetry) -> Runner:
    telemetry.advance(Progress("Importing MLX"))
    with _importing(plan):
        from workbench.engines.runners.mlx.pipeline import Followers
        from workbench.engines.runners.mlx.runner import MlxRunner

    if not plan.options.hosts:
        return MlxRunner(plan, telemetry)
    telemetry.advance(Progress("Waiting for the other hosts"))
    followers = Followers(plan, PROTOCOL_VERSION, telemetry.log)
    return MlxRunner(plan, telemetry, group=followers.group, followers=followers)


def _server(name: str, server: ServerEngine) -> EngineSpec:
    options = frozenset({*server.options, "python", "engine_arg"})
    return EngineSpec(
        name, server.module, tuple(server.requirements), options, server.reads_gguf, server=server
    )


_TYPED = frozenset({*_BATCHING, "dtype", "quantize", "trust_remote_code"})
_MLX = ("mlx-lm>=0.32,<0.33", "mlx>=0.32,<1" if sys.platform == "darwin" else "mlx[cpu]>=0.32,<1")
RAY_TIMEOUT_S = 30  # for a cluster's answer, and for room in it
_LLAMA_CPP = ("llama-cpp-python>=0.3.38,<0.4",)
BUILT_IN = {
    spec.name: spec
    for spec in (
        EngineSpec(
            "transformers",
            "transformers",
            ("transformers>=5.27,<6",),
            _TYPED | {"adapter", "processor_kwargs", "max_frames", "threads"},
            load=_load_transformers,
        ),
        EngineSpec(
            "llama.cpp",
            "llama_cpp",
            _LLAMA_CPP,
            frozenset({*_BATCHING, "gpu_layers", "threads"}),
            True,
            _load_llama_cpp,
        ),
        EngineSpec("mlx", "mlx_lm", _MLX, _TYPED | {"hosts"}, load=_load_mlx),
        _server("vllm", Vllm()),
        _server("sglang", Sglang()),
    )
}


def names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=_GROUP).names)]))


def find(name: str) -> EngineSpec:
    if name in BUILT_IN:
        return BUILT_IN[name]
    for entry in entry_points(group=_GROUP, name=name):
        try:
            if not isinstance(server := entry.load()(), ServerEngine):
                raise TypeError("it is no subclass of workbench.ServerEngine")
        except Exception as error:
            raise LaunchError(
                f"The engine {name} cannot be loaded from {entry.value} ({innermost(error)}).",
                "Upgrade or remove the package that adds it.",
            ) from None
        return _server(name, server)
    raise InputError(f"There is no engine {name}.", suggest(name, names()), option="engine")


def start_here(plan: Plan, telemetry: Telemetry) -> Engine:
    load = BUILT_IN[plan.engine].load
    assert load
    return BatchingEngine(plan, telemetry, load)


def start(plan: Plan | RemoteModel, telemetry: Telemetry) -> Engine:
    if isinstance(plan, Plan) and plan.replicas:
        return ReplicaSet(plan, telemetry, serve_here)
    if isinstance(plan, Plan) and plan.options.ray and not plan.uses_ray_executor:
        age = "later" if telemetry.engine_status.info else "first"
        options = msgspec.json.encode(plan.options).decode()
        bridge = ["workbench.entrypoints.ray_driver", options, str(RAY_TIMEOUT_S), age]
        return WorkerClient(plan, telemetry, bridge)
    if isinstance(plan, Plan) and find(plan.engine).load:
        return start_here(plan, telemetry) if plan.in_kernel else WorkerClient(plan, telemetry)
    from workbench.engines.external.engine import AttachedServer, ExternalEngine
    from workbench.engines.external.managed import ManagedServer

    if isinstance(plan, RemoteModel):
        return ExternalEngine(AttachedServer(plan), telemetry, is_recorded=plan.record)
    server_engine = find(plan.engine).server
    assert server_engine
    return ExternalEngine(
        ManagedServer(server_engine, plan, telemetry),
        telemetry,
        plan.max_batch,
        plan.max_queue,
        is_recorded=plan.options.record,
    )


def serve_here(plan: Plan | RemoteModel, telemetry: Telemetry) -> Service:
    return EngineSupervisor(plan, telemetry, start)


def serve(plan: Plan | RemoteModel, telemetry: Telemetry) -> Service:
    if isinstance(plan, Plan) and plan.options.keep:
        return DaemonClient.start(plan, telemetry)
    return serve_here(plan, telemetry)
