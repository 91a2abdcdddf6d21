"""Find code in a live model that no known library wrote: hooks, patches and classes.

Such code may read state that we cannot see, and may assume that a forward pass holds one request.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# What these compute for a token depends only on the model and on the tokens before it.
_LIBRARIES = frozenset(
    {
        *("torch", "transformers", "transformers_modules", "tokenizers", "huggingface_hub", "kernels"),
        *("accelerate", "peft", "trl", "liger_kernel", "typing_extensions"),
        *("bitsandbytes", "torchao", "compressed_tensors", "gptqmodel", "awq", "hqq", "aqlm", "optimum"),
        *(sys.stdlib_module_names - {"unittest"}),
    }
)
_ONLY_FOR_TRAINING = ("_gradient_checkpointing_func", "_loss_function", "_original_forward")
_COMPILED = ("_compiled_call_impl", "_compiled_call")  # they compute what the module does


class UserCode(NamedTuple):
    """UserCode describes the first such code that was found."""

    what: str  # for the card
    depth: int = -1  # which of the live model's wrappers must be called for all of it to run


def find_user_code(wrappers: list[Any]) -> UserCode | None:
    """Search a model and its wrappers, which are given outermost first."""
    *outer, base = wrappers
    if outer:
        scan = _Scan(outer[0].modules())
        for depth, wrapper in enumerate(outer):
            if what := next(scan.module(f"its {type(wrapper).__name__}", wrapper), None):
                return UserCode(what, depth)
    scan, hooks = _Scan(base.modules()), nn.modules.module
    if not all(
        map(scan.is_known, (*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()))
    ):
        return UserCode("a global module hook")
    for name, module in base.named_modules():
        if what := next(scan.module(name or "the model", module), None):
            return UserCode(what)
    what = next(scan.namespace(nn.functional), None)
    return UserCode(what) if what else None


def is_library_object(value: object) -> bool:
    """Return whether a known library wrote an object's class, and every function that is set on it."""
    scan = _Scan(())
    return not any(scan.classes(value)) and all(map(scan.is_known, vars(value).values()))


def unwrapped(function: Any) -> Any:
    """Return a function without torch.compile, and without the autocast that accelerate adds for training."""
    while isinstance(function, FunctionType):
        wrapped = getattr(function, "__wrapped__", None)
        if _package(function) == "accelerate" and type(wrapped).__name__ == "ConvertOutputsToFp32":
            function = getattr(wrapped.model_forward, "__wrapped__", wrapped.model_forward)  # type: ignore[union-attr]
        elif _package(function) == "torch" and hasattr(function, "_torchdynamo_orig_callable"):
            function = function._torchdynamo_orig_callable
        else:
            break
    return function


def cell_contents(function: FunctionType) -> list[Any]:
    """Return the values in a function's closure, with None for one that is not set."""
    contents = []
    for cell in function.__closure__ or ():
        try:
            contents.append(cell.cell_contents)
        except ValueError:
            contents.append(None)
    return contents


class _Scan:
    """A scan describes the user code that it finds. It visits each class and function once."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = set(map(id, modules))
        self._seen: dict[int, object] = {}  # with the values, so that no id is used again

    def module(self, name: str, module: nn.Module) -> Iterator[str]:
        yield from self.classes(module)
        state = vars(module)
        if not all(
            map(self.is_known, (*module._forward_pre_hooks.values(), *module._forward_hooks.values()))
        ):
            yield f"a hook on {name}"
        if (hook := state.get("_hf_hook")) and any(
            any(self.classes(part)) for part in getattr(hook, "hooks", [hook])
        ):
            yield f"a hook on {name}"
        for key, value in state.items():
            if callable(value) and key not in (*_ONLY_FOR_TRAINING, *_COMPILED) and not self.is_known(value):
                yield f"a patched {key} on {name}"
        if isinstance(config := state.get("config"), transformers.PreTrainedConfig) and self._is_new(config):
            attention = config._attn_implementation
            # Models read these very instances, whose entries override the registered ones.
            for interface in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
                if not self.is_known(function := interface.get(attention)):
                    yield f"the attention function {attention!r}"
                elif source := sys.modules.get(getattr(function, "__module__", "")):
                    yield from self.namespace(source)

    def classes(self, instance: object) -> Iterator[str]:
        for kind in filter(self._is_new, type(instance).__mro__):
            if kind.__module__.partition(".")[0] not in _LIBRARIES:
                yield f"the class {kind.__name__}"
            for key, value in vars(kind).items():
                is_ours = kind is nn.Module and key == "training"
                if not (is_ours or self.is_known(value.fget if isinstance(value, property) else value)):
                    yield f"a patched {kind.__name__}.{key}"
            if (source := sys.modules.get(kind.__module__)) and hasattr(kind, "forward"):
                yield from self.namespace(source)

    def namespace(self, source: Any) -> Iterator[str]:
        """Search the functions of a Python module, which may import them from any installed package."""
        if self._is_new(source):
            for key, value in vars(source).items():
                if isinstance(value, FunctionType | partial) and not self.is_known(value, _is_installed):
                    yield f"a patched {source.__name__.rpartition('.')[2]}.{key}"

    def is_known(self, value: Any, is_trusted: Callable[[FunctionType], bool] | None = None) -> bool:
        """Return whether calling a value runs only known libraries' code, on this model's own modules."""
        value = unwrapped(value.__func__ if isinstance(value, classmethod | staticmethod) else value)
        if isinstance(value, nn.Module):
            return id(value) in self._modules
        if not callable(value) or isinstance(value, type) or not self._is_new(value):
            return True
        if isinstance(value, FunctionType):
            is_own = _package(value) in _LIBRARIES or bool(is_trusted and is_trusted(value))
            parts = cell_contents(value)
        elif isinstance(value, MethodType):
            is_own, parts = True, [value.__func__, value.__self__]
        elif isinstance(value, partial):
            is_own, parts = True, [value.func, *value.args, *value.keywords.values()]
        else:  # a module view cannot point such an object at its own modules
            parts = list(getattr(value, "__dict__", {}).values())
            has_module = any(isinstance(getattr(part, "__self__", part), nn.Module) for part in parts)
            is_library = type(value).__module__.partition(".")[0] in _LIBRARIES
            is_own = bool(is_trusted) or (is_library and not has_module)
        return is_own and all(self.is_known(part, is_trusted) for part in parts)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new


def _package(function: FunctionType) -> str:
    """Return where a function was written. Its `__module__` may be copied from the one that it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _is_installed(function: FunctionType) -> bool:
    is_in_packages = any(name in function.__code__.co_filename for name in ("site-packages", "dist-packages"))
    return is_in_packages or _package(function) in sys.stdlib_module_names
