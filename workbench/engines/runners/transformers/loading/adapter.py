"""Put a PEFT LoRA on a loaded model."""

import dataclasses
import re
from contextlib import suppress
from typing import Any

import torch

from workbench.engines.diagnosis import diagnose
from workbench.engines.runners.tensor_names import INNER_WRAPPER
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.types.errors import LaunchError
from workbench.types.plan import Plan
from workbench.types.records import Adjustment

_WHOLE_MATRIX = r"((base_layer|original_module|token_adapter)\.)*weight"
_SECOND_COPY = re.compile(r"(.+)\.(modules_to_save|token_adapter)\.(weight|bias|trainable_tokens_delta)")
_NUM_CHECKED_TOKENS = 12
_UNWRAPPING = {rf"{INNER_WRAPPER.pattern}|^module\.": ""}  # for the names behind PEFT's own prefix


def with_adapter(model: Any, plan: Plan, adjustments: set[Adjustment]) -> Any:
    """Return the model with the plan's LoRA. It is merged only into unquantized float32 weights."""
    import peft  # takes a second

    assert plan.adapter
    config = _load_config(plan.adapter.path, plan.adapter.source, is_forced=plan.options.force)
    event = f"{plan.adapter.source} does not fit this model"
    base = config.base_model_name_or_path
    remedy = f"Launch the model that it was trained on{f', {base}' if base else ''}."
    try:
        tensors = _load_tensors(plan.adapter.path, plan.adapter.source)
        new_ids = _fit_embeddings(model, tensors, config, adjustments)
        del tensors
        wrapped = peft.PeftModelForCausalLM(model, config)
        report = wrapped.load_adapter(
            plan.adapter.path, "default", torch_device="cpu", key_mapping=_UNWRAPPING
        )
    except (ValueError, RuntimeError) as error:
        raise diagnose(LaunchError, event, error, plan.engine, remedy) from None
    except KeyError as error:  # of modules_to_save
        raise LaunchError(f"{event}: it lacks the tensor {error}.", remedy) from None
    unexpected = [name for name in report.unexpected_keys if not _is_second_copy(wrapped, name)]
    if odd := [*report.missing_keys, *unexpected]:  # the library would go on without them
        raise LaunchError(f"{event}: {len(odd)} tensors have no counterpart, among them {odd[0]}.", remedy)
    model = wrapped.get_base_model().eval()
    _check_new_rows(model, new_ids, plan.adapter.source)
    if plan.dtype != "float32" or plan.quantization:  # narrower weights would round the change away
        return model
    if config.lora_bias or (config.trainable_token_indices and _has_lora_on_an_end(model)):
        return model  # PEFT cannot merge these
    return _merged(wrapped, plan.adapter.source, adjustments)


def _load_config(folder: str, source: str, *, is_forced: bool) -> Any:
    import peft

    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    stored = peft.PeftConfig.from_json_file(f"{folder}/adapter_config.json")
    if not is_forced and (unknown := [name for name, value in stored.items() if value and name not in known]):
        raise LaunchError(  # the library would only warn
            f"{source} sets {', '.join(unknown)}, which PEFT {peft.__version__} does not know.",
            "Upgrade PEFT. To do without that, launch with --force.",
        )
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    return config


def _load_tensors(folder: str, source: str) -> dict[str, torch.Tensor]:
    import peft

    stored = peft.load_peft_weights(folder, device="cpu")
    if not any(tensor.numel() for tensor in stored.values()):
        raise LaunchError(
            f"{source} was saved without its weights' values.",
            "Under DeepSpeed or FSDP, save it with trainer.save_model(), which gathers them.",
        )
    if name := next((name for name in stored if not name.startswith("base_model.")), None):
        raise LaunchError(
            f"{source} has names that PEFT does not write, such as {name}.",
            "Take the PEFT model out of any wrapper, and call its save_pretrained().",
        )
    del stored
    return dict(peft.load_peft_weights(folder, device="cpu", key_mapping=_UNWRAPPING))


