"""A module view is a second set of modules around a model's own tensors.

We can change the view freely, and never change the original.
"""

from copy import copy, deepcopy
from functools import partial
from types import MethodType
from typing import Any

import transformers
from torch import nn


def module_view_of(model: nn.Module) -> Any:
    """Return a view that shares the model's weights. It is in evaluation mode, and has its own configs."""
    views: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    configs: dict[int, Any] = {}  # so that modules which shared one still do

    def for_view(value: Any) -> Any:
        if isinstance(value, nn.Module):
            value = value._modules.get("_orig_mod", value)  # compiled code would run the original
            return views.get(id(value), value)
        if isinstance(value, transformers.PreTrainedConfig):
            return deepcopy(value, configs)
        if isinstance(value, MethodType):  # libraries replace `forward` with these two
            return MethodType(value.__func__, for_view(value.__self__))
        if isinstance(value, partial):
            return partial(for_view(value.func), *map(for_view, value.args), **value.keywords)
        return copy(value) if isinstance(value, dict | list | set) else value

    for module in model.modules():
        state = {name: for_view(value) for name, value in vars(module).items()}
        state["_modules"] = {name: for_view(child) for name, child in module._modules.items()}
        # Such as rotary frequencies, which a pass may rewrite.
        for name in module._non_persistent_buffers_set:
            state["_buffers"][name] = deepcopy(module._buffers.get(name))
        state |= {"training": False, "_compiled_call_impl": None}
        if "_original_forward" in state:  # without the autocast that accelerate adds for training
            state["forward"] = state["_original_forward"]
        vars(views[id(module)]).update(state)
    view = views[id(model)]
    if getattr(view.config.get_text_config(), "attn_logit_softcapping", None):
        view.set_attn_implementation("eager")  # the library's default attention leaves soft caps out
    return view
