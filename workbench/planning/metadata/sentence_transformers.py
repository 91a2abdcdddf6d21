"""Read the files of sentence-transformers as that library does. A setting is applied, or refused by name."""

import json
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from workbench.planning.sources.files import Files
from workbench.types.errors import LaunchError

MODULES, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILES = [  # the library takes the first that is not empty
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OUTPUTS = {  # of the model, and of the module, by the module's task
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# They say where the files are, or choose a precision, a device or a kernel, which the plan does.
_OF_LOADING = {
    *("subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code", "use_fast"),
    *("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_safetensors", "use_cache"),
    *("attn_implementation", "add_pooling_layer", "safe_serialization"),
}
_OF_PADDING = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep"}
_NO_LIMIT = 10**9  # a tokenizer without one states a huge number

Kwargs = dict[str, Any]
S = TypeVar("S", bound=Struct)


class Module(NamedTuple):
    """A Module is one entry of modules.json. A class of another package keeps its whole name."""

    kind: str
    folder: str


class ModelSettings(Struct):
    """These are the settings of the whole model. The library passes over any others."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None
    keep_in_fp32_modules: list[str] | None = None
    requirements: Any = None


class _Modality(Struct):
    """This says how the Transformer module computes one kind of input."""

    method: str
    method_output_name: str | list[Any] | None
    format: Literal["auto", "flat", "structured"] = "auto"


class _TransformerSettings(Struct, forbid_unknown_fields=True):
    """These are the settings of the Transformer module, in their old and new spellings."""

    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Modality] | None = None
    module_output_name: str | None = None
    max_seq_length: float | None = None
    do_lower_case: bool | None = False
    model_args: Kwargs | None = None
    model_kwargs: Kwargs | None = None
    tokenizer_args: Kwargs | None = None
    processor_kwargs: Kwargs | None = None
    config_args: Kwargs | None = None
    config_kwargs: Kwargs | None = None
    processing_kwargs: dict[str, Kwargs | None] | None = None
    tokenizer_name_or_path: str | None = None
    query_expansion: Any = None
    # These have no effect on the results of `encode` and `predict`.
    query_length: Any = None
    document_length: Any = None
    unpad_inputs: Any = None
    backend: Any = None
    cache_dir: Any = None


def unsupported(why: str) -> LaunchError:
    return LaunchError(f"Workbench does not run this model: {why}.", "Use sentence-transformers for it.")


def disagreement(how: str) -> LaunchError:
    return LaunchError(f"The model's files disagree: {how}.", "Save it again, into an empty folder.")


def read_modules(files: Files) -> list[Module]:
    if MODULES not in files.names:
        return []
    try:
        with files.open(MODULES) as file:
            entries = [(entry["type"], entry["path"]) for entry in json.load(file)]
        return [
            Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
            for kind, folder in entries
        ]
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise LaunchError(
            f"{files.where(MODULES)} cannot be read ({error!r}).", "Repair it, or download it again."
        ) from None


def read_settings(files: Files, name: str, kind: type[S]) -> S:
    """Read a file of settings, which may be absent if none of them is required."""
    try:
        return msgspec.convert(files.optional_json(name), kind, strict=False)
    except msgspec.ValidationError as error:
        if name not in files.names:
            raise LaunchError(f"{files.where(name)} is missing.", "Download the whole model again.") from None
        raise LaunchError(
            f"{files.where(name)} has a setting that Workbench cannot apply ({error}).",
            "Repair the file, or use sentence-transformers for this model.",
        ) from None


def read_prompts(settings: ModelSettings) -> Kwargs:
    """Return the fields of a Pooling that hold its prompts."""
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    name = settings.default_prompt_name
    if name and name not in (*prompts, "query", "document"):  # the library knows those two as empty
        raise disagreement(f"default_prompt_name is {name!r}, and {MODEL_SETTINGS} has no such prompt")
    return {"prompts": prompts, "default_prompt": prompts.get(name or "", "")}


def check_requirements(settings: ModelSettings) -> None:
    """Refuse a model whose authors say that it is wrong with the installed libraries."""
    stated = settings.requirements if isinstance(settings.requirements, dict) else {}
    for name in ("transformers", "tokenizers", "torch", "pytorch"):
        wanted = stated.get(name) or ""
        wanted = wanted.get("specifier", "") if isinstance(wanted, dict) else wanted
        try:
            installed = version(package := name.removeprefix("py"))
            is_met = SpecifierSet(str(wanted), prereleases=True).contains(installed)
        except (InvalidSpecifier, PackageNotFoundError):
            continue
        if not is_met:
            raise LaunchError(
                f"The requirements in {MODEL_SETTINGS} ask for {package}{wanted}, and this is {installed}.",
                f'Run: %pip install "{package}{wanted}"',
            )


def tokenizer_limit(files: Files) -> int | None:
    config = files.optional_json("tokenizer_config.json")
    return _as_limit(config.get("model_max_length", config.get("max_len")))


def read_transformer(files: Files, task: str) -> Kwargs:
    """Return the fields of a Pooling that the Transformer module sets. The later modules need `task`."""
    name = next((n for n in _TRANSFORMER_FILES if files.optional_json(n)), "")
    settings = read_settings(files, name, _TransformerSettings)
    for key in ("tokenizer_name_or_path", "query_expansion"):
        if getattr(settings, key):
            raise unsupported(f"{name} sets {key}")
    if settings.transformer_task not in _OUTPUTS:
        raise unsupported(f"its transformer_task is {settings.transformer_task!r}")
    if settings.transformer_task != task:
        raise disagreement(f"transformer_task is {settings.transformer_task!r}, and {MODULES} needs {task!r}")
    message_format = _message_format(settings)
    _loading_kwargs(settings, "model_args", "model_kwargs", applies=False)
    tokenizer_kwargs = _loading_kwargs(settings, "tokenizer_args", "processor_kwargs")
    limit = tokenizer_kwargs.get("model_max_length") or settings.max_seq_length or tokenizer_limit(files)
    return {
        "transformer_task": task,
        "is_lower_case": bool(settings.do_lower_case),
        "config_kwargs": _loading_kwargs(settings, "config_args", "config_kwargs"),
        "tokenizer_kwargs": tokenizer_kwargs,
        "uses_template": message_format is not None,
        "message_format": message_format or "auto",
        **_processing(settings.processing_kwargs or {}, limit, uses_template=message_format is not None),
    }


def _message_format(settings: _TransformerSettings) -> str | None:
    """Return the form of a message's content, or None if texts do not go through the chat template."""
    if (modalities := settings.modality_config) is None:
        return None
    model_output, module_output = _OUTPUTS[settings.transformer_task]
    if (used := modalities.get("message") or modalities.get("text")) is None:
        raise unsupported("its modality_config has no text")
    if "message" in modalities and modalities.keys() - {"message", "text"}:
        raise unsupported("by its modality_config, texts go through the template of a processor for media")
    if used.method != "forward" or used.method_output_name not in (model_output, [model_output]):
        raise unsupported(f"its modality_config takes {used.method_output_name} from {used.method}()")
    if settings.module_output_name != module_output:
        raise unsupported(f"its module_output_name is {settings.module_output_name!r}")
    return used.format if "message" in modalities else None


def _loading_kwargs(settings: _TransformerSettings, old: str, new: str, *, applies: bool = True) -> Kwargs:
    """Return the arguments for one `from_pretrained` that can change a result."""
    by_old, by_new = getattr(settings, old), getattr(settings, new)
    if by_old is not None and by_new and by_old != by_new:
        raise disagreement(f"{old} and {new} are two names of one setting, and differ")
    kwargs = {key: value for key, value in (by_old or by_new or {}).items() if key not in _OF_LOADING}
    for key in kwargs:  # other files, or code, would lie outside the model that is planned and stamped
        if not applies or key.endswith(("_file", "_path")) or key in ("auto_map", "code_revision"):
            raise unsupported(f"its {old if by_old else new} set {key}")
    return kwargs


def _processing(groups: dict[str, Kwargs | None], limit: object, *, uses_template: bool) -> Kwargs:
    """Return the fields that come from `processing_kwargs`, the arguments of each call to the tokenizer."""
    common, text, template = (dict(groups.get(name) or {}) for name in ("common", "text", "chat_template"))
    sizes = {key: template.pop(key) for key in ("truncation", "max_length", *_OF_PADDING) if key in template}
    call = common | text | sizes if uses_template else text | common
    for key in call.keys() - {"truncation", "max_length", "add_special_tokens", *_OF_PADDING}:
        raise unsupported(f"its processing_kwargs set {key}")
    strategy = call.get("truncation", True)
    limit = None if strategy in (False, "do_not_truncate") else call.get("max_length") or limit
    return {
        "max_tokens": _as_limit(limit),
        "truncation": strategy if strategy in ("only_first", "only_second") else "longest_first",
        "adds_special_tokens": bool(call.get("add_special_tokens", True)),
        "restores_suffix": bool(template.pop("restore_suffix", True)),
        "template_kwargs": template,
    }


def _as_limit(value: Any) -> int | None:
    return int(value) if value and 0 < value < _NO_LIMIT else None
