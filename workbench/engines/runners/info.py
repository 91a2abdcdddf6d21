"""Build the parts of an EngineInfo that all generating runners share."""

from typing import Any

from workbench.engines.base import NO_TEMPLATE
from workbench.engines.batching.slot_cache import Slots
from workbench.engines.text.chat import reply_prefix
from workbench.engines.text.tokenizer import Tokenizer
from workbench.engines.text.tool_formats import recognize
from workbench.types.errors import Failure, InputError
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Capability, EngineInfo


def describe(plan: Plan, tokenizer: Tokenizer, notes: list[str], **fields: Any) -> EngineInfo:
    """Return the EngineInfo of a loaded model. `fields` holds those that only the runner knows."""
    capabilities: set[Capability] = {"steps", "kv_map"}
    if tokenizer.template:
        capabilities.add("chat")
    if fields.get("max_frames"):
        capabilities.add("media")
    elif plan.has_vision and not fields.get("vision_error"):
        where = "as a model object" if plan.live_model else f"on {plan.engine}"
        remedy = "For images, launch its files on transformers."
        fields["vision_error"] = Failure.of(InputError(f"This model takes only text {where}.", remedy))
    fields.setdefault("dtype", plan.dtype)
    return EngineInfo(
        engine=plan.engine,
        device=", ".join(device.id for device in plan.devices) or plan.device,
        node=plan.node,
        context=plan.context,
        capabilities=frozenset(capabilities),
        num_blocks=plan.kv_tokens // BLOCK_TOKENS,
        block_tokens=BLOCK_TOKENS,
        notes=(*plan.notes, *notes, *([] if tokenizer.template else [NO_TEMPLATE])),
        quantization=plan.quantization,
        tool_format=plan.options.tool_format or recognize(tokenizer.template),
        reply_prefix=reply_prefix(tokenizer) if tokenizer.template else "",
        **fields,
    )


def slot_notes(slots: Slots) -> list[str]:
    if slots.trim:
        return []
    return ["Its cache cannot be cut back, so only a continued conversation reuses its prefix."]
