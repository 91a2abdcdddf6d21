"""Find the files of a PEFT LoRA."""

from workbench.planning.sources.files import Files, support_files
from workbench.planning.sources.source import open_repository
from workbench.types.errors import LaunchError
from workbench.types.options import HubName

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def is_adapter(names: list[str]) -> bool:
    return CONFIG in names and any(name in names for name in _WEIGHTS)


def open_adapter(source: str, hub: HubName, revision: str | None, *, can_wait: bool) -> Files:
    repository = open_repository(source, hub, revision, lambda copy: is_adapter(list(copy.sizes)), can_wait)
    if not is_adapter(names := list(repository.sizes)):
        raise LaunchError(
            f"{source} is no PEFT adapter: it needs {CONFIG} and adapter_model.safetensors.",
            "Give a folder written by the PEFT model's save_pretrained(). An adapter with a name of its own "
            "is in a folder within that.",
        )
    weights = [name for name in _WEIGHTS if name in names][:1]
    files = Files(source, repository, [*support_files(names, with_code=False), *weights], weights)
    if (kind := files.read_json(CONFIG).get("peft_type")) != "LORA":
        raise LaunchError(
            f"{source} is an adapter of type {kind}, not a LoRA.",
            "Merge it with merge_and_unload(), save the result, and launch that folder.",
        )
    return files
