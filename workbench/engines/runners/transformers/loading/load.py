"""Build a runner from a Plan: load the model, tune it, and choose the cache that it can use."""

from typing import Any

import torch
import transformers

from workbench.engines.batching.paged_cache import PagedCache
from workbench.engines.runners import parity
from workbench.engines.runners.info import describe
from workbench.engines.runners.library_defaults import with_adapters_own
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.attention.kv_pool import KVPool
from workbench.engines.runners.transformers.forward import (
    PAGED_ATTENTION,
    PagedForward,
    set_attention,
)
from workbench.engines.runners.transformers.layers.lean_layers import make_lean
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.layers.packed_linear import PackedLinear, pack_linears
from workbench.engines.runners.transformers.loading.caches import choose_cache
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.loading.weights import load_model, own_weights
from workbench.engines.runners.transformers.runner import TransformersRunner, own_threads, return_freed_memory
from workbench.engines.runners.transformers.vision.encoder import outside_the_decoder
from workbench.engines.runners.transformers.vision.loader import VisionLoader
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.generation_config import read_generation
from workbench.types.errors import innermost
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Adjustment, Progress


def load_runner(plan: Plan, telemetry: Telemetry) -> TransformersRunner:
    telemetry.log(f"transformers {transformers.__version__}, torch {torch.__version__}")
    adjustments: set[Adjustment] = set()
    model = load_model(plan, telemetry, plan.read_as, adjustments)
    of_model = read_generation(model.generation_config.to_dict())
    generation = with_adapters_own(of_model, plan.adapter.path) if plan.adapter else of_model
    is_beside = (
        plan.adapter and "adapter_config.json" in plan.checkpoint.stamps
    )  # the library would add it too
    if generation != of_model or plan.has_adapter_settings or is_beside:
        adjustments.add("adapter_settings")
    tokenizer = LibraryTokenizer.load(
        plan.tokenizer_folder,
        vocab_size=model.config.get_text_config().vocab_size,
        end_ids=generation.end_ids,
        with_code=plan.options.trust_remote_code,
    )
    notes: list[str] = []
    with torch.inference_mode():
        # Quantized kernels round their inputs too, and differently from batch to batch.
        reference = Reference(model, parity.token_ids(tokenizer), plan.quantization or plan.dtype)
    if not reference.is_finite:
        raise not_finite()
    vision = VisionLoader(plan, telemetry)
    if plan.has_vision:
        vision.begin(model, tokenizer)

    linear, layers = "plain", "library"
    if plan.tune and plan.device == "cpu" and plan.dtype == "float32" and not plan.quantization:
        try:
            linear, layers = _tune(model, plan, reference, telemetry)
        except Exception as error:
            notes.append(f"It runs without packed weights, which failed their check ({innermost(error)}).")
            model, vision = None, VisionLoader(plan, telemetry)
        if model is None:  # out here, where no traceback keeps the first copy alive
            model = load_model(plan, telemetry)
            if plan.has_vision:
                vision.begin(model, tokenizer)

    own_weights(model)  # those that were left for packing, and were not packed
    telemetry.advance(Progress("Checking the model"))
    long_rope = LongRope(model)
    with torch.inference_mode():
        forward, cache, kv_bytes = choose_cache(model, plan, reference, long_rope, notes)
    vision.finish(model, forward, long_rope)
    notes += vision.notes
    return_freed_memory()
    info = describe(
        plan,
        tokenizer,
        notes,
        generation=generation,
        adjustments=adjustments,
        weights_bytes=_weights_bytes(model),
        kv_bytes=kv_bytes,
        cache="paged" if isinstance(cache, PagedCache) else "native",
        linear=linear,
        layers=layers,
        max_frames=vision.max_frames,
        vision_error=vision.vision_error,
    )
    return TransformersRunner(
        info, tokenizer, cache, forward, own_threads(plan), long_rope.threshold, vision.mm_encoder
    )


def _tune(model: Any, plan: Plan, reference: Reference, telemetry: Telemetry) -> tuple[str, str]:
    """Pack the weights and check parity. Return the `linear` and `layers` fields of EngineInfo."""
    is_lean = make_lean(model)
    spared = outside_the_decoder(model) if plan.has_vision else ()  # packing pays only with few rows
    linear = pack_linears(
        model, lambda done, total: telemetry.advance(Progress("Packing weights", done, total)), spared
    )
    with torch.inference_mode():
        if is_lean:
            set_attention(model, PAGED_ATTENTION)
            reference.check_forward(
                PagedForward(model, KVPool(2, BLOCK_TOKENS), LongRope(model), in_place=False)
            )
        else:
            reference.check_model(model)
    return linear, "lean" if is_lean else "library"


def _weights_bytes(model: torch.nn.Module) -> int:
    packed = sum(module.num_bytes for module in model.modules() if isinstance(module, PackedLinear))
    packed += sum(buffer.nbytes for name, buffer in model.named_buffers() if name.endswith(".qweight"))
    return packed + sum(parameter.nbytes for parameter in model.parameters())
