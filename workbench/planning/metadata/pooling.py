"""Distinguish embedding and reranking models from generators, and read their sentence-transformers files."""

import json
import re
from typing import Any

from workbench.planning.sources.files import Files
from workbench.types.checking import one_or_several
from workbench.types.errors import LaunchError
from workbench.types.plan import Pooling

_MODULES = "modules.json"
_CHAIN = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
_MODES = {  # by the keys of older files, in the order in which they are concatenated
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_NO_LIMIT = 10**9  # a tokenizer without one states a huge number
_DEFAULT_POOLING_NOTE = (
    "It says nothing of its pooling, so a text's vector is the mean of its tokens' states."
)


def read_pooling(files: Files, config: dict[str, Any]) -> Pooling | None:
    """Return how the model pools, or None if it is neither an embedding model nor a reranker."""
    architecture = next(iter(config.get("architectures") or []), "")
    modules = _modules(files)
    kinds = " ".join(kind for kind, _ in modules)
    if "Pooling" in kinds:
        if not _CHAIN.fullmatch(kinds) or modules[0][1]:
            raise _unsupported(f"its modules are {kinds.replace(' ', ', ')}")
        return _embedder(files, modules)
    if architecture.endswith("ForSequenceClassification"):
        if kinds not in ("", "Transformer"):
            raise _unsupported(f"its modules are {kinds.replace(' ', ', ')}")
        return _reranker(files, config)
    is_bare = architecture.endswith("Model") and not re.search("For[A-Z]|LM|Causal", architecture)
    if (
        not is_bare
        or config.get("is_encoder_decoder")
        or {"auto_map", "vision_config", "image_size"} & config.keys()
    ):
        return None
    if modules:  # such as ColBERT's, which give a vector for each token
        raise _unsupported(f"its modules are {kinds.replace(' ', ', ')}")
    is_encoder = "type_vocab_size" in config or "bert" in architecture.lower() or "MPNet" in architecture
    return (
        Pooling(task="embed", modes=("mean",), note=_DEFAULT_POOLING_NOTE, **_common(files))
        if is_encoder
        else None
    )


def _modules(files: Files) -> list[tuple[str, str]]:
    """Return the class name and the folder of each module in modules.json."""
    if _MODULES not in files.names:
        return []
    try:
        with files.open(_MODULES) as file:
            return [(module["type"].rpartition(".")[2], module["path"]) for module in json.load(file)]
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise LaunchError(
            f"{files.where(_MODULES)} cannot be read ({error!r}).", "Repair it, or download it again."
        ) from None


def _embedder(files: Files, modules: list[tuple[str, str]]) -> Pooling:
    for kind, folder in modules:
        if kind in ("Pooling", "Dense") and f"{folder}/config.json" not in files.names:
            raise LaunchError(
                f"{files.where(folder)}/config.json is missing.", "Download the whole model again."
            )
    config = files.read_json(f"{modules[1][1]}/config.json")
    modes = config.get("pooling_mode") or [
        m for key, m in _MODES.items() if config.get(f"pooling_mode_{key}")
    ]
    modes = one_or_several(modes) or ["mean"]
    if unknown := set(modes) - set(_MODES.values()):
        raise _unsupported(f"it pools by {min(unknown)}")
    return Pooling(
        task="embed",
        modes=tuple(modes),
        pools_prompt=bool(config.get("include_prompt", True)),
        dense_folders=tuple(folder for kind, folder in modules if kind == "Dense"),
        is_normalized=modules[-1][0] == "Normalize",
        dimensions=_optional(files, "config_sentence_transformers.json").get("truncate_dim"),
        **_common(files),
    )


def _reranker(files: Files, config: dict[str, Any]) -> Pooling:
    if (num_labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise LaunchError(
            f"This is a classifier with {num_labels} labels, and a reranking model gives one score.",
            "Choose a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2.",
        )
    activation = (
        _optional(files, "config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise _unsupported(f"its scores pass through {activation}")
    return Pooling(task="rerank", has_sigmoid=activation == "Sigmoid", **_common(files))


def _common(files: Files) -> dict[str, Any]:
    name = next((name for name in files.names if re.fullmatch(r"sentence_[\w-]+_config\.json", name)), "")
    own, whole = _optional(files, name), _optional(files, "config_sentence_transformers.json")
    if own.get("processing_kwargs") or "message" in (own.get("modality_config") or ()):
        raise _unsupported("its texts go through a chat template or settings of its own")
    limit = own.get("max_seq_length") or _optional(files, "tokenizer_config.json").get("model_max_length")
    prompts = {str(name): str(text or "") for name, text in (whole.get("prompts") or {}).items()}
    return {
        "max_tokens": int(limit) if limit and limit < _NO_LIMIT else None,
        "is_lower_case": bool(own.get("do_lower_case")),
        "prompts": prompts,
        "default_prompt": prompts.get(whole.get("default_prompt_name") or "", ""),
    }


def _optional(files: Files, name: str) -> dict[str, Any]:
    return files.read_json(name) if name in files.names else {}


def _unsupported(why: str) -> LaunchError:
    return LaunchError(f"Workbench does not run this model: {why}.", "Use sentence-transformers for it.")
