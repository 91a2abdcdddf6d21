"""Build models with random weights from transformers' config classes, so that no check needs the network."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_END = "<|end|>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"
_NUM_TOKENS = 257  # the end, and each byte

_TWO_LAYERS = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # large enough that a wrong mask or position changes the answer
    "tie_word_embeddings": False,
}
_WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
    **dict.fromkeys(("qk_rope_head_dim", "head_dim"), 16),
    "num_key_value_heads": 4,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
# The model type and the config of each kind of model.
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", _TWO_LAYERS),
    "windowed": ("gemma3_text", _TWO_LAYERS | _WINDOW | {"sliding_window_pattern": 2}),
    "experts": ("gpt_oss", _TWO_LAYERS | _WINDOW | _EXPERTS),
    "latent": ("deepseek_v3", _TWO_LAYERS | _LATENT),
    "hybrid": ("qwen3_5_text", _TWO_LAYERS | _DELTA_NET),
}
# mlx-lm reads the others of these kinds only in the form in which they were published.
_NEXT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_FOR_MLX: dict[str, tuple[str, dict[str, Any]]] = {
    "experts": ("mixtral", _TWO_LAYERS | _EXPERTS | {"head_dim": 32}),
    "hybrid": ("qwen3_next", _TWO_LAYERS | _DELTA_NET | _NEXT),
}
_FULL_SIZE = {  # that of Qwen3-0.6B
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
_CPU_SIZE = _FULL_SIZE | {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def tiny_model(kind: str, engine: str, folder: Path) -> Path:
    """Return the folder of a two-layer model of this kind. It is written once."""
    model_type, settings = (KINDS | _FOR_MLX if engine == "mlx" else KINDS)[kind]
    return _saved(model_type, settings, folder / model_type, "cpu")


def sized_model(device: str, folder: Path) -> Path:
    """Return the folder of the model whose speed and memory are measured. On a CPU it is a small one."""
    return _saved("qwen3", _CPU_SIZE if device == "cpu" else _FULL_SIZE, folder / "sized", device)


def random_prompt(num_tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1, _NUM_TOKENS), k=num_tokens)


def _saved(model_type: str, settings: dict[str, Any], folder: Path, device: str) -> Path:
    if not (folder / "tokenizer.json").exists():
        config = transformers.AutoConfig.for_model(
            model_type, bos_token_id=None, eos_token_id=0, pad_token_id=0, **settings
        )
        torch.manual_seed(0)
        with torch.device(device):  # a GPU draws the weights many times faster
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.to(torch.bfloat16).save_pretrained(folder)
        _byte_tokenizer().save_pretrained(folder)
    return folder


def _byte_tokenizer() -> Any:
    symbols = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE
    )
