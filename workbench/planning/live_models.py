"""Plan the launch of a model object of the notebook. Only its KV cache needs room."""

import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from workbench.engines.specs.built_in import TRANSFORMERS
from workbench.planning.machine import hardware
from workbench.planning.metadata.config import live_model_metadata
from workbench.planning.sizing.sizes import make_plan
from workbench.types.checking import changed
from workbench.types.errors import InputError, LaunchError, TooLargeError, WorkbenchError
from workbench.types.live_model import LiveModel
from workbench.types.options import DType, LaunchOptions
from workbench.types.plan import Checkpoint, Hardware, Plan
from workbench.types.records import Progress
from workbench.types.units import parse_bytes

_OPTIONS = {
    *("name", "context", "memory", "kv_tokens", "max_batch", "max_step_tokens", "prefix_cache"),
    *("speculate", "tool_format", "force", "record"),
}
_IMPLIED = {"engine": TRANSFORMERS.name, "in_kernel": True}
_SAVE_IT = "Save it and its tokenizer with save_pretrained(), and launch that folder."


def is_object(source: object) -> bool:
    return hasattr(source, "named_parameters")


def normalize_live_model(
    model: Any, tokenizer: Any, options: LaunchOptions
) -> tuple[LiveModel, LaunchOptions]:
    """Check a model object and its tokenizer.

    Return them as a LiveModel, with the options that they imply.
    """
    live_model = LiveModel(model, getattr(tokenizer, "tokenizer", tokenizer))  # a processor holds one
    _check_model(live_model)
    _check_tokenizer(live_model)
    placed = {"device": _device(live_model.base), "dtype": _dtype(live_model.base)}
    for name, value in changed(options).items():
        if name not in _OPTIONS and value != (_IMPLIED | placed).get(name):
            raise InputError(
                f"{name}={value!r} does not apply to a model object, which runs in the kernel as it is.",
                f"Leave it out. Or: {_SAVE_IT}",
                option=name,
            )
    # Not the name of its source, or it would replace the model that it is to be compared with.
    name = f"{Path(live_model.base.config.name_or_path or '').name or type(live_model.base).__name__}-live"
    memory = parse_bytes(options.memory) if options.memory else None
    return live_model, replace(options, name=options.name or name, memory=memory, **_IMPLIED | placed)


class LiveModelPlanner:
    """A LiveModelPlanner has the interface of LaunchPlanner, for a model that is already in memory."""

    def __init__(
        self, live_model: LiveModel, options: LaunchOptions, adjust: Callable[[Hardware], Hardware]
    ) -> None:
        self._live_model, self._options, self._adjust = live_model, options, adjust
        self.metadata = live_model_metadata(live_model.base.config.to_dict(), str(options.dtype))

    def check_readable(self) -> None:
        pass

    def is_current(self, plan: Plan) -> bool:
        return False  # a new launch costs little, and sizes the KV cache for the object as it is now

    def download_bytes(self, engine: str) -> int:
        return 0

    def download(self, plan: Plan, on_progress: Callable[[Progress], None]) -> Plan:
        return plan

    def choose(self) -> tuple[Plan, str]:
        return self.plan_for(TRANSFORMERS.name), "the model is an object of this process"

    def next_plan(self, failures: Mapping[str, WorkbenchError]) -> None:
        return None

    def plan_for(self, engine: str) -> Plan:
        if engine != TRANSFORMERS.name:
            raise LaunchError(f"{engine} cannot run a model object.", _SAVE_IT)
        options, live_model = self._options, self._live_model
        machine = self._adjust(
            hardware.detect(TRANSFORMERS, sys.executable, cpu_only=options.device == "cpu")
        )
        checkpoint = Checkpoint(f"object:{options.name}", f"a {type(live_model.model).__name__}")
        try:
            plan = make_plan(checkpoint, self.metadata, machine, options, TRANSFORMERS, tune=False)
        except TooLargeError as error:
            remedy = error.remedy or "Free some memory, or raise --memory."
            raise TooLargeError(error.cause, f"{remedy} --force launches it anyway.") from None
        return replace(
            plan,
            live_model=live_model,
            tune=hardware.is_tuning_on(),
            version=version("transformers"),
            num_parameters=sum(parameter.numel() for parameter in live_model.base.parameters()),
        )


def _check_model(live_model: LiveModel) -> None:
    for config in (c for model in live_model.wrappers for c in getattr(model, "peft_config", {}).values()):
        kind = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
        if config.is_prompt_learning or kind in ("aLoRA", "XLORA", "POLY", "ADAPTION_PROMPT"):
            raise InputError(
                f"A {kind} adapter works on whole prompts, and cannot be served in a batch.",
                "Use a LoRA, or another adapter that only changes layers.",
            )
    model = live_model.base
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise InputError(
            f"A {type(model).__name__} is not a causal language model of transformers.",
            "Load it with AutoModelForCausalLM.",
        )
    if empty := [
        name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta
    ]:
        raise InputError(
            f"{len(empty)} of this model's tensors are on the meta device, and hold no values: "
            f"{', '.join(empty[:3])}{', …' if len(empty) > 3 else ''}",
            "Load it without offloading, or launch the folder or the Hub id that it came from.",
        )


def _check_tokenizer(live_model: LiveModel) -> None:
    if not hasattr(live_model.tokenizer, "apply_chat_template"):
        given = "" if live_model.tokenizer is None else f", not a {type(live_model.tokenizer).__name__}"
        raise InputError(
            f"A model object needs its transformers tokenizer{given}.",
            "Give it as tokenizer=tok, or as --tokenizer tok.",
        )
    if (size := live_model.tokenizer.vocab_size) > (
        limit := live_model.base.config.get_text_config().vocab_size
    ):
        raise InputError(
            f"The tokenizer has {size:,} tokens, and the model only {limit:,}.", "Give the model's own."
        )


def _device(model: Any) -> str:
    devices = sorted({str(parameter.device).replace("mps:0", "mps") for parameter in model.parameters()})
    if len(devices) > 1 or not devices[0].startswith(("cpu", "cuda", "mps")):
        raise InputError(
            f"The model is on {' and '.join(devices)}, and must be on one CPU, CUDA or MPS device.",
            "Move it there with .to().",
        )
    return devices[0]


def _dtype(model: Any) -> str:
    if (dtype := str(model.dtype).removeprefix("torch.")) not in get_args(DType):
        raise InputError(f"A model in {dtype} cannot be served.", "Convert it, as by model.float().")
    return dtype
