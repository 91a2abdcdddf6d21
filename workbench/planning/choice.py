"""Which engine runs a checkpoint."""

from collections.abc import Callable

from workbench.engines import registry
from workbench.engines.registry import Kind
from workbench.types.checking import as_flag
from workbench.types.errors import InputError, LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Facts

_OF_GENERATORS = {"kv_tokens", "prefix_cache", "speculate", "tool_format", "adapter"}
_OF_VISION = {"processor_kwargs", "max_frames"}


def check_able(kind: Kind, options: LaunchOptions, facts: Facts, *, is_gguf: bool) -> None:
    if facts.pooling and kind.name != "transformers":
        raise LaunchError(
            f"Embedding and reranking models are not launched on {kind.name}.", "Use --engine transformers."
        )
    if is_gguf and not kind.reads_gguf and not kind.name == options.engine == "vllm":
        raise LaunchError(
            f"Workbench does not run GGUF files on {kind.name}.",
            "Use --engine llama.cpp, or the model's safetensors version.",
        )
    if kind.reads_gguf and not is_gguf:
        raise LaunchError(
            f"{kind.name} runs only GGUF files.", "Launch a GGUF version of the model, as REPOSITORY:Q4_K_M."
        )
    if _is_mlx(facts) and kind.name != "mlx":
        raise LaunchError(
            f"These weights are quantised for MLX, which {kind.name} cannot read.", "Use --engine mlx."
        )
    if options.quantize and facts.quantization:
        raise InputError(
            f"These weights are already stored as {facts.quantization}.", "Leave out --quantize."
        )
    check_supported(kind, options)
    _check_suits(options, facts)


def _check_suits(options: LaunchOptions, facts: Facts) -> None:
    unfit = {
        "an embedding or reranking model": _OF_GENERATORS if facts.pooling else set(),
        "a model that reads only text": set() if facts.has_vision else _OF_VISION,
    }
    for what, names in unfit.items():
        if name := min(options.given.keys() & names, default=None):
            raise InputError(f"{as_flag(name)} does not apply to {what}.", "Leave it out.")


def check_supported(kind: Kind, options: LaunchOptions) -> None:
    if name := min(options.given.keys() - kind.options, default=None):
        able = [other.name for other in registry.BUILT_IN.values() if name in other.options]
        raise InputError(
            f"{as_flag(name)} does not apply to {kind.name}.",
            f"Leave it out, or use {' or '.join(able)}.",
        )


def _is_mlx(facts: Facts) -> bool:
    return (facts.quantization or "").startswith("MLX")


def candidates(
    options: LaunchOptions, facts: Facts, *, is_gguf: bool, runs_on_gpu: Callable[[Kind], bool]
) -> list[tuple[str, str]]:
    """The engines to try, each with the reason for it. `runs_on_gpu` says whether one is installed and
    finds a GPU of its own kind."""
    if options.engine != "auto":
        return [(options.engine, "you asked for it")]
    if is_gguf:
        return [("llama.cpp", "the weights are a GGUF file")]
    if _is_mlx(facts):
        return [("mlx", "the weights are quantised for MLX")]
    if facts.pooling:
        return [
            (
                "transformers",
                "it is an embedding model" if facts.pooling.task == "embed" else "it is a reranker",
            )
        ]
    asked, kinds = options.given.keys(), registry.BUILT_IN
    if options.hosts:
        return [("mlx", "--hosts needs it")]
    if name := min(asked & (kinds["vllm"].options - kinds["transformers"].options), default=None):
        return [("vllm", f"{as_flag(name)} needs a server")]
    for kind, reason in (
        (kinds["vllm"], "it is the fastest on a GPU"),
        (kinds["mlx"], "it is made for this Mac"),
    ):
        if kind.name == "mlx" and facts.has_vision:  # mlx-lm would read only its text
            continue
        if options.device != "cpu" and asked <= kind.options and runs_on_gpu(kind):
            return [(kind.name, reason), ("transformers", f"{kind.name} cannot run this model")]
    return [("transformers", "it is the default for weights in this format")]
