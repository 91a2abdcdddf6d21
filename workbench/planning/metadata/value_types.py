"""Check the types of the values in a model's JSON files. Libraries take "false" for true."""

import re
from typing import Any

import msgspec

from workbench.engines.text.generation_config import wrong_type
from workbench.planning.sources.files import Files

_Kinds = dict[str, tuple[Any, str]]  # a pattern of keys, with their type and the words for it
_NUMBER, _FLAG = (float, "a number"), (bool | int, "true or false")
_TEXT, _MAPPING = (str, "a text"), (dict, "a mapping")
_TEXTS = (list[str], "a list of texts")

_CONFIG: _Kinds = {
    r"(hidden|vocab)_size|num_(hidden_layers|attention_heads)|n_(embd|layer|head|positions)": _NUMBER,
    r"max_position_embeddings|original_max_position_embeddings|rms_norm_eps|layer_norm_eps(ilon)?": _NUMBER,
    r"num_key_value_heads|intermediate_size|head_dim|sliding_window|rope_theta|factor": (
        float | list[float | None],
        "a number",
    ),
    r"tie_word_embeddings|(attention|mlp)_bias|use_sliding_window|is_encoder_decoder": _FLAG,
    r"(text|vision|quantization)_config|rope_(scaling|parameters)|auto_map": _MAPPING,
    r"architectures|layer_types": _TEXTS,
    r"model_type|rope_type|quant_method|transformers_weights": _TEXT,
    r"(bos|eos|pad)_token_id": (int | list[int], "a token id"),
}
_NESTED = ("text_config", "rope_scaling", "rope_parameters", "quantization_config")
_TOKENS: _Kinds = {r"(bos|eos|pad|unk)_token": (str | dict[str, Any], "a text")}
_KINDS: dict[str, _Kinds] = {
    "config.json": _CONFIG,
    "special_tokens_map.json": _TOKENS,
    "added_tokens.json": {r".*": (int, "a token id")},
    "tokenizer_config.json": _TOKENS
    | {
        r"chat_template": (str | list[dict[str, str]] | dict[str, str], "a text"),
        r"add_(bos_token|eos_token|prefix_space)|legacy|split_special_tokens|do_lower_case": _FLAG,
        r"model_max_length": _NUMBER,
        r"added_tokens_decoder": (dict[str, dict[str, Any]], "a mapping from ids to tokens"),
        r"tokenizer_class": _TEXT,
    },
    "adapter_config.json": {
        r"r": (int, "a whole number"),
        r"lora_(alpha|dropout)": _NUMBER,
        r"use_(rslora|dora|qalora)|fan_in_fan_out|lora_bias|ensure_weight_tying": _FLAG,
        r"(target|exclude)_modules": (str | list[str], "a text or a list of texts"),
        r"modules_to_save|target_parameters": _TEXTS,
        r"(rank|alpha)_pattern": (dict[str, float], "a mapping from layers to numbers"),
        r"trainable_token_indices": (list[int] | dict[str, list[int]], "a list of token ids"),
        r"layers_to_transform": (int | list[int], "a list of layers' numbers"),
        r"bias|task_type|base_model_name_or_path": _TEXT,
    },
}
# Each architecture has further settings of its own.
_NUMERIC_KEY = re.compile(
    r"(num|n|use)_\w+|\w+_(dim|eps|theta|bias|factor|scale|scalar|multiplier|softcapping)"
)
_QUOTED = re.compile(r"true|false|-?[\d.]+(e-?\d+)?", re.IGNORECASE)


def check_types(files: Files) -> None:
    """Raise LaunchError for a file that is no JSON, or has a value of the wrong type."""
    for name, kinds in _KINDS.items():
        if name in files.names:
            _check(files.read_json(name), kinds, files.where(name))


def _check(values: dict[str, Any], kinds: _Kinds, where: str) -> None:
    for key, value in values.items():
        kind = next((kind for pattern, kind in kinds.items() if re.fullmatch(pattern, key)), None)
        if kind and value is not None:
            try:
                msgspec.convert(value, kind[0])
            except msgspec.ValidationError:
                raise wrong_type(where, key, value, kind[1]) from None
        if kinds is not _CONFIG:
            continue
        if isinstance(value, str) and _NUMERIC_KEY.fullmatch(key) and _QUOTED.fullmatch(value):
            raise wrong_type(where, key, value, "written without quotes")
        if key in _NESTED and value:
            _check(value, kinds, where)
