"""Choose the KV cache that a model can use, by trying each kind."""

from contextlib import suppress
from typing import Any

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.slot_cache import SlotCache, Slots
from workbench.engines.diagnosis import is_out_of_memory
from workbench.engines.runners.cache_size import CacheSize
from workbench.engines.runners.cpu_kernels import reason_of
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.transformers.forward import (
    PAGED_ATTENTION,
    Forward,
    NativeForward,
    PagedForward,
    set_attention,
)
from workbench.engines.runners.transformers.hooks import Hooks
from workbench.engines.runners.transformers.layer_kinds import attention_windows, count_layers
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.recurrent.mixers import find_mixers
from workbench.types.errors import LaunchError
from workbench.types.plan import BLOCK_TOKENS, Plan


def choose_cache(
    model: Any,
    plan: Plan,
    reference: Reference,
    long_rope: LongRope,
    notes: list[str],
    pool: ThreadPool | None,
) -> tuple[Forward, KVCache, int]:
    """Return a Forward, its cache and the cache's size in bytes.

    They are paged if that passes the parity check. Otherwise they are native, and `notes` gains the reason.
    """
    num_blocks = plan.kv_tokens // BLOCK_TOKENS
    own_attention = model.config.get_text_config()._attn_implementation
    try:
        paged = checked_paged_forward(model, plan, reference, long_rope, pool)
        if pool and not paged.pool:
            notes.append(
                "Its attention takes the plain path, which is slower: the CPU kernel failed its check."
            )
        return paged, paged.size.make_cache(plan.max_step_tokens), paged.backend.num_bytes
    except Exception as error:  # model code that cannot be packed fails in any number of ways
        if is_out_of_memory(error):
            raise LaunchError("The KV cache does not fit beside the weights.", "Lower --kv-tokens.") from None
        notes.append(
            f"Paging cannot serve it ({reason_of(error)}), so each request has a native cache and its own "
            "forward pass, and only a continued conversation reuses its prefix."
        )
    set_attention(model, own_attention)
    native = _native_forward(model, reference, long_rope)
    return native, SlotCache(num_blocks, BLOCK_TOKENS, Slots(plan.max_batch, native.drop)), plan.kv_bytes


def _native_forward(model: Any, reference: Reference, long_rope: LongRope) -> NativeForward:
    try:
        reference.check_forward(NativeForward(model, long_rope, takes_chunks=True))
    except Exception:
        reference.check_forward(NativeForward(model, long_rope, takes_chunks=False))
        return NativeForward(model, long_rope, takes_chunks=False)
    return NativeForward(model, long_rope, takes_chunks=True)


def checked_paged_forward(
    model: Any, plan: Plan, reference: Reference, long_rope: LongRope, pool: ThreadPool | None
) -> PagedForward:
    """Return a PagedForward that has passed the parity check: in the kernels if it can, or else SDPA."""
    if pool:
        with suppress(Exception):  # as for heads that are too large
            reference.check_forward(forward := paged_forward(model, plan, long_rope, pool))
            return forward
    reference.check_forward(forward := paged_forward(model, plan, long_rope, None))
    return forward


def paged_forward(model: Any, plan: Plan, long_rope: LongRope, pool: ThreadPool | None) -> PagedForward:
    """Switch the model to paged attention. Raise ValueError if it cannot use that."""
    config = model.config.get_text_config()
    window = max((own.size for own in attention_windows(config) if own), default=0)
    size = CacheSize.of(plan, window, has_states=bool(find_mixers(model)))
    forward = PagedForward(model, size, long_rope, pool)
    if count_layers(config)[0]:
        if not model._can_set_attn_implementation():
            raise ValueError("it has attention code of its own")
        set_attention(model, PAGED_ATTENTION)
    return forward


def cache_facts(forward: Forward | None, model: Any = None) -> dict[str, Any]:
    """Return the fields of an EngineInfo that follow from how a model runs. None stands for one at a time."""
    if not isinstance(forward, PagedForward):
        return {"cache": "native", "internals": Hooks(model).internals(is_paged=False) if forward else None}
    sizes = {"num_states": forward.size.num_states, "window": forward.size.window}
    return {"cache": "paged", "internals": Hooks(model).internals(is_paged=True)} | sizes
