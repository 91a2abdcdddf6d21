"""Tell from their names how a checkpoint's tensors were saved. Planning and the runners both ask."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from workbench.types.errors import LaunchError

# torch.compile, FSDP and activation checkpointing may wrap any module.
INNER_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OF_A_QUANTIZER = re.compile(r"\.(absmax|SCB|qweight|weight_packed|weight_scale_inv)$")
_AROUND_ALL = ("module.", "base_model.model.")  # DistributedDataParallel's and PEFT's
_DECODER = (
    r"model|transformer|gpt_neox|backbone|model\.(?:decoder|language_model|text_model)|language_model\.model"
)
_LAYER = re.compile(rf"(?:(?:{_DECODER})\.)?(?:layers|h|blocks)\.(\d+)\.")
_OF_A_DRAFT_LAYER = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")
_OF_AN_ADAPTER = re.compile(r"\.(base_layer|lora_[AB]|lora_embedding_[AB]|modules_to_save)\.")


def unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Return each name, with the one that it had before the model was wrapped for training."""
    plain = {name: INNER_WRAPPER.sub("", name) for name in names}
    while plain and (
        prefix := next((p for p in _AROUND_ALL if all(name.startswith(p) for name in plain.values())), None)
    ):
        plain = {name: rest.removeprefix(prefix) for name, rest in plain.items()}
    return plain


def wrapper_of(names: Iterable[str]) -> str | None:
    """Return what a wrapper has added to the names, if one has."""
    for name, plain in unwrapped(names).items():
        if name != plain:
            return inner[0] if (inner := INNER_WRAPPER.search(name)) else name.removesuffix(plain)
    return None


def layer_of(name: str) -> int | None:
    """Return the number of the decoder layer that a tensor belongs to."""
    return int(found[1]) if (found := _LAYER.match(name)) else None


def draft_layers(names: Iterable[str]) -> set[int]:
    """Return the layers for multi-token prediction, which some models store behind their last one."""
    layers = (layer_of(name) for name in names if _OF_A_DRAFT_LAYER.search(name))
    return {layer for layer in layers if layer is not None}


def quant_method(settings: Mapping[str, Any]) -> str | None:
    """Return the method of a quantization_config. Older ones of bitsandbytes do not name it."""
    is_older_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return settings.get("quant_method") or ("bitsandbytes" if is_older_bnb else None)


def not_quantized(where: str, method: object) -> LaunchError:
    return LaunchError(
        f"{where} has a quantization_config for {method}, and the weights are not quantized.",
        "Merging an adapter can leave it behind. Remove quantization_config from that file.",
    )


def refuse_unmerged(names: Collection[str], where: str) -> None:
    if name := min(filter(_OF_AN_ADAPTER.search, names), default=None):
        raise LaunchError(
            f"{where} holds a PEFT model's state, with its adapter's layers still in it, such as {name}.",
            "Save the result of merge_and_unload(). Or save the PEFT model with its own save_pretrained(), "
            "and give that as --adapter.",
        )
