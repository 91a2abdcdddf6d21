"""Read a model's metadata from its config and its safetensors headers."""

import math
import re
from collections import Counter
from typing import Any

from workbench.engines.runners import tensor_names
from workbench.engines.text.generation_config import read_generation
from workbench.planning.metadata import agreement
from workbench.planning.metadata.pooling import read_pooling
from workbench.planning.metadata.sentence_transformers import MODULES
from workbench.planning.metadata.tensors import Tensor, read_tensors
from workbench.planning.metadata.value_types import check_types
from workbench.planning.metadata.vocabulary import has_vocabulary
from workbench.planning.sources import adapters
from workbench.planning.sources.files import Files
from workbench.types.errors import LaunchError
from workbench.types.generation import Generation
from workbench.types.plan import ModelMetadata, Pooling

GENERATION_CONFIG = "generation_config.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMultimodalLM")
_PACKED_COLUMNS = 512  # the packed kernel pads a matrix to a multiple of this
_PARTS = {
    "embedding": re.compile(r"\b(embed_tokens\w*|wte|wpe|embeddings|word_embeddings|embed_in)\.weight"),
    "head": re.compile(r"\b(lm_head|embed_out)\.weight"),
    "experts": re.compile(r"\.experts\."),
    "vision": re.compile(r"\b(vision_\w+|visual|connector|multi_modal_projector|merger|audio_tower)\."),
}


