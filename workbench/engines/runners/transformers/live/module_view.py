"""A module view is a second set of modules around a model's own tensors.

We can change the view freely, and never change the original.
"""

from copy import copy, deepcopy
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import transformers
from torch import nn

from workbench.engines.runners.transformers.live.user_code import cell_contents, unwrapped


def module_view_of(model: nn.Module) -> Any:
    """Return a view that shares the model's weights. It is in evaluation mode, and has its own configs."""
    modules = list(model.modules())
    views: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    translator = _Translator(views)
    for module in modules:
        state = {name: translator.for_view(value) for name, value in vars(module).items()}
        state["_modules"] = {name: translator.for_view(child) for name, child in module._modules.items()}
        # Such as rotary frequencies, which a pass may rewrite.
        for name in module._non_persistent_buffers_set:
            state["_buffers"][name] = deepcopy(module._buffers.get(name))
        vars(views[id(module)]).update(state, training=False, _compiled_call_impl=None)
    view = views[id(model)]
    if getattr(view.config.get_text_config(), "attn_logit_softcapping", None):
        view.set_attn_implementation("eager")  # the library's default attention leaves soft caps out
    return view


class _Translator:
    """A translator points a module's attributes at the view, also within functions that replace `forward`."""

    def __init__(self, views: dict[int, Any]) -> None:
        self._views = views
        self._configs: dict[int, Any] = {}  # so that modules which shared one still do
        self._open: set[int] = set()  # functions being translated, whose closures may hold themselves

    def for_view(self, value: Any) -> Any:
        return copy(value) if isinstance(value, dict | list | set) else self._translate(value)

    def _translate(self, value: Any) -> Any:
        value = unwrapped(value)
        if isinstance(value, nn.Module):
            value = value._modules.get("_orig_mod", value)  # compiled code would run the original
            return self._views.get(id(value), value)
        if isinstance(value, transformers.PreTrainedConfig):
            return deepcopy(value, self._configs)
        if isinstance(value, MethodType):
            return MethodType(self._translate(value.__func__), self._translate(value.__self__))
        if isinstance(value, partial):
            keywords = {name: self._translate(part) for name, part in value.keywords.items()}
            bound = partial(self._translate(value.func), *map(self._translate, value.args), **keywords)
            vars(bound).update(vars(value))
            return bound
        if isinstance(value, FunctionType) and value.__closure__ and id(value) not in self._open:
            return self._with_view_in_closure(value)
        return value

    def _with_view_in_closure(self, function: FunctionType) -> FunctionType:
        self._open.add(id(function))
        cells = tuple(
            cell if (new := self._translate(old)) is old else CellType(new)
            for cell, old in zip(function.__closure__ or (), cell_contents(function), strict=True)
        )
        self._open.remove(id(function))
        twin = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))  # `__wrapped__` gives its signature
        return twin
