"""Load a checkpoint with transformers, and write down what the fused model needs to answer as that does."""

import traceback
from typing import Any

import torch
import transformers

from workbench.engines.runners import parity
from workbench.engines.runners.cpu_kernels import start_kernels
from workbench.engines.runners.fused.recipe import CHECKED_WINDOW, Declined, Recipe, Rope
from workbench.engines.runners.fused.tensors import StoredTensors
from workbench.engines.runners.kernels.cpu.linear import LinearMethod
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.saved_tokenizer import state_of
from workbench.engines.runners.transformers.layers.fused_layer import has_known_layers, read_settings
from workbench.engines.runners.transformers.layers.kernel_linear import to_pack, use_dequantized
from workbench.engines.runners.transformers.layers.narrow import embedding_scale
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.loading.weights import load_model
from workbench.engines.runners.transformers.runner import return_freed_memory
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.generation_config import read_generation
from workbench.types.errors import Failure, WorkbenchError
from workbench.types.plan import Plan

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with a text's length


def make_recipe(plan: Plan, telemetry: Telemetry) -> Recipe | Declined:
    found: Recipe | Declined
    try:
        found = _read(load_model(plan, telemetry, plan.read_as), plan, telemetry)
    except WorkbenchError as error:
        found = Declined(Failure.of(error))
    except Exception:  # loading it for the library's model will explain this, if it happens again
        telemetry.log(traceback.format_exc())
        found = Declined()
    if plan.in_kernel:
        return_freed_memory()
    return found


def _read(model: Any, plan: Plan, telemetry: Telemetry) -> Recipe | Declined:
    config, embedding, stored = (
        model.config,
        model.get_input_embeddings(),
        StoredTensors(plan.checkpoint.weights),
    )
    is_known = has_known_layers(model) and not getattr(config, "final_logit_softcapping", None)
    if not (is_known and all(stored.can_read(name) for name, _ in model.named_parameters())):
        return Declined(is_lasting=True)
    try:
        layers = read_settings(model)
        ropes = {layer.kind: _rope(model.get_decoder().rotary_emb, layer.kind) for layer in layers}
    except ValueError:
        return Declined(is_lasting=True)
    generation = read_generation(model.generation_config.to_dict())
    tokenizer = transformers.AutoTokenizer.from_pretrained(plan.tokenizer_folder, trust_remote_code=False)
    state = state_of(tokenizer)
    token_ids = parity.token_ids(LibraryTokenizer(tokenizer, vocab_size=config.vocab_size, end_ids=()))
    if plan.options.quantize and (pool := start_kernels(plan, telemetry, [])):
        use_dequantized(model, to_pack(model, LinearMethod(pool, plan.options.quantize)))
    if any(layer.window for layer in layers):
        config.sliding_window = CHECKED_WINDOW
    with torch.inference_mode():
        reference = Reference(model, token_ids, "float32")
    if not reference.is_finite:
        raise not_finite()
    return Recipe(
        layers=layers,
        ropes=ropes,
        embedding_scale=embedding_scale(embedding) or 1.0,
        is_tied=model.get_output_embeddings().weight is embedding.weight,
        tensor_names={name for name, _ in model.named_parameters()},
        vocab_size=config.vocab_size,
        generation=generation,
        tokenizer=state,
        token_ids=token_ids,
        logits={position: reference.logits[position].tobytes() for position in parity.POSITIONS},
        versions=f"transformers {transformers.__version__}, torch {torch.__version__}",
    )


def _rope(module: Any, kind: str) -> Rope:
    prefix = kind and f"{kind}_"
    if (module.rope_type[kind] if kind else module.rope_type) not in _FIXED_ROPES:
        raise ValueError("its rotations change with a text's length")
    return Rope(
        getattr(module, f"{prefix}inv_freq").tolist(), float(getattr(module, f"{prefix}attention_scaling"))
    )
