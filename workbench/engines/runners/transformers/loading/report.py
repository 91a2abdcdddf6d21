"""Check the library's report of a load. Left alone, it would go on with tensors missing or left over."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from workbench.engines.runners import tensor_names
from workbench.types.errors import LaunchError
from workbench.types.plan import Plan

_LEARNED = re.compile(r"\.(weight|bias|weight_scale\w*)$")
_MASK = re.compile(r"\.(attn|attention|crossattention)\.bias$")  # older models stored their causal mask


def check_report(model: Any, report: dict[str, Any], plan: Plan, stored_names: list[str]) -> None:
    """Raise LaunchError unless the checkpoint's tensors and the model's are the same."""
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise LaunchError(
            f"{name} has the shape {tuple(stored)}, and the config makes it {tuple(expected)}.",
            "Check that config and weights belong to the same model.",
        )
    is_embedder = plan.pooling and plan.pooling.modes  # it has no use for BERT's own pooler
    if missing := sorted(k for k in report["missing_keys"] if not (is_embedder and k.startswith("pooler."))):
        tensor_names.refuse_unmerged(stored_names, plan.checkpoint.source)
        if len(missing) > len(model.state_dict()) / 2 and report["unexpected_keys"]:
            raise LaunchError(
                f"The checkpoint has names such as {min(report['unexpected_keys'])}, and the config's model "
                f"has names such as {missing[0]}.",
                "If a wrapper or a training state was saved, call save_pretrained() on the model within it. "
                "Or else put back the config.json of these weights.",
            )
        raise LaunchError(
            f"The checkpoint lacks {len(missing)} of the model's tensors, among them {missing[0]}, so it "
            "would answer at random.",
            "Check that it is a complete model.",
        )
    if empty := [
        name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta
    ]:
        raise LaunchError(
            f"{len(empty)} of the model's tensors were left on the meta device, among them {empty[0]}.",
            "Its code does not suit this transformers: try %llm install transformers --upgrade",
        )
    if plan.pooling and "num_hidden_layers" in plan.pooling.config_kwargs:  # its authors cut it short
        return
    if not plan.options.force and plan.quantization == plan.options.quantize:  # quantizers leave much behind
        _refuse_unused(model, report["unexpected_keys"], stored_names)


def _refuse_unused(model: Any, unexpected: Iterable[str], stored_names: list[str]) -> None:
    """Raise LaunchError for weights within the model's layers that its config has no place for.

    Whole other parts, such as a value head or a vision encoder, do not change the answer.
    """
    lists = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    own = f"{model.base_model_prefix}."
    places = tuple(f"{name.removeprefix(own)}." for name in (*lists, "lm_head"))
    drafts = tensor_names.draft_layers(stored_names)
    if unused := sorted(
        name
        for name in unexpected
        if name.removeprefix(own).startswith(places)
        and (name != "lm_head.weight" and _LEARNED.search(name) and not _MASK.search(name))
        and tensor_names.layer_of(name) not in drafts
        and not (name.startswith("lm_head.") and model.get_output_embeddings() is None)
    ):
        raise LaunchError(
            f"The config has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}, "
            "so it would answer as another model.",
            "Put back the config.json that was saved with these weights. --force does without those tensors.",
        )