def _is_second_copy(wrapped: Any, name: str) -> bool:
    """Return whether PEFT saved this tensor beside the one that it loads, as for resized embeddings."""
    if not (found := _SECOND_COPY.fullmatch(name)):
        return False
    with suppress(AttributeError):
        return hasattr(wrapped.get_submodule(found[1]), found[2])
    return False


def _fit_embeddings(
    model: Any, tensors: dict[str, torch.Tensor], config: Any, adjustments: set[Adjustment]
) -> range:
    """Give the embedding and the output layer the size and the tie that they had in training.

    Return the ids of the added tokens. Their rows are NaN until the adapter fills them.
    """
    names = {module: name for name, module in model.named_modules()}
    embedding, head = (re.escape(names[layer]) for layer in _ends(model))

    def saved(pattern: str) -> list[torch.Tensor]:
        return [
            value for key, value in tensors.items() if re.fullmatch(rf"base_model\.model\.{pattern}", key)
        ]

    inputs, outputs = saved(rf"{embedding}\.{_WHOLE_MATRIX}"), saved(rf"{head}\.{_WHOLE_MATRIX}")
    sizes = [len(tensor) for tensor in (*inputs, *outputs, *saved(rf"{head}\.lora_B\.weight"))]
    sizes += [tensor.shape[1] for tensor in saved(rf"{embedding}\.lora_embedding_A")]
    old_size, trained = len(_ends(model)[0].weight), config.trainable_token_indices or []
    trained = [i for ids in trained.values() for i in ids] if isinstance(trained, dict) else trained
    size = max(sizes, default=max(old_size, 1 + max(trained, default=0)))
    if size != old_size:
        with torch.random.fork_rng(devices=[]):  # in the kernel, the generator is the notebook's
            model.resize_token_embeddings(size, mean_resizing=False)
        for layer in _ends(model):
            layer.weight.data[old_size:] = torch.nan
    is_copied = config.modules_to_save or trained  # then PEFT keeps what was trained apart itself
    if inputs and outputs and not is_copied and not torch.equal(inputs[0], outputs[0]) and _untie(model):
        adjustments.add("untied_adapter")
    return range(old_size, size)


def _check_new_rows(model: Any, new_ids: range, source: str) -> None:
    if not new_ids:
        return
    embedding, head = _ends(model)
    with torch.no_grad():
        rows = embedding(torch.tensor([new_ids], device=embedding.weight.device))
        is_whole = rows.isfinite().all() and head(rows.to(head.weight.device)).isfinite().all()
    if not is_whole:
        raise LaunchError(
            f"{source} was trained with {len(new_ids)} added tokens, and lacks some of their embeddings.",
            "Save it again with save_pretrained(folder, save_embedding_layers=True).",
        )


def _merged(wrapped: Any, source: str, adjustments: set[Adjustment]) -> Any:
    model = wrapped.get_base_model()
    with torch.no_grad():
        reference = Reference(model, list(range(_NUM_CHECKED_TOKENS)), "float32")
        # A merge into one of two tied matrices would change both.
        if _has_lora_on_an_end(model) and _untie(model):
            adjustments.add("untied_adapter")
        model = wrapped.merge_and_unload()
        try:
            if reference.is_finite:  # or the launch says so later
                reference.check_model(model)
        except ValueError as error:
            raise LaunchError(
                f"{source} answers differently once it is merged ({error}).",
                "Launch with --dtype bfloat16, in which it stays apart.",
            ) from None
    return model


def _ends(model: Any) -> tuple[Any, Any]:
    """Return the embedding and the output layer."""
    return model.get_input_embeddings(), model.get_output_embeddings()


def _has_lora_on_an_end(model: Any) -> bool:
    return any(hasattr(part, "lora_A") for layer in _ends(model) for part in layer.modules())


def _untie(model: Any) -> bool:
    """Give the output layer a matrix of its own. Return whether it shared the embedding's."""
    embedding, head = (
        layer.get_base_layer() if hasattr(layer, "lora_A") else layer for layer in _ends(model)
    )
    if head.weight.data_ptr() != embedding.weight.data_ptr():
        return False
    owner = head if type(head) is torch.nn.Linear else embedding  # the other may be in a wrapper of PEFT's
    owner.weight = torch.nn.Parameter(owner.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return True
