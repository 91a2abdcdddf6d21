"""From a checkpoint and this machine to a Plan."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from workbench.engines import registry
from workbench.engines.external.arguments import engine_arguments
from workbench.engines.registry import Kind
from workbench.planning import environments, hardware
from workbench.planning.choice import check_supported, choose_engine
from workbench.planning.facts import read_facts
from workbench.planning.gguf_facts import read_gguf_facts
from workbench.planning.planner import make_plan
from workbench.planning.source import names_gguf
from workbench.types.errors import LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Hardware, Plan

QUANTIZER = ("bitsandbytes>=0.50,<1", "accelerate>=1,<2")


def check_early(source: str, options: LaunchOptions) -> Kind | None:
    """The engine, if it is known already. What is wrong with it should be said before a long download."""
    engine_arguments(options.engine_arg)
    name = "llama.cpp" if options.engine == "auto" and names_gguf(source) else options.engine
    if name == "auto":
        return None
    check_supported(kind := registry.find(name), options)
    environments.require(kind, options.python)
    return kind


def prepare(
    checkpoint: Checkpoint, options: LaunchOptions, adjust: Callable[[Hardware], Hardware] = lambda same: same
) -> Plan:
    @cache
    def python_of(kind: Kind) -> str:
        return environments.require(kind, options.python)

    @cache
    def detect(kind: Kind) -> Hardware:
        return hardware.detect(kind.name, python_of(kind), cpu_only=options.device == "cpu")

    def runs_on_gpu(kind: Kind) -> bool:
        suits = hardware.has_gpu_driver() if kind.server else hardware.is_apple_silicon()
        return suits and bool(environments.interpreter(kind) and detect(kind).accelerators)

    facts = (read_gguf_facts if checkpoint.is_gguf else read_facts)(Path(checkpoint.path))
    kind = choose_engine(options, facts, is_gguf=checkpoint.is_gguf, runs_on_gpu=runs_on_gpu)
    if kind.name in registry.BUILT_IN:
        tune = os.environ.get("WORKBENCH_TUNING") != "off"
        plan = make_plan(checkpoint, facts, adjust(detect(kind)), options, kind.name, tune=tune)
    else:
        plan = Plan(checkpoint=checkpoint, engine=kind.name, options=options)
    if kind.name == "transformers" and options.quantize and not has_quantizer():
        raise LaunchError(
            "--quantize on transformers needs bitsandbytes.",
            "Run: %llm install bitsandbytes. Or launch a GGUF version of the model, which llama.cpp runs.",
        )
    return replace(plan, python=python_of(kind)) if kind.server else plan


def has_quantizer() -> bool:
    return all(map(environments.is_importable, ("bitsandbytes", "accelerate")))
