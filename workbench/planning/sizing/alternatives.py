"""Find other plans for the same model: one that would fit, and ones in a wider dtype."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from workbench.engines.specs.spec import EngineSpec
from workbench.types.errors import TooLargeError, WorkbenchError
from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import ModelMetadata, Plan

PlanFunction = Callable[[ModelMetadata, LaunchOptions], Plan]


def with_alternatives(
    plan: PlanFunction,
    metadata: ModelMetadata,
    options: LaunchOptions,
    spec: EngineSpec,
    gguf_sizes: dict[str, int],
) -> Plan:
    """Return the plan with its fallbacks in wider dtypes, or raise a TooLargeError that says what would fit.

    `gguf_sizes` holds the sizes of the repository's other quantizations.
    """
    try:
        chosen = plan(metadata, options)
    except TooLargeError as error:
        remedy = error.remedy or _what_would_fit(plan, metadata, options, spec, gguf_sizes)
        raise TooLargeError(error.cause, f"{remedy} --force launches it anyway.") from None
    if options.dtype or "dtype" not in spec.options or chosen.checkpoint.is_gguf:
        return chosen
    return replace(chosen, fallback=_wider(plan, spec, metadata, chosen))


def _attempt(
    plan: PlanFunction, metadata: ModelMetadata, options: LaunchOptions, **changes: Any
) -> Plan | None:
    with suppress(WorkbenchError):
        return plan(metadata, replace(options, **changes))
    return None


def _wider(plan: PlanFunction, spec: EngineSpec, metadata: ModelMetadata, narrow: Plan) -> Plan | None:
    dtypes: list[DType] = [] if narrow.dtype == "float32" else ["float32"]
    if narrow.dtype == "float16" and narrow.devices[0].fast_bfloat16:
        dtypes.insert(0, "bfloat16")
    elif narrow.dtype == "float16" and spec.emulates_bfloat16:
        dtypes.append("bfloat16")  # emulated, and slow; but it has the range, in the same memory
    for dtype in dtypes:
        if wider := _attempt(plan, metadata, narrow.options, dtype=dtype):
            is_last = dtype == dtypes[-1]
            wider = replace(wider, options=narrow.options)
            return wider if is_last else replace(wider, fallback=_wider(plan, spec, metadata, wider))
    return None


def _what_would_fit(
    plan: PlanFunction,
    metadata: ModelMetadata,
    options: LaunchOptions,
    spec: EngineSpec,
    gguf_sizes: dict[str, int],
) -> str:
    changes: dict[str, dict[str, Any]] = {
        "a higher --memory": {"memory": None},
        "the automatic dtype": {"dtype": None},
        **{f"--tensor-parallel {count}": {"tensor_parallel": count} for count in (2, 4, 8)},
        **{
            f"--quantize {bits}": {"quantize": bits} for bits in ("8bit", "4bit") if not metadata.quantization
        },
        "--device cpu": {"device": "cpu", "gpu_layers": None, "tensor_parallel": None},
    }
    fitting: dict[str, str] = {}  # the mildest change of each option
    for words, change in changes.items():
        if (name := next(iter(change))) in spec.options and _attempt(plan, metadata, options, **change):
            fitting.setdefault(name, words)
    for tag in sorted(gguf_sizes, key=lambda tag: -gguf_sizes[tag]):
        if _attempt(plan, replace(metadata, stored_bytes=gguf_sizes[tag]), options):
            fitting.setdefault("file", f"its :{tag} file")
    if share := next(
        (n / 20 for n in range(19, 0, -1) if _attempt(plan, _shrunk(metadata, n / 20), options)), 0
    ):
        size = metadata.num_parameters * share
        fitting["size"] = "a model of up to " + (
            f"{size / 1e9:.1f}B" if size >= 1e9 else f"{size / 1e6:.3g}M"
        )
        fitting["size"] += " parameters"
    if not fitting:
        return "Stop another model, or choose a much smaller one."
    return f"What would fit: {'; '.join(fitting.values())}."


def _shrunk(metadata: ModelMetadata, share: float) -> ModelMetadata:
    sizes = (
        "num_parameters",
        "embedding_parameters",
        "head_parameters",
        "expert_parameters",
        "vision_parameters",
        "stored_bytes",
    )
    return replace(metadata, **{name: int(getattr(metadata, name) * share) for name in sizes})
