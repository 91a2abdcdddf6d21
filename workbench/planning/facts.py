"""What a checkpoint's config and file headers say."""

import json
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.planning import gguf_names
from workbench.types.errors import LaunchError
from workbench.types.plan import Facts

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMultimodalLM")
_SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_MAX_HEADER_BYTES = 100_000_000


def weight_files(names: list[str]) -> list[str]:
    """One copy of the weights: repositories often hold several formats."""
    for prefix, suffix in (("model", ".safetensors"), ("pytorch_model", ".bin")):
        if found := sorted(name for name in names if name.startswith(prefix) and name.endswith(suffix)):
            return found
    return []


def select_files(
    names: list[str], wanted: str | None, where: str, *, prefer_gguf: bool, with_code: bool
) -> list[str]:
    """The files of one model: its GGUF shards, or its weights with config and tokenizer."""
    top = [name for name in names if "/" not in name]
    if wanted or (any(map(gguf_names.is_gguf, names)) and (prefer_gguf or not weight_files(top))):
        return gguf_names.choose(names, wanted, where)
    suffixes = (*_SUPPORT_FILES, ".py") if with_code else _SUPPORT_FILES
    return [*sorted(name for name in top if name.endswith(suffixes)), *weight_files(top)]


def damaged(path: Path) -> LaunchError:
    return LaunchError(f"{path} is cut short or damaged.", "Delete it and download it again.")


def refuse_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    if first_bytes == b"version ":
        raise LaunchError(f"{path} is a Git LFS pointer, not the weights.", "Run: git lfs pull")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise LaunchError(
            f"{folder} has no config.json.", "Give a folder written by save_pretrained()."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise LaunchError(f"{path} cannot be read ({error}).", "Repair it, or download it again.") from None
    architectures = config.get("architectures") or []
    if config.get("is_encoder_decoder") or not all(name.endswith(_GENERATORS) for name in architectures):
        kind = ", ".join(architectures) or "sequence-to-sequence model"
        raise LaunchError(
            f"This is a {kind}, not a causal language model.",
            "Choose a text generator, such as HuggingFaceTB/SmolLM2-360M-Instruct.",
        )
    return config


def read_facts(folder: Path) -> Facts:
    try:
        return _read_facts(folder)
    except (TypeError, AttributeError) as error:
        raise LaunchError(
            f"{folder / 'config.json'} has a value of the wrong type ({error}).",
            "Repair it, or download it again.",
        ) from None


def _read_facts(folder: Path) -> Facts:
    whole = read_config(folder)
    config = whole | (whole.get("text_config") or {})
    files = [folder / name for name in weight_files([path.name for path in folder.iterdir()])]
    if not files:
        raise LaunchError(f"{folder} has no weights.", "It needs model.safetensors or pytorch_model.bin.")
    counts: Counter[str] = Counter()
    for path in files:
        if path.suffix == ".safetensors":
            counts += _count_parameters(path)
        else:  # a pickle has no header to read
            dtype = _first(config, "dtype", "torch_dtype") or "float32"
            counts[dtype] += path.stat().st_size // (4 if dtype == "float32" else 2)
    return Facts(
        num_parameters=counts.total(),
        stored_dtype=max(_DTYPES.values(), key=lambda dtype: counts[dtype]),
        max_context=_max_context(config),
        kv_values_per_token=_kv_values_per_token(config),
        num_kv_heads=_num_kv_heads(config),
        has_experts=bool(_first(config, "num_experts", "num_local_experts", "n_routed_experts")),
        stored_bytes=sum(path.stat().st_size for path in files),
        quantization=_quantization(config),
        is_greedy=not _generation_config(folder, whole).get("do_sample"),
    )


def _generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((folder / "generation_config.json").read_bytes()))
    return config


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


def _num_kv_heads(config: dict[str, Any]) -> int | None:
    heads: int | list[int] | None = config.get("num_key_value_heads")
    return max(heads) if isinstance(heads, list) else heads


def _kv_values_per_token(config: dict[str, Any]) -> int:
    num_layers = _first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers") or 1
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


def _count_parameters(path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    with path.open("rb") as file:
        refuse_lfs_pointer(path, start := file.read(8))
        try:
            header_bytes = min(int.from_bytes(start, "little"), _MAX_HEADER_BYTES)
            tensors = [entry for entry in json.loads(file.read(header_bytes)).values() if "shape" in entry]
            data_bytes = max((tensor["data_offsets"][1] for tensor in tensors), default=0)
            is_whole = path.stat().st_size >= 8 + header_bytes + data_bytes
        except (ValueError, KeyError, AttributeError, TypeError):
            is_whole = False
    if not is_whole:
        raise damaged(path)
    for tensor in tensors:
        counts[_DTYPES.get(tensor["dtype"], tensor["dtype"])] += math.prod(tensor["shape"])
    return counts
