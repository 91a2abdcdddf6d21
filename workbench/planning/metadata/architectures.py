"""Check whether an installed engine knows a model's architecture.

Asking the library would take seconds of imports, so this looks for the name in the files that list them. It
errs on the side of yes: the engine then decides when it loads the model.
"""

from pathlib import Path

from workbench.engines.specs.spec import EngineSpec
from workbench.types.errors import LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import ModelMetadata


def check_architecture(
    spec: EngineSpec,
    package: Path | None,
    version: str | None,
    metadata: ModelMetadata,
    options: LaunchOptions,
) -> None:
    if options.force or package is None or _is_known(spec, package, metadata.model_type):
        return
    cause = (
        f"{spec.name} {version or ''}".strip() + f" does not know the architecture {metadata.model_type!r}."
    )
    upgrade = f"%llm install {spec.name} --upgrade"
    if not metadata.has_own_code or not spec.runs_model_code:
        has_alternative = not (spec.runs_model_code or spec.reads_gguf)
        other = "Try --engine transformers. Or upgrade" if has_alternative else "Upgrade"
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


def _is_known(spec: EngineSpec, package: Path, name: str | None) -> bool:
    listing = spec.architectures
    if not name or listing is None or not (files := list(package.glob(listing.files))):
        return True
    if listing.modules and any(package.glob(listing.modules.format(name))):
        return True
    entry = listing.entry.format(name).encode()
    return any(entry in file.read_bytes() for file in files)
