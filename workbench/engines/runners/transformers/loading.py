"""From a Plan to a runner: load, tune, and choose the cache that the model can use."""

from typing import Any

import torch
import transformers

from workbench.engines.batching.paged_cache import PagedCache
from workbench.engines.runners import rehearsal
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.info import describe
from workbench.engines.runners.library_defaults import read_defaults, read_end_ids
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.caches import choose_cache
from workbench.engines.runners.transformers.checks import Reference
from workbench.engines.runners.transformers.forward import (
    PAGED_ATTENTION,
    PagedForward,
)
from workbench.engines.runners.transformers.lean_layers import make_lean
from workbench.engines.runners.transformers.long_rope import LongRope
from workbench.engines.runners.transformers.packed_linear import PackedLinear, pack_linears
from workbench.engines.runners.transformers.pages import Pages
from workbench.engines.runners.transformers.runner import TransformersRunner, return_freed_memory
from workbench.engines.runners.transformers.weights import load_model
from workbench.engines.telemetry import Telemetry
from workbench.types.errors import innermost
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Progress


def load_runner(plan: Plan, telemetry: Telemetry) -> TransformersRunner:
    telemetry.log(f"transformers {transformers.__version__}, torch {torch.__version__}")
    model = load_model(plan, telemetry, plan.read_as)
    tokenizer = LibraryTokenizer.load(
        plan.tokenizer_folder,
        vocab_size=model.config.get_text_config().vocab_size,
        end_ids=read_end_ids(model.generation_config),
        with_code=plan.options.trust_remote_code,
    )
    defaults, notes = read_defaults(model.generation_config)
    with torch.inference_mode():
        # Quantised kernels round their inputs too, and differently from batch to batch.
        reference = Reference(model, rehearsal.token_ids(tokenizer), plan.quantization or plan.dtype)
    if not reference.is_finite:
        raise not_finite()

    linear, layers = "plain", "library"
    if plan.tune and plan.device == "cpu" and plan.dtype == "float32" and not plan.quantization:
        try:
            linear, layers = _tune(model, reference, telemetry)
        except Exception as error:
            notes.append(f"It runs without packed weights, which failed their check ({innermost(error)}).")
            model = None
        if model is None:  # out here, where no traceback keeps the first copy alive
            model = load_model(plan, telemetry)

    telemetry.advance(Progress("Checking the model"))
    long_rope = LongRope(model)
    with torch.inference_mode():
        forward, cache, kv_bytes = choose_cache(model, plan, reference, long_rope, notes)
    return_freed_memory()
    info = describe(
        plan,
        tokenizer,
        notes,
        defaults=defaults,
        weights_bytes=_weights_bytes(model),
        kv_bytes=kv_bytes,
        cache="paged" if isinstance(cache, PagedCache) else "native",
        linear=linear,
        layers=layers,
    )
    # In the kernel, the number of threads is the notebook's own setting.
    is_ours = plan.device == "cpu" and not plan.in_kernel
    threads = Threads(torch.get_num_threads() if is_ours else 1, torch.set_num_threads)
    return TransformersRunner(info, tokenizer, cache, forward, long_rope.threshold, threads)


def _tune(model: Any, reference: Reference, telemetry: Telemetry) -> tuple[str, str]:
    is_lean = make_lean(model)
    linear = pack_linears(
        model, lambda done, total: telemetry.advance(Progress("Packing weights", done, total))
    )
    with torch.inference_mode():
        if is_lean:
            model.set_attn_implementation(PAGED_ATTENTION)
            reference.check_forward(
                PagedForward(model, Pages(2, BLOCK_TOKENS), LongRope(model), in_place=False)
            )
        else:
            reference.check_model(model)
    return linear, "lean" if is_lean else "library"


def _weights_bytes(model: torch.nn.Module) -> int:
    packed = sum(module.num_bytes for module in model.modules() if isinstance(module, PackedLinear))
    return packed + sum(parameter.nbytes for parameter in model.parameters())
