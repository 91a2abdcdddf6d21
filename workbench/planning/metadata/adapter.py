"""Read what a LoRA's config and tensors ask of an engine."""

import re
from collections.abc import Iterator
from typing import Any

from workbench.planning.metadata.config import text_config
from workbench.planning.metadata.tensors import Tensor
from workbench.planning.sources.adapters import CONFIG
from workbench.planning.sources.files import Files
from workbench.types.errors import Failure, LaunchError

_MERGE = "Merge it with merge_and_unload() where it was trained, save the result, and launch that folder."
_UNSUPPORTED = {
    "alora_invocation_tokens": ("an activated LoRA acts on only a part of each prompt", "Run it with PEFT."),
    "arrow_config": ("it routes each token among several adapters", "Run it with PEFT."),
    "layer_replication": ("it adds layers to the model", "Run it with PEFT."),
}
# These change the base's weights in a way that loading cannot repeat.
_UNREPEATABLE_INIT = re.compile(r"corda|astra|lora_ga|pissa_niter_\d+")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_BEYOND_PLAIN = (
    *("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias"),
    *("use_qalora", "use_bdlora", "kasa_config"),
)
_PLAIN_TENSOR = re.compile(r"(?!.*\b(lm_head|_orig_mod)\.).*\.lora_[AB]\.weight")
_OF_THE_VOCABULARY = re.compile(
    r"\b(embed_tokens|wte|word_embeddings|embed_in|lm_head|embed_out)\.((base_layer|token_adapter)\.)*weight"
)
_SHAPING = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_act"),
    *("rms_norm_eps", "attn_logit_softcapping", "final_logit_softcapping"),
)


def check_adapter(files: Files) -> None:
    """Raise LaunchError for an adapter that no engine would run as it was trained."""
    config, where = files.read_json(CONFIG), files.where(CONFIG)
    for name, (why, remedy) in _UNSUPPORTED.items():
        if config.get(name):
            raise LaunchError(f"{where} sets {name}, which Workbench does not apply: {why}.", remedy)
    if (task := config.get("task_type")) in _OTHER_TASKS:
        raise LaunchError(f"{where} has the task_type {task}, so it was not trained to write text.", _MERGE)
    if _UNREPEATABLE_INIT.fullmatch(init := str(config.get("init_lora_weights"))):
        raise LaunchError(
            f"{where} sets init_lora_weights to {init}, which changed the base's weights before training, "
            "and those were not saved.",
            f"{_MERGE} Or save it with path_initial_model_for_weight_conversion.",
        )


def beyond_a_plain_lora(files: Files, tensors: dict[str, Tensor]) -> str | None:
    """Return a setting or a tensor that only PEFT itself applies. A server may pass over it in silence."""
    config = files.read_json(CONFIG)
    found = [name for name in _BEYOND_PLAIN if config.get(name)]
    if config.get("bias", "none") != "none":
        found.append("bias")
    if str(config.get("init_lora_weights")).lower() in ("pissa", "olora", "loftq"):
        found.append("init_lora_weights")
    found += [name for name in sorted(tensors) if not _PLAIN_TENSOR.fullmatch(name)]
    return next(iter(found), None)


def num_embeddings(files: Files, tensors: dict[str, Tensor], of_base: int | None) -> int | None:
    """Return how many tokens the model has with this adapter on, if that can be told from headers."""
    if sizes := [tensor.shape[0] for name, tensor in tensors.items() if _OF_THE_VOCABULARY.search(name)]:
        return max(sizes)
    return None if not tensors or files.read_json(CONFIG).get("trainable_token_indices") else of_base


def doubts(files: Files, base_config: dict[str, Any]) -> Iterator[Failure]:
    """Yield a difference between the model's config and one that a trainer saved with the adapter."""
    trained, launched = _shape(files.optional_json("config.json")), _shape(base_config)
    if name := next((name for name in trained if launched.get(name, trained[name]) != trained[name]), None):
        yield Failure.of(
            LaunchError(
                f"{files.source} does not fit this model: the config.json beside it has {name} "
                f"{trained[name]}, and the model's has {launched[name]}.",
                "Launch the model that it was trained on, or a copy of the model with that config.",
            )
        )


def _shape(whole: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that change what a model computes, spelled alike for all versions."""
    config = text_config(whole)
    found = {name: config.get(name) for name in _SHAPING}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope)
    if config:
        found["rope_theta"] = rope.get("rope_theta") or config.get("rope_theta")
        found["rope factor"] = rope.get("factor") or 1
    return {name: value for name, value in found.items() if value is not None}
