"""Whether an installed engine knows a model's architecture.

Asking the library would take seconds of imports, so this looks for the name in the files that list them. It
errs on the side of yes: the engine then has the last word.
"""

from pathlib import Path

from workbench.types.errors import LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import ModelMetadata

_LISTS = {
    "transformers": "models/auto/*.py",
    "mlx": "utils.py",
    "llama.cpp": "lib/libllama.*",
}


def check_architecture(
    engine: str, package: Path | None, version: str | None, metadata: ModelMetadata, options: LaunchOptions
) -> None:
    if options.force or package is None or _is_known(engine, package, metadata.model_type):
        return
    cause = f"{engine} {version or ''}".strip() + f" does not know the architecture {metadata.model_type!r}."
    upgrade = f"%llm install {engine} --upgrade"
    if not metadata.has_own_code or engine != "transformers":
        other = "Try --engine transformers. Or upgrade" if engine == "mlx" else "Upgrade"
        raise LaunchError(cause, f"{other} it: {upgrade}")
    if metadata.has_vision and not options.trust_remote_code:
        raise LaunchError(
            cause,
            "The model brings code of its own, and takes images only on a server that knows it. Read that "
            f"code, then use --engine vllm --trust-remote-code. Or try: {upgrade}",
        )
    if not options.trust_remote_code:
        raise LaunchError(
            cause,
            "The model brings code of its own: read that, then allow it with --trust-remote-code. "
            f"Or try: {upgrade}",
        )


def _is_known(engine: str, package: Path, name: str | None) -> bool:
    """vLLM and SGLang fall back on transformers and on plug-ins, so no list of theirs is complete."""
    if not name or engine not in _LISTS or not (lists := list(package.glob(_LISTS[engine]))):
        return True
    spelling = (f"{name}\0" if engine == "llama.cpp" else f'"{name}"').encode()
    is_module = engine == "mlx" and any(package.glob(f"models/{name}*"))
    return is_module or any(spelling in path.read_bytes() for path in lists)
