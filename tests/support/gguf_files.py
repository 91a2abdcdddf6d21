"""This module writes a Llama, Gemma 3 or Mamba checkpoint as GGUF."""

import json
from pathlib import Path

import gguf
import transformers
from safetensors.torch import load_file


def convert(
    folder,
    path,
    precision="F32",
    pre_tokenizer="gpt-2",
    *,
    tensors_per_shard=0,
    settings=None,
    adds_start=False,
):
    """Convert a saved model. Return the file, or the first shard."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family = config.model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_per_shard)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_file_type(gguf.LlamaFileType[("ALL_" if precision == "F32" else "MOSTLY_") + precision])
    {"llama": _describe_llama, "gemma3": _describe_gemma, "mamba": _describe_mamba}[family](writer, config)
    _add_vocabulary(writer, folder, config, pre_tokenizer)
    writer.add_add_bos_token(adds_start)
    for key, value in (settings or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        tensor = _rearrange(name, tensor.float(), config)
        kind = gguf.GGMLQuantizationType[precision if tensor.ndim == 2 else "F32"]
        data = gguf.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _describe_llama(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(
        config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]
    )


def _describe_gemma(writer, config):
    _describe_llama(writer, config)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_sliding_window(config.sliding_window)


def _describe_mamba(writer, config):
    writer.add_context_length(8192)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.intermediate_size)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.time_step_rank)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)


def _rearrange(name, tensor, config):
    if config.model_type == "gemma3_text":
        return tensor + 1 if name.endswith("norm.weight") else tensor
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith("A_log"):
        return -tensor.exp()
    return tensor.squeeze(1) if name.endswith("conv1d.weight") else tensor


def _add_vocabulary(writer, folder, config, pre_tokenizer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [known.get(index, f"[unused{index}]") for index in range(config.vocab_size)]
    kinds = [
        gguf.TokenType.NORMAL if index in known else gguf.TokenType.UNUSED for index in range(len(tokens))
    ]
    for index in tokenizer.added_tokens_decoder:
        kinds[index] = gguf.TokenType.CONTROL
    if model["byte_fallback"]:  # SentencePiece
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([float(len(token)) for token in tokens])
        kinds = [
            gguf.TokenType.BYTE if t.startswith("<0x") else k for t, k in zip(tokens, kinds, strict=True)
        ]
        writer.add_unk_token_id(0)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["never merged"])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_bos_token_id(tokenizer.bos_token_id or 0)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
