"""Build a runner from a Plan: load the model, tune it, and choose the cache that it can use."""

from functools import partial
from typing import Any

import torch
import transformers

from workbench.engines.base import CHECKING_FAST_PATHS
from workbench.engines.runners import parity
from workbench.engines.runners.cpu_kernels import cannot_quantize, plain_path_note, reason_of
from workbench.engines.runners.info import describe
from workbench.engines.runners.kernels.cpu.linear import LinearMethod, main_format
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.library_defaults import with_adapters_own
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.fast_paths.choice import FastPaths
from workbench.engines.runners.transformers.forward import PAGED_ATTENTION, PagedForward, set_attention
from workbench.engines.runners.transformers.hooks import Hooks
from workbench.engines.runners.transformers.layers.fused_layer import (
    FusedLayer,
    fuse_layers,
    has_known_layers,
    read_settings,
)
from workbench.engines.runners.transformers.layers.kernel_linear import (
    pack_layers,
    packed_matrices,
    to_pack,
    use_dequantized,
    weights_bytes,
)
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.loading.caches import cache_facts, choose_cache
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.loading.weights import load_model, own_weights
from workbench.engines.runners.transformers.runner import TransformersRunner, own_threads, return_freed_memory
from workbench.engines.runners.transformers.vision.encoder import outside_the_decoder
from workbench.engines.runners.transformers.vision.loader import VisionLoader
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.generation_config import read_generation
from workbench.types.plan import Plan
from workbench.types.records import Adjustment, Progress


def load_runner(
    plan: Plan, telemetry: Telemetry, pool: ThreadPool | None, notes: list[str]
) -> TransformersRunner:
    telemetry.log(f"transformers {transformers.__version__}, torch {torch.__version__}")
    adjustments: set[Adjustment] = set()
    model = load_model(plan, telemetry, plan.read_as if pool else None, adjustments)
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
    method = LinearMethod(pool, plan.options.quantize) if pool and plan.is_packed else None
    if method and method.quantize and has_known_layers(model):
        use_dequantized(model, _to_pack(model, plan, method))
    elif (
        method and method.quantize
    ):  # its code may read a layer's weight, so the reference needs the packed ones
        try:
            pack_layers(model, _to_pack(model, plan, method), partial(_show_packing, telemetry))
        except ValueError as error:
            raise cannot_quantize(reason_of(error)) from None
        method = None
    with torch.inference_mode():
        reference = Reference(model, parity.token_ids(tokenizer), plan.precision)
    if not reference.is_finite:
        raise not_finite()
    vision = VisionLoader(plan, telemetry)
    if plan.has_vision:
        vision.begin(model, tokenizer)

    if method:
        try:
            notes += _pack(model, plan, method, reference, telemetry)
        except Exception as error:  # model code that reaches into its layers fails in any number of ways
            notes.append(plain_path_note(plan, reason_of(error)))
            model, pool, vision = None, None, VisionLoader(plan, telemetry)
        if model is None:  # out here, where no traceback keeps the first copy alive
            model = load_model(plan, telemetry)
            if plan.has_vision:
                vision.begin(model, tokenizer)

    own_weights(model)  # those that were left for packing, and were not packed
    telemetry.advance(Progress("Checking the model"))
    long_rope = LongRope(model)
    with torch.inference_mode():
        forward, cache, kv_bytes = choose_cache(model, plan, reference, long_rope, notes, pool)
    vision.finish(model, forward, long_rope)
    notes += vision.notes
    if plan.fast_paths:
        telemetry.advance(Progress(CHECKING_FAST_PATHS))
    fast_paths = FastPaths(plan, telemetry, notes)
    fastest = fast_paths.fastest_forward(forward, parity.token_ids(tokenizer))
    samples_on_device = fast_paths.check_sampler(model.device)
    return_freed_memory()
    info = describe(
        plan,
        tokenizer,
        notes,
        generation=generation,
        adjustments=adjustments,
        weights_bytes=weights_bytes(model),
        kv_bytes=kv_bytes,
        linear=main_format(packed_matrices(model)),
        layers="fused" if any(isinstance(module, FusedLayer) for module in model.modules()) else "library",
        fast_paths=tuple(fast_paths.passed),
        max_frames=vision.max_frames,
        vision_error=vision.vision_error,
        **cache_facts(forward, model),
    )
    return TransformersRunner(
        info,
        tokenizer,
        cache,
        fastest,
        own_threads(plan),
        long_rope.threshold,
        vision.mm_encoder,
        samples_on_device,
        is_asynchronous=bool(fast_paths.passed),
        hooks=Hooks(model),
    )


def _to_pack(model: Any, plan: Plan, method: LinearMethod) -> dict[str, LinearMethod]:
    return to_pack(model, method, outside_the_decoder(model) if plan.has_vision else ())


def _pack(
    model: Any, plan: Plan, method: LinearMethod, reference: Reference, telemetry: Telemetry
) -> list[str]:
    """Give the model's weights to the kernels, and check parity. Return the card's notes."""
    on_progress = partial(_show_packing, telemetry)
    settings, notes = [], []
    try:
        settings = read_settings(model) if has_known_layers(model) else []
    except ValueError as error:
        notes = [f"It runs the library's layers, which are slower than the fused ones: {error}."]
    if settings:
        fuse_layers(model, settings, method, on_progress)
    pack_layers(model, _to_pack(model, plan, method), on_progress)
    with torch.inference_mode():
        if settings:
            set_attention(model, PAGED_ATTENTION)
            reference.check_forward(PagedForward(model, parity.CACHE_SIZE, LongRope(model), method.pool))
        else:
            reference.check_model(model)
    return notes


def _show_packing(telemetry: Telemetry, done: int, total: int) -> None:
    telemetry.advance(Progress("Packing weights", done, total))
