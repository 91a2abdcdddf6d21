"""This module writes well-known models as their configs and headers alone. Their weights are holes."""

import json
import math

import gguf
import numpy as np

_COMMON = {"torch_dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "eos_token_id": 1}
CONFIGS = {
    "dense": {  # Qwen3-8B
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    },
    "windowed": {  # the text model of Gemma 3 4B, whose config leaves its heads and its pattern out
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "vocab_size": 262_208,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "tie_word_embeddings": True,
    },
    "experts": {  # gpt-oss-20b
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "max_position_embeddings": 131_072,
    },
    "latent": {  # GLM-4.7-Flash
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "max_position_embeddings": 202_752,
    },
    "hybrid": {  # the text model of Qwen3.5-9B
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "max_position_embeddings": 262_144,
    },
}
_GROUP = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
# For each format: its part of the config, then the name, dtype and bits of a packed matrix, and its scales.
FORMATS = {
    "16 bits": ({}, "weight", "BF16", 16, None),
    "bitsandbytes": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        "weight",
        "U8",
        4,
        "weight.absmax",
    ),
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        "qweight",
        "I32",
        4,
        "scales",
    ),
    "GPTQ": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        *("qweight", "I32", 4, "g_idx"),
    ),
    "FP8": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        *("weight", "F8_E4M3", 8, "weight_scale_inv"),
    ),
    "MXFP4": ({"quant_method": "mxfp4"}, "proj_blocks", "U8", 4, "proj_scales"),
    "compressed-tensors": (
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _GROUP}},
        },
        *("weight_packed", "I32", 4, "weight_scale"),
    ),
    "MLX": ({"bits": 4, "group_size": 64}, "weight", "U32", 4, "scales"),
}
_BITS = {"U8": 8, "F8_E4M3": 8, "BF16": 16, "I32": 32, "U32": 32}
_GGUF = {
    "dense": ("qwen3", {}),
    "windowed": ("gemma3", {"attention.head_count": 8, "attention.head_count_kv": 4}),
    "experts": ("gpt-oss", {}),
    "latent": (
        "deepseek2",
        {"attention.head_count_kv": 1, "attention.key_length": 576, "attention.key_length_mla": 256},
    ),
    "hybrid": (
        "qwen35",
        {"full_attention_interval": 4, "ssm.conv_kernel": 4, "ssm.inner_size": 4096}
        | {"ssm.state_size": 128, "ssm.group_count": 16},
    ),
}


def sizes(kind):
    """Return the parameters of the embedding and the output layer, and those of one layer."""
    config = CONFIGS[kind]
    hidden, experts = config["hidden_size"], config.get("num_local_experts") or config.get("n_routed_experts")
    mlp = 3 * hidden * config.get("moe_intermediate_size", config["intermediate_size"]) * (experts or 1)
    return config["vocab_size"] * hidden, mlp + 5 * hidden * hidden // 2


def save(kind, stored, folder, **changes):
    """Write a model of this kind in this format, and return its source."""
    folder.mkdir(parents=True, exist_ok=True)
    if stored == "GGUF":
        return _save_gguf(kind, folder / "model-Q4_0.gguf")
    (settings, packed_name, dtype, bits, scales), (_, layer) = FORMATS[stored], sizes(kind)
    config = _COMMON | CONFIGS[kind] | changes
    config |= {"quantization" if stored == "MLX" else "quantization_config": settings} if settings else {}
    ends = ["model.embed_tokens", *([] if config.get("tie_word_embeddings") else ["lm_head"])]
    tensors = {f"{name}.weight": ("BF16", [config["vocab_size"], config["hidden_size"]]) for name in ends}
    for index in range(config["num_hidden_layers"]):
        tensors[f"model.layers.{index}.mlp.{packed_name}"] = (dtype, [layer * bits // _BITS[dtype]])
        if scales:
            tensors[f"model.layers.{index}.mlp.{scales}"] = ("BF16", [layer // 64])
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        offsets = [end, end := end + math.prod(shape) * _BITS[dtype] // 8]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").touch()
    return folder


def _save_gguf(kind, path):
    config, (architecture, own), (embedding, layer) = CONFIGS[kind], _GGUF[kind], sizes(kind)
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config.get("max_position_embeddings", 131_072),
        "embedding_length": config["hidden_size"],
        "attention.head_count": config.get("num_attention_heads"),
        "attention.head_count_kv": config.get("num_key_value_heads"),
        "attention.key_length": config.get("head_dim", 256),
        "attention.value_length": config.get("head_dim", 256),
    }
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (settings | own).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    num_blocks = (2 * embedding + layer * config["num_hidden_layers"]) // 32
    writer.add_tensor_info("all", (num_blocks, 18), np.uint8, num_blocks * 18, gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + 32 + num_blocks * 18)
    return path
