"""Build the parts of an EngineInfo that all generating runners share."""

from collections.abc import Iterable
from typing import Any

from workbench.engines.base import NO_TEMPLATE
from workbench.engines.batching.slot_cache import Slots
from workbench.engines.text.chat import reply_prefix
from workbench.engines.text.end_of_turn import end_of_turn
from workbench.engines.text.generation_config import refuse_settings
from workbench.engines.text.recognition import recognize
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import Failure, InputError
from workbench.types.generation import Generation, TokenRules
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Adjustment, Capability, EngineInfo


def describe(
    plan: Plan,
    tokenizer: Tokenizer,
    notes: list[str],
    *,
    generation: Generation | None = None,
    adjustments: Iterable[Adjustment] = (),
    **fields: Any,
) -> EngineInfo:
    """Return the EngineInfo of a loaded model. `fields` holds those that only the runner knows."""
    adjusted = set(adjustments)
    if end_of_turn(tokenizer):
        adjusted.add("end_of_turn")
    if generation:
        notes = [*notes, *_generation_notes(plan, generation)]
        fields |= {"defaults": generation.defaults, "rules": generation.rules.within(tokenizer.vocab_size)}
        if fields["rules"] != TokenRules():
            adjusted.add("generation_config")
    capabilities: set[Capability] = {"steps", "kv_map"}
    if tokenizer.template:
        capabilities.add("chat")
    if fields.get("max_frames"):
        capabilities.add("media")
    elif plan.has_vision and not fields.get("vision_error"):
        where = "as a model object" if plan.live_model else f"on {plan.engine}"
        remedy = "For images, launch its files with --engine transformers."
        fields["vision_error"] = Failure.of(InputError(f"This model takes only text {where}.", remedy))
        if not plan.live_model:
            notes = [*notes, fields["vision_error"].message]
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
        tool_format=plan.options.tool_format or recognize(tokenizer.template, tokenizer.render_chat),
        reply_prefix=reply_prefix(tokenizer) if tokenizer.template else "",
        adjustments=frozenset(adjusted),
        **fields,
    )


def _generation_notes(plan: Plan, generation: Generation) -> list[str]:
    notes = refuse_settings(generation.unsupported, plan.engine, is_forced=plan.options.force)
    if (generation.max_length or plan.context) < plan.context and not generation.defaults.max_tokens:
        notes.append(
            f"The max_length of its generation config, {generation.max_length:,} tokens, is no limit here. "
            "max_tokens limits a reply."
        )
    return notes


def slot_notes(slots: Slots) -> list[str]:
    if slots.trim:
        return []
    return ["Its cache cannot be cut back, so only a continued conversation reuses its prefix."]
