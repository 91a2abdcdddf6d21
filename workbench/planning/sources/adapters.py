"""Find the files of a PEFT LoRA."""

from workbench.planning.sources.files import Files, support_files, weight_files
from workbench.planning.sources.source import open_repository
from workbench.types.errors import LaunchError
from workbench.types.options import HubName

CONFIG = "adapter_config.json"


def _select(names: list[str]) -> list[str]:
    weights = weight_files(names, ("adapter_model", "adapter_model"))
    return [*support_files(names, with_code=False), *weights] if weights and CONFIG in names else []


def open_adapter(source: str, hub: HubName, *, can_wait: bool) -> Files:
    repository = open_repository(source, hub, None, lambda names: bool(_select(names)), can_wait)
    if not (names := _select(list(repository.sizes))):
        raise LaunchError(
            f"{source} is no PEFT adapter: it needs {CONFIG} and adapter_model.safetensors.",
            "Give a folder written by the PEFT model's save_pretrained().",
        )
    files = Files(source, repository, names)
    if (kind := files.read_json(CONFIG).get("peft_type")) != "LORA":
        raise LaunchError(
            f"{source} is an adapter of type {kind}, not a LoRA.",
            "Merge it with merge_and_unload(), save the result, and launch that folder.",
        )
    return files
