"""Put a PEFT LoRA on a loaded model."""

from typing import Any

from workbench.engines.diagnosis import diagnose
from workbench.types.errors import LaunchError
from workbench.types.plan import Plan


def with_adapter(model: Any, plan: Plan) -> Any:
    """Return the model with the plan's LoRA. It is merged only into unquantized float32 weights."""
    import peft  # takes a second

    assert plan.adapter
    config = peft.PeftConfig.from_pretrained(plan.adapter.path)
    config.inference_mode = True
    event = f"{plan.adapter.source} does not fit this model"
    base = config.base_model_name_or_path
    remedy = f"Launch the model that it was trained on{f', {base}' if base else ''}."
    try:
        wrapped = peft.PeftModelForCausalLM(model, config)
        report = wrapped.load_adapter(plan.adapter.path, "default", torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        raise diagnose(LaunchError, event, error, plan.engine, remedy) from None
    if odd := [*report.missing_keys, *report.unexpected_keys]:  # the library would go on without them
        raise LaunchError(f"{event}: {len(odd)} tensors have no counterpart, among them {odd[0]}.", remedy)
    if plan.dtype == "float32" and not plan.quantization:  # narrower weights would round the change away
        return wrapped.merge_and_unload()
    return wrapped.get_base_model()
