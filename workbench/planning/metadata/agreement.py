"""Check that a folder's weights and its config describe one model."""

import re
from collections.abc import Iterator
from typing import Any

from workbench.engines.runners import tensor_names
from workbench.planning.metadata.pickles import check_pickles
from workbench.planning.metadata.tensors import Tensor, content
from workbench.planning.sources import weights
from workbench.planning.sources.files import Files
from workbench.types.errors import Failure, LaunchError

_FLOATS = {"F64", "F32", "BF16", "F16"}
_PACKING_METHODS = ("bitsandbytes", "gptq", "awq", "fp8", "mxfp4")  # others may quantize as they load
_QUANTIZERS_OWN_CONFIGS = {"quantize_config.json", "quant_config.json", "hf_quant_config.json"}
_WITHOUT_LOOPS = ("llama", "mistral", "mixtral", "qwen", "gemma", "phi")  # others may run a layer twice


def check_weights(files: Files, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Raise LaunchError if the weights cannot be those that the folder means."""
    if not config.get("auto_map"):  # a model's own code may build adapters in, as Phi-4-multimodal's does
        tensor_names.refuse_unmerged(tensors, files.where())
    if (named := config.get("transformers_weights")) not in (
        None,
        *files.weights,
        weights.SAFETENSORS + weights.INDEX,
    ):
        raise LaunchError(
            f"{files.where('config.json')} names {named} as transformers_weights, "
            f"and most engines would read {files.weights[0]}.",
            f"Rename the weights that you mean to {weights.SAFETENSORS}, and remove that setting.",
        )
    _check_quantization(files, config, tensors)
    check_pickles(files, tensors, r"pytorch_model(-\d+-of-\d+)?\.bin")


def doubts(files: Files, config: dict[str, Any], tensors: dict[str, Tensor]) -> Iterator[Failure]:
    """Yield the disagreements with which some engines would still run the model, as another one."""
    stated = config.get("num_hidden_layers") or config.get("n_layer")
    if not stated or "num_layers" in config or config.get("auto_map"):  # those count in their own ways
        return
    layers = {layer: name for name in sorted(tensors) if (layer := tensor_names.layer_of(name)) is not None}
    num_drafts = max(
        [v for key, v in config.items() if re.search("num.*(nextn|mtp)|mtp.*num", key) and type(v) is int],
        default=0,
    )
    extra = sorted(
        layer for layer in layers.keys() - tensor_names.draft_layers(tensors) if layer >= stated + num_drafts
    )
    if extra:
        found = f"more, such as {layers[extra[0]]}"
    elif layers and max(layers) + 1 < stated and str(config.get("model_type")).startswith(_WITHOUT_LOOPS):
        found = f"only {max(layers) + 1}"
    else:
        return
    yield Failure.of(
        LaunchError(
            f"{files.where('config.json')} gives {stated} layers, and the weights have {found}.",
            "Put back the config.json that was saved with these weights.",
        )
    )


def has_head_of_its_own(files: Files, config: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Return whether the config ties the output layer to the embedding, and the downloaded weights do not.

    Merging an adapter that trained only one of them leaves such a folder. Only transformers notices it.
    """
    head, embedding = (
        next((tensor for name, tensor in tensors.items() if name.endswith(end)), None)
        for end in ("lm_head.weight", ("embed_tokens.weight", "wte.weight"))
    )
    is_tied = config.get("tie_word_embeddings", str(config.get("model_type")).startswith(("gemma", "gpt2")))
    if not (is_tied and head and embedding) or (head.dtype, head.shape) != (embedding.dtype, embedding.shape):
        return False
    return any(
        one != other for one, other in zip(content(files, head), content(files, embedding), strict=True)
    )


def _check_quantization(files: Files, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    settings, where = config.get("quantization_config") or {}, files.where("config.json")
    method = tensor_names.quant_method(settings)
    learned = {
        tensor.dtype for name, tensor in tensors.items() if not name.endswith(("position_ids", ".bias"))
    }
    if method in _PACKING_METHODS and learned and learned <= _FLOATS:
        raise tensor_names.not_quantized(where, method)
    is_described = settings or config.get("compression_config") or _QUANTIZERS_OWN_CONFIGS & set(files.names)
    if not is_described and (name := min(filter(tensor_names.OF_A_QUANTIZER.search, tensors), default=None)):
        raise LaunchError(
            f"The weights are quantized, as {name} shows, and {where} has no quantization_config.",
            "Put back the config.json that was saved with these weights.",
        )
