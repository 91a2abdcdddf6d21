"""Choose the KV cache that a model can use, by trying each kind."""

from typing import Any

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.paged_cache import PagedCache
from workbench.engines.batching.slot_cache import SlotCache, Slots
from workbench.engines.diagnosis import is_out_of_memory
from workbench.engines.runners.transformers.attention import in_place
from workbench.engines.runners.transformers.attention.kv_pool import KVPool
from workbench.engines.runners.transformers.forward import (
    PAGED_ATTENTION,
    Forward,
    NativeForward,
    PagedForward,
    set_attention,
)
from workbench.engines.runners.transformers.layers.long_rope import LongRope
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.types.errors import LaunchError, innermost
from workbench.types.plan import BLOCK_TOKENS, Plan


def choose_cache(
    model: Any, plan: Plan, reference: Reference, long_rope: LongRope, notes: list[str]
) -> tuple[Forward, KVCache, int]:
    """Return a Forward, its cache and the cache's size in bytes.

    They are paged if that passes the parity check. Otherwise they are native, and `notes` gains the reason.
    """
    num_blocks = plan.kv_tokens // BLOCK_TOKENS
    own_attention = model.config.get_text_config()._attn_implementation
    try:
        paged, kv_pool = paged_forward(model, plan, long_rope)
        reference.check_forward(paged)
        return paged, PagedCache(num_blocks, BLOCK_TOKENS), kv_pool.num_bytes
    except Exception as error:  # model code that cannot be packed fails in any number of ways
        if is_out_of_memory(error):
            raise LaunchError("The KV cache does not fit beside the weights.", "Lower --kv-tokens.") from None
        reason = str(error) if type(error) is ValueError else innermost(error)
        notes.append(
            f"Paging cannot serve it ({reason}), so each request has a native cache and its own forward "
            "pass, and only a continued conversation reuses its prefix."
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


def paged_forward(model: Any, plan: Plan, long_rope: LongRope) -> tuple[PagedForward, KVPool]:
    """Switch the model to paged attention. Raise ValueError if it cannot use that."""
    kv_pool = KVPool(max(2, plan.kv_tokens // BLOCK_TOKENS), BLOCK_TOKENS)  # the check needs two
    forward = PagedForward(
        model, kv_pool, long_rope, in_place=plan.tune and plan.device == "cpu" and in_place.works()
    )
    if not model._can_set_attn_implementation():
        raise ValueError("it has attention code of its own")
    set_attention(model, PAGED_ATTENTION)
    return forward, kv_pool