def text_config(whole: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a model's decoder, which a vision model keeps apart."""
    return whole | (whole.get("text_config") or {})


def read_metadata(files: Files) -> ModelMetadata:
    try:
        return _read_metadata(files)
    except (TypeError, AttributeError) as error:
        raise LaunchError(
            f"{files.where('config.json')} has a value of the wrong type ({error}).",
            "Repair it, or download it again.",
        ) from None


def _read_config(files: Files) -> dict[str, Any]:
    if adapters.CONFIG in files.names and not ("config.json" in files.names and files.weights):
        base = files.read_json(adapters.CONFIG).get("base_model_name_or_path") or "MODEL"
        raise LaunchError(
            f"{files.source} is an adapter, not a whole model.",
            "An embedding model or a reranker takes none. Merge it into its base, and launch the result."
            if MODULES in files.names
            else f"Run: %llm launch {base} --adapter {files.source}",
        )
    if "config.json" not in files.names:
        inner = sorted(
            {
                name.partition("/")[0]
                for name in files.repository.sizes
                if name.endswith(".safetensors") and "/" in name
            }
        )
        raise LaunchError(
            f"{files.repository.place} has no config.json and no GGUF file.",
            f"Give one of the folders within it, such as {inner[-1]}."
            if inner and files.repository.is_local
            else "Give a model in one of these formats, such as a folder written by save_pretrained().",
        )
    check_types(files)
    return files.read_json("config.json")


def _check_generates(config: dict[str, Any]) -> None:
    architectures = config.get("architectures") or []
    generates = all(name.endswith(_GENERATORS) for name in architectures) or _has_own_code(config)
    if config.get("is_encoder_decoder") or not generates:
        kind = ", ".join(architectures) or "sequence-to-sequence model"
        raise LaunchError(
            f"This is a {kind}, not a causal language model, an embedding model or a reranker.",
            "Choose a text generator, such as HuggingFaceTB/SmolLM2-360M-Instruct.",
        )


def _has_own_code(config: dict[str, Any]) -> bool:
    return "AutoModelForCausalLM" in (config.get("auto_map") or {})


def _read_metadata(files: Files) -> ModelMetadata:
    whole = _read_config(files)
    if (pooling := read_pooling(files, whole)) is None:
        _check_generates(whole)
    config = text_config(whole)
    if not files.weights:
        raise LaunchError(
            f"{files.repository.place} has no weights.", "It needs model.safetensors or pytorch_model.bin."
        )
    stored = read_tensors(files)
    tensors = {plain: stored[name] for name, plain in tensor_names.unwrapped(stored).items()}
    agreement.check_weights(files, config, tensors)
    counts = _count_parameters(tensors) if tensors else _estimate_parameters(files, config)
    is_tied = config.get("tie_word_embeddings") is True
    return ModelMetadata(
        num_parameters=counts["all"] - counts["head"] if is_tied else counts["all"],
        embedding_parameters=counts["embedding"],
        head_parameters=0 if is_tied else counts["head"],
        expert_parameters=counts["experts"],
        stored_dtype=max(_DTYPES.values(), key=lambda dtype: counts[dtype]),
        vision_parameters=counts["vision"],
        has_vision=bool(whole.get("vision_config")) and not pooling,
        pooling=pooling,
        max_context=_longest_text(config, pooling) if pooling else _max_context(config),
        kv_values_per_token=0 if pooling else _kv_values_per_token(config),
        num_layers=_num_layers(config),
        num_heads=_first(config, "num_attention_heads", "n_head", "num_heads", "n_heads"),
        num_kv_heads=_num_kv_heads(config),
        has_experts=bool(_first(config, "num_experts", "num_local_experts", "n_routed_experts")),
        stored_bytes=sum(map(files.size, files.weights)),
        quantization=_quantization(config),
        generation=Generation() if pooling else _read_generation(files),
        doubts=tuple(agreement.doubts(files, config, tensors)),
        has_tokenizer=has_vocabulary(files),
        vocab_size=_num_embeddings(config, tensors),
        wrapper=tensor_names.wrapper_of(stored),
        model_type=whole.get("model_type"),
        has_own_code=bool(whole.get("auto_map")) if pooling else _has_own_code(whole),
        is_one_dtype=counts["listed"] == counts["all"] == max(counts[dtype] for dtype in _DTYPES.values()),
        packing_slack=counts["slack"] + counts["embedding slack" if is_tied else "head slack"],
    )


def _read_generation(files: Files) -> Generation:
    name = GENERATION_CONFIG if GENERATION_CONFIG in files.names else "config.json"
    return read_generation(files.read_json(name), files.where(name))


def _num_embeddings(config: dict[str, Any], tensors: dict[str, Tensor]) -> int | None:
    tables = [
        tensor.shape[0]
        for name, tensor in tensors.items()
        if re.search(r"\b(embed_tokens|wte)\.weight$", name)
    ]
    return tables[0] if len(tables) == 1 else config.get("vocab_size")


def _quantization(config: dict[str, Any]) -> str | None:
    if "bits" in (by_mlx := config.get("quantization") or {}):
        return f"MLX {by_mlx['bits']}bit"
    method: str | None = (config.get("quantization_config") or {}).get("quant_method")
    return method


def _first(config: dict[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def _max_context(config: dict[str, Any]) -> int | None:
    limit = _first(config, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    rope = _first(config, "rope_parameters", "rope_scaling") or {}
    if limit and _first(rope, "rope_type", "type") == "yarn" and rope.get("factor"):
        limit = max(limit, rope["factor"] * rope.get("original_max_position_embeddings", limit))
    return int(limit) if limit else None


def _longest_text(config: dict[str, Any], pooling: Pooling) -> int | None:
    limit = _max_context(config)
    if limit and re.search("roberta|camembert|mpnet", str(config.get("model_type"))):
        limit -= 2  # their positions start behind the padding token's id
    return min(filter(None, (limit, pooling.max_tokens)), default=None)


def _num_kv_heads(config: dict[str, Any]) -> int | None:
    heads: int | list[int] | None = config.get("num_key_value_heads")
    return max(heads) if isinstance(heads, list) else heads


def _num_layers(config: dict[str, Any]) -> int:
    return int(_first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers") or 1)


def _kv_values_per_token(config: dict[str, Any]) -> int:
    num_layers = _num_layers(config)
    if kinds := config.get("layer_types"):
        num_layers = max(1, sum(kind not in ("linear_attention", "conv", "mamba") for kind in kinds))
    num_heads = _first(config, "num_attention_heads", "n_head", "num_heads", "n_heads") or 1
    if "qk_nope_head_dim" in config:  # latent attention is cached in its expanded form
        sizes = (config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"])
        return int(num_layers * num_heads * sum(sizes))
    head_size = (
        config.get("head_dim") or (_first(config, "hidden_size", "n_embd", "d_model") or 4096) // num_heads
    )
    return int(2 * num_layers * (_num_kv_heads(config) or num_heads) * head_size)


def _count_parameters(tensors: dict[str, Tensor]) -> Counter[str]:
    """Count the parameters: in total, by dtype, and by part of the model."""
    counts: Counter[str] = Counter()
    for name, tensor in tensors.items():
        parts = [part for part, pattern in _PARTS.items() if pattern.search(name)]
        if len(shape := tensor.shape) == 2:
            counts[" ".join([*parts, "slack"])] += shape[0] * (-shape[1] % _PACKED_COLUMNS)
        for group in ("all", "listed", _DTYPES.get(tensor.dtype, "other"), *parts):
            counts[group] += math.prod(shape)
    return counts


def _estimate_parameters(files: Files, config: dict[str, Any]) -> Counter[str]:
    """Estimate the parameters of pickles, which have no header to read."""
    dtype = _first(config, "dtype", "torch_dtype") or "float32"
    count = sum(map(files.size, files.weights)) // (4 if dtype == "float32" else 2)
    return Counter(dict.fromkeys(("all", dtype), count))


def live_model_metadata(whole: dict[str, Any], dtype: str) -> ModelMetadata:
    """Return the metadata of a model whose weights are in memory already, and so count as zero bytes."""
    config = text_config(whole)
    return ModelMetadata(
        num_parameters=0,
        has_vision=bool(whole.get("vision_config")),
        stored_dtype=dtype,
        max_context=_max_context(config),
        kv_values_per_token=_kv_values_per_token(config),
        quantization=_quantization(config),
    )
